// A card with one chart, which is read and drawn only while it is in view.

import { clipped, fill, h } from "../dom.js";
import { Task } from "../live.js";
import { CONFIG, loadPlotly } from "./plotly.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const charts = new Set();
addEventListener("themechange", () => charts.forEach((chart) => chart.redraw()));

export class Chart {
  #task;
  #resizes;
  #data = null;
  #describe;
  #listening = false;

  /**
   * `read()` fetches data, and `draw(data)` turns it into `{traces, layout, describe, note}`.
   * `describe(points, x)` gives the tooltip's content, from each trace's nearest point to the pointer at `x`.
   */
  constructor(title, { read, draw, listen = () => {} }) {
    this.plot = h(".plot", { role: "img", "aria-label": `Chart of ${title}` });
    this.summary = h(".summary");
    this.actions = h(".actions");
    const note = h(".note");
    this.element = h(
      "figure.card.chart",
      h("figcaption", h("h3", clipped(title)), note, this.summary, this.actions),
      this.plot,
    );
    this.#task = new Task(async () => {
      const reading = (this.#data ??= read());
      const first = !window.Plotly;
      const [Plotly, data] = await Promise.all([loadPlotly(), reading]).catch((error) => {
        this.#data = null;
        throw error;
      });
      // Loading the library is no measure of how long this chart should rest.
      if (first) return this.#task.now();
      // One chart to a turn of the event loop, so that typing and scrolling get theirs.
      await new Promise((resolve) => setTimeout(resolve));
      if (!charts.has(this)) return;
      const figure = draw(data);
      this.#describe = figure.describe;
      fill(note, figure.note);
      const size = { width: this.plot.clientWidth, height: this.plot.clientHeight };
      await Plotly.react(this.plot, figure.traces, { ...figure.layout, ...size }, CONFIG);
      if (this.#listening) return;
      this.#listening = true;
      this.plot.on("plotly_hover", ({ points, xvals, event }) => showTooltip(event, this.#describe(points, xvals[0])));
      this.plot.on("plotly_unhover", hideTooltip);
      listen(this.plot);
    }).whileInView(this.element);
    this.plot.addEventListener("pointerleave", hideTooltip);
    this.#resizes = new ResizeObserver(() => this.#listening && this.redraw());
    this.#resizes.observe(this.plot);
    charts.add(this);
    this.#task.now();
  }

  redraw() {
    this.#task.now();
  }

  /** The user asked for other data. */
  reload() {
    this.#data = null;
    this.#task.now();
  }

  /** The run has more data. */
  refresh() {
    this.#data = null;
    this.#task.soon();
  }

  remove() {
    charts.delete(this);
    this.#task.stop();
    this.#resizes.disconnect();
    this.element.remove();
    if (this.#listening) window.Plotly.purge(this.plot);
  }
}
