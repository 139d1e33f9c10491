// The timings and operators that differ most between two runs, or between two markers of one.

import { get, getForPage } from "../api.js";
import { select } from "../controls.js";
import { clipped, fill, h } from "../dom.js";
import { ABSENT, compact, duration, percent, runName, signed } from "../format.js";
import { figure, longTable, swatch } from "../table.js";
import * as view from "../view.js";

const TITLES = {
  mean: "Mean",
  host_seconds: "Host time",
  input_seconds: "Input wait",
  items_per_second: "Items a second",
};
// Smaller changes are within what two equal runs show.
const NOTABLE = 0.05;

export function differences() {
  const { body, show } = comparison();
  const refresh = (runs) =>
    runs.length === 2 &&
    show({ a: runs[0].id, b: runs[1].id }, (index) => [swatch(runs[index].color), clipped(runName(runs[index]))]);
  return { title: "Differences", body, refresh };
}

export function markers() {
  const { body, show } = comparison();
  const parameters = ["a_marker", "b_marker"];
  const choices = [select(parameters[0], "First marker", []), select(parameters[1], "Second marker", [])];

  async function refresh([run]) {
    const used = (await getForPage(run.id, "markers")).items.map(String);
    if (used.length < 2) return false;
    const chosen = parameters.map((name, index) => {
      const usual = used.at(index - 2);
      choices[index].setOptions(used.map((marker) => [marker, `Marker ${marker}`]));
      return (choices[index].value = used.includes(view.get(name)) ? view.get(name) : usual);
    });
    return show({ a: run.id, a_marker: chosen[0], b_marker: chosen[1] }, (index) => `Marker ${chosen[index]}`);
  }

  const tools = [choices[0], h("span.muted", "to"), choices[1]];
  return { title: "Markers", tools, body, refresh, rereadOn: parameters };
}

/** `show(query, titleOf)` reads a comparison, and tells whether it has anything. `titleOf(index)` heads a side. */
function comparison() {
  const timings = longTable("Step time differences");
  const operators = longTable("Operator differences", 7);
  const remarks = h("p.remark");

  async function show(query, titleOf) {
    const result = await get("/compare", query);
    const isRate = (row) => !row.phase && row.name === "items_per_second";
    // The service's notes call the sides a and b.
    const side = (key, index) =>
      figure([result.notes.length > 0 && `${key}: `, titleOf(index)], (row) =>
        (isRate(row) ? compact : duration)(row[key]),
      );
    const change = figure("Change", (row) => {
      if (row.ratio == null) return ABSENT;
      const tone = Math.abs(row.ratio - 1) < NOTABLE ? "muted" : row.ratio > 1 === isRate(row) ? "good" : "bad";
      return h(`span.${tone}`, signed(percent, row.ratio - 1));
    });
    const sides = () => ["a", "b"].map(side);
    timings.show(
      [{ title: "Step time", cell: (row) => TITLES[row.name] ?? row.name }, ...sides(), change],
      result.step_time,
    );
    const name = (row) => [clipped(row.name), h("span.muted.minor", ` ${row.type} ${row.phase}`)];
    operators.show([{ title: "Operator", cell: name }, ...sides(), change], result.operators);
    fill(remarks, result.notes.join(" "));
    return result.step_time.length + result.operators.length > 0;
  }

  return { body: [h(".halves", timings, operators), remarks], show };
}
