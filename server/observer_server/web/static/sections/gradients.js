// A watched model's layers over time, as a heat map.

import { getOfRun } from "../api.js";
import { Chart } from "../charts/chart.js";
import { Curve } from "../charts/curve.js";
import { heatMap, heatMapHeight } from "../charts/heat-map.js";
import { matcher, searchBox, select } from "../controls.js";
import { fill, h } from "../dom.js";
import { count, number, percent, plural } from "../format.js";
import * as view from "../view.js";

const COLUMNS = 80;
const FEW_LAYERS = 14;
const NAMES_IN_REMARK = 3;
const MEASURES = new Map([
  ["", { title: "Gradient norm", log: true, text: number, of: (layer) => layer.gradient_norm }],
  ["update", { title: "Update over weight norm", log: true, text: number, of: (layer) => layer.update_ratio }],
  ["weight", { title: "Weight norm", log: true, text: number, of: (layer) => layer.weight_norm }],
  [
    "zeros",
    {
      title: "Zeros in the gradient",
      text: percent,
      of: (layer) => layer.zeros.map((zeros) => zeros && zeros / layer.size),
    },
  ],
]);

export function gradients() {
  let run;
  let result;
  const draw = () => {
    const measure = MEASURES.get(view.get("measure")) ?? MEASURES.get("");
    const matches = matcher("layers");
    const rows = result.layers
      .filter(({ name }) => matches(name))
      .map((layer) => ({ name: layer.name, values: measure.of(layer) }));
    map.element.style.setProperty("--height", `${heatMapHeight(rows.length)}px`);
    body.className = result.layers.length > FEW_LAYERS ? "stack" : "split";
    const figure = heatMap(result.step, rows, measure);
    fill(map.summary, figure.key);
    return { ...figure, note: rows.length ? measure.title.toLowerCase() : "no layer matches" };
  };
  const map = new Chart("By layer", { read: async () => null, draw });
  const readNorms = async (query) => {
    const zoomed = "from_step" in query && (await getOfRun(run.id, "gradients", { ...query, max_points: COLUMNS }));
    const { step, total_norm: norms, total } = zoomed || result;
    const measured = (_, index) => norms[index] != null;
    const value = norms.filter(measured);
    return { step: step.filter(measured), value, total: total - (norms.length - value.length) };
  };
  const totalNorm = () => [{ run, label: "gradient norm", color: run.color, read: readNorms }];
  const total = new Curve("Total gradient norm", totalNorm, { axes: ["step"] });
  const body = h(".split", total.element, map.element);
  const remark = h("p.remark");
  view.on(["measure", "layers"], () => map.redraw());

  async function refresh(runs) {
    [run] = runs;
    result = await getOfRun(run.id, "gradients", { max_points: COLUMNS });
    map.refresh();
    total.refresh();
    fill(remark, remarks(result).join(" "));
    return result.layers.length > 0;
  }

  const tools = [
    searchBox("layers", "Filter layers"),
    select(
      "measure",
      "Measure",
      [...MEASURES].map(([key, { title }]) => [key, title]),
    ),
  ];
  return { title: "Gradients", tools, body: [body, remark], refresh };
}

function remarks({ step, total, overflows, fault }) {
  const some = (names) =>
    names.slice(0, NAMES_IN_REMARK).join(", ") +
    (names.length > NAMES_IN_REMARK ? ` and ${count(names.length - NAMES_IN_REMARK)} more` : "");
  const faulty =
    fault &&
    ["gradients", "weights"].filter((part) => fault[part].length).map((part) => `the ${part} of ${some(fault[part])}`);
  return [
    `${step.length < total ? `${count(step.length)} of ` : ""}${plural(total, "measured step")}. Red is non-finite, and grey is zero.`,
    fault && `First non-finite at step ${count(fault.step)}: ${faulty.join("; ")}.`,
    overflows && `The gradient scaler skipped ${plural(overflows, "routine overflow")}.`,
  ].filter(Boolean);
}
