// The one hover label. It is the page's own, so names in it are text.

import { clipped, fill, h } from "../dom.js";
import { swatch } from "../table.js";

const GAP = 14;
const tooltip = document.body.appendChild(h(".tooltip", { role: "tooltip", hidden: true }));

/** `rows` are `{color, label, remark, value}`. */
export function showTooltip(pointer, { heading, rows }) {
  if (!pointer) return;
  const line = ({ color, label, remark, value }) =>
    h(".row", color && swatch(color), clipped(label), remark && h("span.muted", remark), h("b", value));
  fill(tooltip, h(".muted", heading), rows.map(line));
  tooltip.hidden = false;
  const { clientX: x, clientY: y } = pointer;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  tooltip.style.left = `${Math.max(0, x + GAP + width < innerWidth ? x + GAP : x - GAP - width)}px`;
  tooltip.style.top = `${Math.max(0, Math.min(y + GAP, innerHeight - height - 4))}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}

addEventListener("scroll", hideTooltip, { passive: true });
