// The list of runs, with the leaderboard.

import { compareAddress, get, getOfRun, getWithConfigs } from "../api.js";
import { flatten } from "../config.js";
import { button, searchBox, select } from "../controls.js";
import { clipped, fill, h, setTrail } from "../dom.js";
import { FindingsColumn } from "../findings.js";
import { byName, count } from "../format.js";
import { poll, pollInterval } from "../live.js";
import { leaderboard, LEADERS } from "../runs/leaderboard.js";
import { currentSort, runsTable } from "../runs/table.js";
import { welcome } from "../runs/welcome.js";
import { STATUSES } from "../status.js";
import * as view from "../view.js";

const PER_PAGE = 50;
const MAX_RANKINGS = 100;
const FIRST_PAGE = { cursor: "" };
const QUERY = ["project", "group", "status", "search", "sort", "cursor"];

const project = select("project", "Project", [["", "All projects"]], { ...FIRST_PAGE, group: "" });
const status = select("status", "Status", [["", "Any status"], ...STATUSES.map((name) => [name, name])], FIRST_PAGE);
const ranking = h("select", {
  "aria-label": "Rank by",
  onchange: () => view.set({ sort: ranking.value, ...FIRST_PAGE }, { push: true }),
});
const [group, picks, leaders, list, pager] = [h(".tools"), h(".tools.end"), h(""), h(".card"), h(".pager")];
const toolbar = h(".toolbar", searchBox("search", "Search runs", FIRST_PAGE), project, status, ranking, group, picks);
const browser = h("", { hidden: true }, h("h1.unseen", "Runs"), leaders, toolbar, list, pager);
const start = h("");
document.getElementById("main").append(browser, start);

let page = { items: [], next: null };
let configs = new Map();
const health = new FindingsColumn();
let configsRead;
let rankedProject;
let rankedRun;
let metrics = [];
const cursorBefore = new Map();

/** The metric that the list is sorted by, and in which direction, as the leaderboard takes them. */
function rankedBy() {
  const [, mode, metric] = currentSort().match(/^-?(min|max):(.*)$/s) ?? [];
  return { metric, mode };
}

function show() {
  fill(list, page.items.length ? runsTable(page.items, configs, health) : h("p.empty", "No run matches."));
  health.follow(page.items);
  const cursor = view.get("cursor");
  const turn = (to) => view.set({ cursor: to }, { push: true });
  const next = () => {
    cursorBefore.set(page.next, cursor);
    turn(page.next);
  };
  const back = button(
    cursorBefore.has(cursor) || !cursor ? "Previous" : "First page",
    () => turn(cursorBefore.get(cursor)),
    { disabled: !cursor },
  );
  fill(pager, Boolean(cursor || page.next) && [back, button("Next", next, { disabled: !page.next, value: page.next })]);

  const picked = view.getAll("pick");
  const compare = h("a.primary", { href: compareAddress(picked), "data-key": "compare" }, `Compare ${picked.length}`);
  fill(
    picks,
    picked.length > 0 && [
      button("Clear", () => view.set({ pick: [] }), { class: "quiet" }),
      picked.length > 1 ? compare : h("span.muted", "Select one more"),
    ],
  );
  const leave = {
    type: "button",
    "aria-label": `Leave group ${view.get("group")}`,
    onclick: () => view.set({ group: "", ...FIRST_PAGE }),
  };
  fill(group, view.get("group") ? h("button", leave, clipped(view.get("group")), "×") : null);

  const choices = metrics.flatMap((name) => [
    [`min:${name}`, `Lowest ${name}`],
    [`-max:${name}`, `Highest ${name}`],
  ]);
  fill(
    ranking,
    [["", "Rank by a metric"], ...choices].map(([value, text]) => h("option", { value }, text)),
  );
  ranking.value = choices.some(([value]) => value === currentSort()) ? currentSort() : "";
}

async function read() {
  const query = { ...Object.fromEntries(QUERY.map((name) => [name, view.get(name)])), limit: PER_PAGE };
  const [found, projects] = await Promise.all([get("/runs", { ...query, config: false }), get("/projects")]);
  page = found;
  browser.hidden = !projects.items.length;
  fill(start, browser.hidden && welcome());
  project.setOptions([
    ["", "All projects"],
    ...projects.items.map(({ name, runs }) => [name, `${name} (${count(runs)})`]),
  ]);
  setTrail([query.project || "Runs"]);

  // A config can be a megabyte, so they are read again only when a run comes, takes its first step or ends.
  const stage = (runs) => runs.map((run) => [run.id, run.steps > 0, run.status]).join();
  const readConfigs = async () => {
    if (stage(page.items) === configsRead) return;
    const { items } = await getWithConfigs("/runs", query);
    configs = new Map(items.map((run) => [run.id, flatten(run.config)]));
    configsRead = stage(items);
  };
  // Losses of different projects do not compare, so without a choice it keeps to that of the first run it saw.
  const readLeaders = async () => {
    rankedProject = query.project || rankedProject || page.items[0]?.project;
    const scope = { project: rankedProject, group: query.group };
    const board = await get("/leaderboard", { ...scope, ...rankedBy(), k: LEADERS });
    fill(leaders, leaderboard(board, projects.items.length > 1 ? scope.project : null));
  };
  const readMetrics = async () => {
    const run = page.items.find(({ steps }) => steps > 0);
    if (!run || (run.id === rankedRun && metrics.length)) return;
    metrics = (await getOfRun(run.id, "metrics")).items
      .map(({ name }) => name)
      .sort(byName)
      .slice(0, MAX_RANKINGS);
    rankedRun = run.id;
  };
  await Promise.all([readConfigs().then(show), readLeaders(), readMetrics()]);
  show();
  return browser.hidden ? 1000 : pollInterval(page.items);
}

const reading = poll(read);
view.on(QUERY, () => reading.now());
view.on(["pick"], show);
