// Turns lines into a Plotly figure. No name enters it: titles, legends and hover labels are the page's own.

import * as format from "../format.js";
import { logTicks } from "./log-ticks.js";
import { axis as styledAxis, edgeAxis, exponentFormat, layout, resolved } from "./plotly.js";
import { smoothLine } from "./smoothing.js";

const FEW_POINTS = 40;
const FEW_LINES = 3;
// Plotly's arithmetic overflows beyond this, so larger values are marked at the edge like infinities.
const DRAWABLE = 1e150;
const drawable = (value) => Math.abs(value) < DRAWABLE;

/** `scale(largest)` gives the tick suffix and the size of one unit on the axis. */
export const UNITS = {
  plain: { text: (value) => format.number(value, 5), scale: () => ["", 1] },
  seconds: { text: format.duration, scale: (largest) => format.timeUnit(largest || 1) },
  bytes: { text: format.bytes, scale: (largest) => (largest >= 2 ** 30 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20]) },
  percent: { text: (value) => `${format.number(value, 3)}%`, scale: () => ["%", 1] },
};

const largest = (values) =>
  values.reduce((most, value) => (drawable(value) ? Math.max(most, Math.abs(value)) : most), 0);
const suffix = (unit) => (unit.length && unit !== "%" ? ` ${unit}` : unit);

export function lineFigure({ lines, axis, range, shared }, { unit = "plain", weight, log }) {
  const values = lines.flatMap((line) => line.value);
  const [yName, yUnit] = UNITS[unit].scale(largest(values));
  const furthest = largest(range ?? lines.flatMap((line) => line.x));
  const [xName, xUnit] = UNITS[axis.kind === "time" ? "seconds" : "plain"].scale(furthest);
  // A log axis would drop negative values without a trace.
  const logarithmic = log && values.some((value) => value > 0) && !values.some((value) => value < 0 && drawable(value));
  const onAxis = (value) => drawable(value) && !(logarithmic && value === 0);

  const traces = [];
  lines.forEach((line, index) => {
    const color = resolved(line.color);
    const x = line.x.map((value) => (drawable(value) ? value / xUnit : null));
    const y = (all) => all.map((value) => (onAxis(value) ? value / yUnit : null));
    const base = {
      type: "scatter",
      mode: "lines",
      x,
      line: { color, width: 1.5, simplify: false },
      hoverinfo: "none",
      meta: index,
    };
    if (line.dots) {
      const marker = { symbol: "diamond-open", size: 6, color };
      return traces.push({ ...base, y: y(line.value), mode: "markers", marker });
    }
    line.smoothed = weight ? smoothLine(line, weight) : null;
    if (line.smoothed) traces.push({ ...base, y: y(line.value), opacity: 0.22, hoverinfo: "skip" });
    // A point between two gaps has no line to be seen by.
    const alone = (at) => onAxis(line.value[at]) && !onAxis(line.value[at - 1]) && !onAxis(line.value[at + 1]);
    const sizes = x.map((_, at) => ((x.length <= FEW_POINTS && lines.length <= FEW_LINES) || alone(at) ? 4 : 0));
    const dots = sizes.some(Boolean) && {
      mode: "lines+markers",
      marker: { color, size: sizes, opacity: 1, line: { width: 0 } },
    };
    traces.push({ ...base, y: y(line.smoothed ?? line.value), ...dots });
    traces.push(...edgeMarks(line, index, x, onAxis, lines.length > 1 ? color : resolved("var(--bad)")));
    traces.push(...bestMark(line, x, yUnit, color));
  });

  const shown = values.filter(onAxis).map((value) => value / yUnit);
  const ticks = logarithmic && logTicks(Math.min(...shown), Math.max(...shown));
  const yTicks = ticks && {
    tickvals: ticks.map(([value]) => value),
    ticktext: ticks.map(([, text]) => text + suffix(yName)),
  };
  const marked = traces.some((trace) => trace.yaxis);
  const spike = {
    showspikes: true,
    spikemode: "across",
    spikethickness: -1,
    spikedash: "solid",
    spikecolor: resolved("var(--faint)"),
  };
  const xRange = range ? { range: range.map((end) => end / xUnit) } : { autorange: true };
  return {
    traces,
    xUnit,
    note: [
      !values.length && "no points here",
      log && !logarithmic && values.length > 0 && "linear",
      lines.some((line) => line.dots && line.step.length) && "◇ slowest steps, in host time",
      weight && lines.some((line) => line.step.length && !line.dots && !line.smoothed) && "zoom in to smooth",
    ]
      .filter(Boolean)
      .join(" · "),
    describe: (points, x) => describe(points, x, lines, axis, UNITS[unit].text),
    layout: layout({
      hovermode: "x",
      hoverdistance: -1,
      xaxis: styledAxis({
        type: "linear",
        showgrid: false,
        exponentformat: exponentFormat(furthest / xUnit),
        ticksuffix: suffix(xName),
        fixedrange: !shared,
        ...spike,
        ...xRange,
      }),
      yaxis: styledAxis({
        type: logarithmic ? "log" : "linear",
        ticksuffix: suffix(yName),
        ...yTicks,
        fixedrange: true,
        nticks: 5,
        rangemode: unit === "plain" ? "normal" : "tozero",
      }),
      ...(marked && { yaxis2: edgeAxis() }),
    }),
  };
}

/** Values that the axis has no place for: a cross for NaN, and a triangle at the edge that the others lie beyond. */
function edgeMarks(line, meta, x, onAxis, color) {
  const at = [...line.value.keys()].filter((index) => !onAxis(line.value[index]));
  if (!at.length) return [];
  const values = at.map((index) => line.value[index]);
  const symbol = values.map((value) => (Number.isNaN(value) ? "x" : value > 0 ? "triangle-up" : "triangle-down"));
  const y = values.map((value) => (value <= 0 ? 0.03 : 0.97));
  const marker = { symbol, color, size: 8, line: { width: 0 } };
  return [
    {
      type: "scatter",
      mode: "markers",
      name: "off the axis",
      x: at.map((index) => x[index]),
      y,
      yaxis: "y2",
      marker,
      hoverinfo: "none",
      meta,
      customdata: at,
    },
  ];
}

function bestMark({ best, step }, x, yUnit, color) {
  if (!best || !drawable(best.value) || !(best.step >= step[0] && best.step <= step.at(-1))) return [];
  const after = step.findIndex((other) => other >= best.step);
  const before = Math.max(0, after - 1);
  const part = step[after] === best.step ? 1 : (best.step - step[before]) / (step[after] - step[before]);
  const marker = { symbol: "circle-open", size: 11, color, line: { width: 2 } };
  const place = { x: [x[before] + part * (x[after] - x[before])], y: [best.value / yUnit] };
  return [{ type: "scatter", mode: "markers", name: "best", ...place, marker, hoverinfo: "skip", cliponaxis: false }];
}

function describe(points, pointerX, lines, axis, text) {
  // Plotly gives a point of every trace, however far away. Of each line's the nearest counts.
  const hovered = new Map();
  for (const point of points.toSorted((a, b) => Math.abs(a.x - pointerX) - Math.abs(b.x - pointerX))) {
    const line = lines[point.data.meta];
    if (!hovered.has(line)) hovered.set(line, point.customdata ?? point.pointIndex);
  }
  const [[nearest, nearestAt]] = hovered;
  const [step, x] = [nearest.step[nearestAt], nearest.x[nearestAt]];
  const rows = [...hovered].map(([line, at]) => {
    const value = line.value[at];
    const smoothed = line.smoothed && Number.isFinite(value) ? ` (smoothed ${text(line.smoothed[at])})` : "";
    const remark = line.step[at] !== step && `at step ${format.count(line.step[at])}`;
    return { color: line.color, label: line.label, remark, value: text(value) + smoothed, order: value };
  });
  const along = {
    step: "",
    time: `${format.duration(x)} · `,
    metric: `${axis.metric} ${format.number(x)} · `,
  };
  return {
    heading: `${along[axis.kind]}step ${format.count(step)}`,
    rows: rows.sort((a, b) => b.order - a.order),
  };
}
