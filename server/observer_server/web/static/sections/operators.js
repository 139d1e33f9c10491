// Which modules the time goes to: as a tree, by class, or each by its own time.

import { segments } from "../controls.js";
import { clipped, fill, h } from "../dom.js";
import { ABSENT, duration, number, percent, plural } from "../format.js";
import { figure, indented, longTable, swatch } from "../table.js";
import * as view from "../view.js";
import { arrangement, readOperators } from "./operator-reads.js";
import { mergePhases, treeRows } from "./operator-tree.js";
import { byPhase, phaseBar, phaseColor } from "./phases.js";

const MAX_PHASE_COLUMNS = 4;

export function operators() {
  const list = longTable("Operators", 24);
  const remarks = h("p.remark");
  let result;
  let by;

  function show() {
    if (!result) return;
    const nodes = mergePhases(result.items);
    const rows = by === "tree" ? treeRows(nodes, result.step_seconds, view.getAll("toggled")) : nodes;
    const phases = [...new Set(result.items.map((item) => item.phase))].sort(byPhase);
    const phaseColumn = (phase) =>
      figure([swatch(phaseColor(phase)), phase], (node) => duration(node.phases.get(phase)), "minor");
    const rate = (node) => (node.flops ? number(node.flops / node.flopSeconds / 1e9, 3) : ABSENT);
    const columns = [
      { title: by === "type" ? "Type" : "Module", cell: (node) => (by === "tree" ? branch(node) : clipped(node.name)) },
      by !== "type" && { title: "Type", kind: "muted minor", cell: (node) => clipped(node.type) },
      figure(by === "tree" ? "Time" : "Self time", (node) => duration(node.seconds)),
      figure("Of step", (node) => percent(node.seconds / result.step_seconds)),
      {
        title: "",
        kind: "wide",
        cell: (node) =>
          phaseBar(
            [...node.phases].sort(([a], [b]) => byPhase(a, b)),
            nodes[0].seconds,
          ),
      },
      ...phases.slice(0, MAX_PHASE_COLUMNS).map(phaseColumn),
      figure("Calls", (node) => number(node.calls || null, 3), "minor"),
      nodes.some((node) => node.flops) && figure("GFLOP/s", rate, "minor"),
      nodes.some((node) => node.shapes) && {
        title: "Input",
        kind: "muted minor",
        cell: (node) => clipped(shapesText(node.shapes)),
      },
    ];
    list.show(columns, rows);
    const basis = `The mean of ${plural(result.sampled_steps, "sampled step")} of ${duration(result.step_seconds)}, on the ${result.clock} clock.`;
    fill(remarks, [basis, ...result.notes].join(" "));
  }
  view.on(["toggled"], show);

  async function refresh([run]) {
    const wanted = arrangement();
    result = await readOperators(run, wanted);
    by = wanted;
    show();
    return result.items.length > 0;
  }

  const tools = segments("by", "Arrange operators", [
    ["", "Tree"],
    ["type", "By type"],
    ["operator", "Flat"],
  ]);
  return { title: "Operators", tools, body: [list, remarks], refresh, rereadOn: ["by", "rank"] };
}

export const shapesText = (shapes) =>
  (shapes ?? [])
    .filter((shape) => shape.length)
    .map((shape) => shape.join("×"))
    .join(", ");

function branch(node) {
  const label = h("span.clip", { title: node.name }, node.label);
  if (!node.children.length) return indented(node.depth, h("span.leaf", label));
  const attributes = {
    type: "button",
    "aria-expanded": String(node.open),
    "data-key": `node ${node.name}`,
    onclick: () => view.toggle("toggled", node.name),
  };
  return indented(node.depth, h("button.branch", attributes, label));
}
