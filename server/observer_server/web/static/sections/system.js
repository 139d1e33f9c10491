// What the run's process uses of its machine.

import { Curve } from "../charts/curve.js";
import { UNITS } from "../charts/lines.js";
import { seriesColor } from "../charts/plotly.js";
import { fill, h } from "../dom.js";
import { byName } from "../format.js";
import { getOfRank } from "./rank-choice.js";

const WORDS = { cpu: "CPU", gpu: "GPU", bytes: "", percent: "", watts: "(W)" };

function titleOf(name) {
  const words = name
    .split(/[/_]/)
    .map((word) => (Object.hasOwn(WORDS, word) ? WORDS[word] : word))
    .join(" ")
    .trim();
  const title = /^(host|job|gpu)/.test(name) ? words : `process ${words}`;
  return title[0].toUpperCase() + title.slice(1);
}

export function system() {
  const charts = new Map();
  const grid = h(".grid.small");
  let run;

  function chartOf(name) {
    const unit = ["bytes", "percent"].find((suffix) => name.endsWith(`_${suffix}`)) ?? "plain";
    const read = async (query) =>
      (await getOfRank(run.id, "system", { name, ...query })).items[0] ?? { step: [], value: [], time: [], total: 0 };
    const chart = new Curve(titleOf(name), () => [{ run, label: titleOf(name), color: seriesColor(9), read }], {
      unit,
      axes: ["time"],
    });
    return Object.assign(chart, { text: UNITS[unit].text });
  }

  async function refresh(runs) {
    [run] = runs;
    // One reading makes no curve.
    const items = (await getOfRank(run.id, "system", { max_points: 4 })).items.filter(({ total }) => total > 1);
    items.sort(
      (a, b) => b.name.startsWith("gpu") - a.name.startsWith("gpu") || byName(titleOf(a.name), titleOf(b.name)),
    );
    for (const { name, value } of items) {
      if (!charts.has(name)) grid.append(charts.set(name, chartOf(name)).get(name).element);
      fill(charts.get(name).summary, h("b", charts.get(name).text(value.at(-1))));
    }
    for (const chart of charts.values()) chart.refresh();
    return items.length > 0;
  }

  return { title: "System", body: grid, refresh, rereadOn: ["rank"] };
}
