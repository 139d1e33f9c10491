// Loads the chart library on first use, and gives it the page's look.

import { h } from "../dom.js";

let loading;

export function loadPlotly() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error("The chart script did not load. Trying again."));
    };
    const src = new URL("../plotly.min.js", import.meta.url);
    document.head.append(h("script", { src, onload: () => resolve(window.Plotly), onerror }));
  });
  return loading;
}

/** Plotly reads some HTML in every label. Whatever a user named goes through this first. */
export const plainText = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

/** Plotly cannot read `var(--name)`. */
export const resolved = (color) =>
  getComputedStyle(document.documentElement).getPropertyValue(color.slice(4, -1)).trim();

export const seriesColor = (index) => `var(--series-${index})`;

export const axis = (more) => ({
  gridcolor: resolved("var(--grid)"),
  zeroline: false,
  automargin: true,
  exponentformat: "e",
  ticklabelstandoff: 4,
  nticks: 6,
  ...more,
});

/** Beyond its SI prefixes Plotly writes a superscript, whose inline style the policy refuses. */
export const exponentFormat = (largest) => (largest >= 1 && largest < 1e14 ? "SI" : "e");

export const layout = (more) => ({
  margin: { l: 54, r: 14, t: 8, b: 26 },
  font: { family: resolved("var(--font)"), size: 11, color: resolved("var(--muted)") },
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  showlegend: false,
  ...more,
});

export const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };

/** A second y axis from 0 to 1, for marks that stand at the top or bottom edge whatever the data's range. */
export const edgeAxis = () => ({ overlaying: "y", range: [0, 1], visible: false, fixedrange: true });
