// A chart of one quantity over one or several runs. Zooming reads finer points for the range in view.

import * as view from "../view.js";
import { xAxis } from "./axis.js";
import { Chart } from "./chart.js";
import { lineFigure } from "./lines.js";
import { resetZoom, stepsWithin, stepWindow, zoomByKey, zoomRange, zoomTo } from "./zoom.js";

const curves = new Set();
view.on(["x", "from", "to"], () => curves.forEach((curve) => curve.reload()));
view.on(["log"], () => curves.forEach((curve) => curve.redraw()));

const smoothing = () => Math.min(0.99, Math.max(0, Number(view.get("smooth")) || 0));
let lastSmoothing = smoothing();
view.on(["smooth"], () => {
  // Means are read only while smoothing is on.
  curves.forEach((curve) => (lastSmoothing ? curve.redraw() : curve.reload()));
  lastSmoothing = smoothing();
});

export class Curve extends Chart {
  /**
   * `sources(axis)` lists the lines, each `{run, label, color, best, dots, read(query), readMeans(query)}`.
   * With `dots` its points are not joined. `unit` is a key of `UNITS`.
   * `axes` are the kinds of x that it can be had against. With another chosen, it takes its first and does not zoom.
   */
  constructor(title, sources, { unit, axes = ["step", "time", "metric"] } = {}) {
    let shown;
    const read = async () => {
      const wanted = xAxis();
      const shared = axes.includes(wanted.kind);
      const axis = shared ? wanted : { kind: axes[0] };
      const range = shared ? zoomRange() : null;
      const all = sources(axis);
      // Two points to a pixel show every spike. Many lines share a budget, since each costs drawing time.
      const points = Math.round(Math.max(200, Math.min(2 * this.plot.clientWidth, 6000 / all.length)));
      const lines = await Promise.all(all.map((source) => readLine(source, axis, range, points).then(withMeans)));
      return { axis, range, shared, lines };
    };
    const draw = (data) => {
      const figure = lineFigure(data, { unit, weight: smoothing(), log: Boolean(view.get("log")) });
      shown = data.shared ? figure : null;
      return figure;
    };
    const listen = (plot) => {
      const range = () => plot.layout.xaxis.range.map((end) => end * shown.xUnit);
      plot.on("plotly_relayout", (change) => shown && "xaxis.range[0]" in change && zoomTo(...range()));
      plot.on("plotly_doubleclick", resetZoom);
      plot.addEventListener("keydown", (event) => shown && zoomByKey(event, zoomRange() ?? range()));
    };
    super(title, { read, draw, listen });
    this.plot.tabIndex = 0;
    this.plot.setAttribute("aria-keyshortcuts", "+ - ArrowLeft ArrowRight 0");
    curves.add(this);
  }

  remove() {
    curves.delete(this);
    super.remove();
  }
}

async function readLine(source, axis, range, maxPoints) {
  const read = async (steps) => {
    const series = await source.read({ max_points: maxPoints, x: axis.metric, ...steps });
    const x = {
      step: () => series.step,
      time: () => series.time.map((time) => time - source.run.created),
      metric: () => series.x.map(Number),
    };
    const thinned = series.total > series.step.length;
    return { ...source, step: series.step, value: series.value.map(Number), x: x[axis.kind](), thinned };
  };
  const whole = await read();
  if (!range) return whole;
  const steps = stepsWithin(whole, range);
  if (!steps) return { ...whole, step: [], value: [], x: [] };
  if (!whole.thinned) return cut(whole, steps);
  // A coarse point can lie far outside a deep zoom, so the window narrows with each read until no point is left out.
  let fine = await read(steps);
  for (let tries = 0; tries < 3 && fine.thinned; tries++) {
    const closer = stepsWithin(fine, range);
    const covered = stepWindow(fine.step[0], fine.step.at(-1));
    if (!closer || 2n * (closer.to_step - closer.from_step) >= covered.to_step - covered.from_step) break;
    fine = await read(closer);
  }
  return cut(fine, stepsWithin(fine, range) ?? steps);
}

async function withMeans(line) {
  const { step, thinned, readMeans } = line;
  if (!smoothing() || !thinned || !readMeans || step.length < 2) return line;
  return { ...line, means: await readMeans({ ...stepWindow(step[0], step.at(-1)), buckets: step.length }) };
}

function cut(line, { from_step: from, to_step: to }) {
  const within = (_, index) => line.step[index] >= from && line.step[index] <= to;
  return { ...line, step: line.step.filter(within), value: line.value.filter(within), x: line.x.filter(within) };
}
