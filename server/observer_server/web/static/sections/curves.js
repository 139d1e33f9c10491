// The logged metrics of one or several runs, a page of charts at a time.

import { getForPage, getOfRun } from "../api.js";
import { xChoices } from "../charts/axis.js";
import { Curve } from "../charts/curve.js";
import { resetZoom, zoomRange } from "../charts/zoom.js";
import { button, matcher, searchBox, select, slider, toggle } from "../controls.js";
import { fill, h } from "../dom.js";
import { byName, count, number, runName } from "../format.js";
import * as view from "../view.js";

const PER_PAGE = 24;
const MAX_X_CHOICES = 200;

export function curves() {
  const charts = new Map();
  let runs = [];
  let names = [];

  const x = select("x", "X axis", xChoices([]), { from: "", to: "" });
  const reset = button("Reset zoom", resetZoom);
  const grid = h(".grid");
  const footer = h(".pager");
  const tools = [
    searchBox("metrics", "Filter metrics", { page: "" }),
    h("label.field", "X", x),
    slider("smooth", "Smoothing", 0.99, 0.01),
    toggle("log", "Log scale"),
    reset,
  ];

  function sources(name, axis) {
    const has = ({ metrics }) => metrics.has(name) && (!axis.metric || metrics.has(axis.metric));
    return runs.filter(has).map(({ run }) => ({
      run,
      color: run.color,
      label: runs.length > 1 ? runName(run) : name,
      best: run.best?.metric === name ? run.best : null,
      read: (query) => getOfRun(run.id, "series", { name, ...query }),
      readMeans: (query) => getForPage(run.id, "means", { name, ...query }),
    }));
  }

  function chartOf(name) {
    const chart = charts.get(name) ?? new Curve(name, (axis) => sources(name, axis));
    const state = JSON.stringify(
      runs.map(({ run, metrics }) => [run.id, metrics.get(name), run.best?.metric === name && run.best]),
    );
    if (charts.has(name) && chart.state !== state) chart.refresh();
    chart.state = state;
    charts.set(name, chart);
    const wide = view.getAll("wide").includes(name);
    const resized = chart.element.classList.contains("wide") !== wide;
    chart.element.classList.toggle("wide", wide);
    if (resized) chart.reload();
    const label = `${wide ? "Shrink" : "Enlarge"} ${name}`;
    fill(
      chart.actions,
      button(wide ? "⤡" : "⤢", () => view.toggle("wide", name), {
        class: "icon",
        title: label,
        "aria-label": label,
        "data-key": "size",
      }),
    );
    fill(chart.summary, runs.length === 1 && latest(runs[0].run, runs[0].metrics.get(name)));
    return chart;
  }

  function show() {
    const matching = names.filter(matcher("metrics"));
    const pages = Math.max(1, Math.ceil(matching.length / PER_PAGE));
    const page = Math.min(pages, Math.max(1, parseInt(view.get("page")) || 1));
    const shown = matching.slice((page - 1) * PER_PAGE, page * PER_PAGE);
    for (const [name, chart] of charts) {
      if (shown.includes(name)) continue;
      chart.remove();
      charts.delete(name);
    }
    shown.map(chartOf).forEach(({ element }, index) => {
      if (grid.children[index] !== element) grid.insertBefore(element, grid.children[index] ?? null);
    });
    const turn = (text, to) => {
      const go = () => {
        view.set({ page: to > 1 ? to : "" }, { push: true });
        grid.closest("section").scrollIntoView();
      };
      return button(text, go, { disabled: to < 1 || to > pages });
    };
    const place = `${count((page - 1) * PER_PAGE + 1)}–${count((page - 1) * PER_PAGE + shown.length)} of ${count(matching.length)} metrics`;
    fill(
      footer,
      pages > 1 && [place, turn("Previous", page - 1), turn("Next", page + 1)],
      !shown.length && h("p.empty", "No metric matches."),
    );
    // Among thousands, the filter also picks what is offered for x.
    x.setOptions(xChoices((names.length > MAX_X_CHOICES ? matching : names).slice(0, MAX_X_CHOICES)));
  }

  const showZoom = () => (reset.hidden = !zoomRange());
  showZoom();
  view.on(["from", "to"], showZoom);
  view.on(["metrics", "page", "wide"], show);

  async function refresh(current) {
    runs = await Promise.all(
      current.map(async (run) => {
        const { items } = await getOfRun(run.id, "metrics");
        return { run, metrics: new Map(items.map((item) => [item.name, item])) };
      }),
    );
    const objectives = new Set(current.map((run) => run.objective.metric));
    const weight = (name) =>
      objectives.has(name) ? 0 : /(^|[/_])loss$/i.test(name) ? 1 : /^(epoch|step|lr)$/.test(name) ? 3 : 2;
    const all = [...new Set(runs.flatMap(({ metrics }) => [...metrics.keys()]))].sort(byName);
    names = [0, 1, 2, 3].flatMap((wanted) => all.filter((name) => weight(name) === wanted));
    show();
    return names.length > 0;
  }

  return { title: "Curves", tools, body: [grid, footer], refresh };
}

function latest(run, metric) {
  return [
    metric.non_finite > 0 && h("span.bad", `${count(metric.non_finite)} non-finite`),
    run.best?.metric === metric.name &&
      run.best.value !== metric.last &&
      h("span.muted", `best ${number(run.best.value)}`),
    h("b", { title: `At step ${count(metric.last_step)}` }, number(metric.last)),
  ];
}
