// The top of a run's page: what it is, how it stands, and its key figures.

import { address } from "../api.js";
import { clipped, h } from "../dom.js";
import * as format from "../format.js";
import { statusBadge } from "../status.js";

export function headline(run, findings) {
  const facts = [
    run.name && h("code", run.id),
    run.group &&
      h("a.clip", { href: address("/", { project: run.project, group: run.group }), "data-key": "group" }, run.group),
    run.world_size > 1 && h("span", `${run.world_size} ranks`),
    h("span", { title: format.date(run.created) }, `started ${format.ago(run.created)}`),
  ];
  const clear =
    findings?.length === 0 && run.status !== "failed" && h("span.tag", { "data-severity": "none" }, "No findings");
  return [
    h(".headline", h("h1", clipped(format.runName(run))), statusBadge(run), clear, h(".facts", facts.filter(Boolean))),
    run.error ? h("pre.error", run.error) : null,
  ];
}

export function keyFigures(run, net) {
  const tile = (label, value, detail) =>
    h("", h("dt", clipped(label)), h("dd", h("b", value), h("span.muted", detail)));
  const waiting = net.input_seconds / (net.input_seconds + net.mean);
  return h(
    "dl.figures.card",
    run.best &&
      tile(`Best ${run.best.metric}`, format.number(run.best.value), `at step ${format.count(run.best.step)}`),
    tile("Steps", format.count(run.steps), `in ${format.duration(run.last_seen - run.created)}`),
    net.mean != null && tile("Step time", format.duration(net.mean), `p95 ${format.duration(net.p95)}`),
    net.input_seconds > 0 &&
      tile("Input wait", format.duration(net.input_seconds), `${format.percent(waiting)} of the time`),
    net.items_per_second != null && tile("Throughput", format.compact(net.items_per_second), "items a second"),
    run.overhead != null && tile("Observer's cost", format.percent(run.overhead), "of wall time"),
  );
}
