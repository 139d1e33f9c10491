// How long a step takes over the run, and which phases that time goes to.

import { getForPage } from "../api.js";
import { Curve } from "../charts/curve.js";
import { clipped, fill, h } from "../dom.js";
import { duration, runName } from "../format.js";
import { swatch } from "../table.js";
import * as view from "../view.js";
import { arrangement, readOperators } from "./operator-reads.js";
import { byPhase, phaseBar, phaseColor, phaseKey, phasesOf, totalOf } from "./phases.js";
import { getOfRank } from "./rank-choice.js";

export function stepTime() {
  let runs = [];
  let withHostTimed = new Set();
  const sources = () =>
    runs.flatMap((run) => linesOf(run, runs.length > 1 ? runName(run) : "step time", withHostTimed.has(run.id)));
  const chart = new Curve("Sampled steps", sources, { unit: "seconds", axes: ["step", "time"] });
  const breakdown = h(".card.padded");

  async function refresh(current) {
    runs = current;
    const read = async (run) => {
      const [net, operators] = await Promise.all([
        getOfRank(run.id, "net", { max_points: 1 }),
        // Every arrangement has the phases. A run's own page reads one anyway, and by type is the smallest.
        readOperators(run, runs.length > 1 ? "type" : arrangement()),
      ]);
      return { run, net, phases: phasesOf(net, operators) };
    };
    const all = await Promise.all(runs.map(read));
    withHostTimed = new Set(all.filter(({ net }) => net.host_timed).map(({ run }) => run.id));
    chart.refresh();
    const percentiles = ["p50", "p95", "p99"].map((name) =>
      h("span.muted", `${name} `, h("b", duration(all[0].net[name]))),
    );
    fill(chart.summary, all.length === 1 && percentiles);
    fill(
      breakdown,
      h("h3", "An average step, by phase"),
      all.length > 1 ? sideBySide(all) : [phaseBar(all[0].phases), phaseKey(all[0].phases)],
    );
    return all.some(({ net, phases }) => net.total || phases.length);
  }

  return { title: "Step time", body: h(".split", breakdown, chart.element), refresh, rereadOn: ["rank"] };
}

/** On a GPU, a stall in a step that was not sampled has only the host's time. Those steps are dots beside the line. */
function linesOf(run, label, hasHostTimed) {
  const answers = new Map();
  const readNet = (query) => {
    const key = Object.values(query).join();
    return answers.get(key) ?? answers.set(key, getOfRank(run.id, "net", query)).get(key);
  };
  const sampled = {
    label,
    read: (query) => readNet(query).then((net) => ({ ...net, value: net.seconds })),
    readMeans: (query) => getForPage(run.id, "means", { rank: view.get("rank"), ...query }),
  };
  const hostTimed = {
    label: `${label}, on the host`,
    dots: true,
    read: async (query) => {
      const { step, seconds } = (await readNet(query)).host_timed ?? { step: [], seconds: [] };
      const whole = await answers.values().next().value;
      // The answer does not say how many there are, so a zoom always reads again.
      return { step, value: seconds, time: step.map((one) => timeAt(whole, one)), total: Infinity };
    },
  };
  return (hasHostTimed ? [sampled, hostTimed] : [sampled]).map((line) => ({ ...line, run, color: run.color }));
}

/** A step's time of day, judged from the sampled steps on either side. */
function timeAt({ step, time }, wanted) {
  const after = step.findIndex((other) => other >= wanted);
  if (after <= 0) return time.at(after);
  const part = (wanted - step[after - 1]) / (step[after] - step[after - 1]);
  return time[after - 1] + part * (time[after] - time[after - 1]);
}

function sideBySide(all) {
  const longest = Math.max(...all.map(({ phases }) => totalOf(phases)));
  const row = ({ run, phases }) => [
    clipped(runName(run)),
    phaseBar(phases, longest),
    h("b", duration(totalOf(phases) || null)),
  ];
  const names = [...new Set(all.flatMap(({ phases }) => phases.map(([phase]) => phase)))].sort(byPhase);
  return [
    h(".bars", all.map(row)),
    h(
      "ul.legend",
      names.map((phase) => h("li", swatch(phaseColor(phase)), clipped(phase))),
    ),
  ];
}
