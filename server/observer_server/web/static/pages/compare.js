// Several runs, overlaid.

import { address, compareAddress, findRun, runAddress } from "../api.js";
import { seriesColor } from "../charts/plotly.js";
import { fill, h, setTrail } from "../dom.js";
import { FindingsColumn } from "../findings.js";
import { count, duration, number, plural, runName } from "../format.js";
import { poll, pollInterval } from "../live.js";
import { MAX_COMPARED } from "../runs/table.js";
import { configDifferences } from "../sections/config.js";
import { curves } from "../sections/curves.js";
import { differences } from "../sections/differences.js";
import { outline } from "../sections/outline.js";
import { stepTime } from "../sections/step-time.js";
import { statusBadge } from "../status.js";
import { figure, swatch, table } from "../table.js";
import * as view from "../view.js";

const asked = [...new Set(view.getAll("run"))];
const ids = asked.slice(0, MAX_COMPARED);
const sections = outline([curves(), stepTime(), differences(), configDifferences()]);
const [top, legend] = [h(""), h("ul.legend")];
sections.navigation.append(legend);
document.getElementById("main").append(top, sections.navigation, ...sections.elements);
setTrail(["Runs", address("/")], ["Compare"]);

const health = new FindingsColumn();
let runs = [];
let stateShown;

function summary() {
  const goal = ({ objective }) => `${objective.mode} ${objective.metric}`;
  const comparable = runs.every((run) => goal(run) === goal(runs[0]));
  const loss = (run) => (run.best ? (run.objective.mode === "min" ? 1 : -1) * run.best.value : Infinity);
  const lowest = Math.min(...runs.map(loss));
  const best = (run) => [
    !comparable && h("span.muted.clip.lead", run.objective.metric),
    comparable && runs.length > 1 && run.best && loss(run) === lowest && h("span.tag.lead", "best"),
    number(run.best?.value),
  ];
  const name = (run) => [
    visibility(run, "row"),
    h("a.clip.strong", { href: runAddress(run.id), "data-key": `run ${run.id}` }, runName(run)),
  ];
  const without = (run) => compareAddress(ids.filter((id) => id !== run.id));
  const columns = [
    { title: "Run", cell: name },
    { title: "Status", kind: "dot", cell: statusBadge },
    health,
    figure(comparable ? h("span.clip", `Best ${runs[0].objective.metric}`) : "Best", best),
    figure("At step", (run) => count(run.best?.step), "minor"),
    figure("Steps", (run) => count(run.steps), "minor"),
    figure("Step time", (run) => duration(run.step_seconds), "minor"),
    figure("Duration", (run) => duration(run.last_seen - run.created), "minor"),
    {
      title: h("span.unseen", "Remove"),
      kind: "tight",
      cell: (run) =>
        h(
          "a.muted",
          { href: without(run), "aria-label": `Remove ${runName(run)}`, "data-key": `remove ${run.id}` },
          "×",
        ),
    },
  ];
  return h(".card", table("Compared runs", columns, runs));
}

function visibility(run, place, ...label) {
  const shown = shownRuns();
  const attributes = {
    type: "button",
    "aria-pressed": String(shown.includes(run)),
    "aria-label": `Show ${runName(run)}`,
    title: "Show or hide in the charts",
    disabled: shown.length === 1 && shown[0] === run,
    "data-key": `${place} ${run.id}`,
    onclick: () => view.toggle("hide", run.id),
  };
  return h("button.visibility", attributes, swatch(run.color), label);
}

function shownRuns() {
  const shown = runs.filter(({ id }) => !view.getAll("hide").includes(id));
  return shown.length ? shown : runs;
}

function show() {
  const missing = ids.filter((id) => !runs.some((run) => run.id === id));
  fill(
    top,
    h(".headline", h("h1", runs.length ? `Comparing ${plural(runs.length, "run")}` : "Nothing to compare")),
    runs.length ? summary() : h("p", "Select some in the ", h("a", { href: address("/") }, "list of runs"), "."),
    missing.length > 0 && h("p.remark", `Not found: ${missing.join(", ")}.`),
    asked.length > ids.length &&
      h("p.remark", `Only the first ${MAX_COMPARED} of ${count(asked.length)} runs are shown.`),
  );
  health.follow(runs);
  fill(
    legend,
    runs.map((run) => h("li", visibility(run, "legend", h("span.clip", runName(run))))),
  );
  const shown = shownRuns();
  const state = JSON.stringify(shown);
  if (shown.length && (state !== stateShown || shown.some((run) => run.status === "running"))) sections.update(shown);
  stateShown = state;
}

view.on(["hide"], show);
poll(async () => {
  const found = await Promise.all(ids.map(findRun));
  // One was deleted. Starting over drops all that shows it and reads it.
  if (runs.some(({ id }) => !found[ids.indexOf(id)])) return location.reload();
  runs = found.filter(Boolean).map((run, index) => ({ ...run, color: seriesColor(index) }));
  show();
  return pollInterval(runs);
});
