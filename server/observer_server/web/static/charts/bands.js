// A distribution over time: its median, within nested bands of quantiles.

import { count, number } from "../format.js";
import { axis, edgeAxis, exponentFormat, layout, resolved } from "./plotly.js";

export const quantileName = (fraction) =>
  ({ 0: "min", 0.5: "median", 1: "max" })[fraction] ?? `p${Math.round(100 * fraction)}`;

export function bands({ step, fractions, quantiles, non_finite: nonFinite }) {
  const color = resolved("var(--series-0)");
  // One step alone is drawn as a short stretch, since a band needs some width.
  const columns = step.length === 1 ? [0, 0] : [...step.keys()];
  const x = step.length === 1 ? [step[0] - 0.5, step[0] + 0.5] : step;
  const line = (index) => ({
    type: "scatter",
    mode: "lines",
    x,
    y: columns.map((column) => quantiles[column][index] ?? null),
    line: { width: 0 },
    hoverinfo: "skip",
  });
  const middle = fractions.indexOf(0.5);
  const traces = fractions
    .slice(0, middle)
    .flatMap((_, index) => [
      line(index),
      { ...line(fractions.length - 1 - index), fill: "tonexty", fillcolor: `${color}${index ? "30" : "14"}` },
    ]);
  traces.push({ ...line(middle), line: { color, width: 1.5 }, hoverinfo: "none" });
  const faulty = step.filter((_, column) => nonFinite[column] > 0);
  const marker = { symbol: "x", size: 7, color: resolved("var(--bad)") };
  traces.push({
    type: "scatter",
    mode: "markers",
    x: faulty,
    y: faulty.map(() => 0.97),
    yaxis: "y2",
    marker,
    hoverinfo: "skip",
  });

  const describe = ([point]) => {
    const column = columns[point.pointIndex];
    const rows = quantiles[column]
      .map((value, index) => ({ label: quantileName(fractions[index]), value: number(value) }))
      .reverse();
    if (nonFinite[column]) rows.push({ label: "non-finite", value: count(nonFinite[column]) });
    return { heading: `step ${count(step[column])}`, rows };
  };
  const axes = {
    xaxis: axis({ showgrid: false, fixedrange: true, exponentformat: exponentFormat(Math.max(-x[0], x.at(-1))) }),
    yaxis: axis({ fixedrange: true }),
    yaxis2: edgeAxis(),
  };
  return { traces, describe, layout: layout({ hovermode: "x", hoverdistance: -1, ...axes }) };
}
