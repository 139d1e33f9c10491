// One run.

import { address, findRun, getOfRun } from "../api.js";
import { seriesColor } from "../charts/plotly.js";
import { fill, h, setTrail } from "../dom.js";
import { findingCards } from "../findings.js";
import { runName } from "../format.js";
import { poll, pollInterval, Task } from "../live.js";
import { captures } from "../sections/captures.js";
import { config } from "../sections/config.js";
import { curves } from "../sections/curves.js";
import { markers } from "../sections/differences.js";
import { distributions } from "../sections/distributions.js";
import { gradients } from "../sections/gradients.js";
import { operators } from "../sections/operators.js";
import { outline } from "../sections/outline.js";
import { headline, keyFigures } from "../sections/overview.js";
import { rankChoice } from "../sections/rank-choice.js";
import { ranks } from "../sections/ranks.js";
import { slices } from "../sections/slices.js";
import { stepTime } from "../sections/step-time.js";
import { system } from "../sections/system.js";
import { timers } from "../sections/timers.js";

const id = document.documentElement.dataset.run;
const sections = outline([
  curves(),
  stepTime(),
  ranks(),
  operators(),
  markers(),
  captures(),
  timers(),
  gradients(),
  distributions(),
  slices(),
  system(),
  config(),
]);
const rank = rankChoice();
sections.navigation.append(rank);
const [top, health, figures] = [h(""), h(""), h("")];
document.getElementById("main").append(top, health, figures, sections.navigation, ...sections.elements);

let run;
let findings;
const overview = [
  new Task(async () => {
    findings = (await getOfRun(id, "findings")).items;
    fill(health, findingCards(findings));
    fill(top, headline(run, findings));
  }),
  new Task(async () => fill(figures, keyFigures(run, await getOfRun(id, "net", { max_points: 1 })))),
];

poll(async () => {
  const before = JSON.stringify(run);
  const found = await findRun(id);
  // It was deleted. Starting over drops all that shows it and reads it.
  if (run && !found) return location.reload();
  if (!found) {
    const back = h("a", { href: address("/") }, "See all runs");
    fill(
      top,
      h(".headline", h("h1", "No such run")),
      h("p.muted", `The service has no run ${id}. If it is only starting, it will appear here. `, back),
    );
    return pollInterval([]);
  }
  run = found;
  setTrail([run.project, address("/", { project: run.project })], [runName(run)]);
  fill(top, headline(run, findings));
  rank.offer(run.world_size);
  if (run.status === "running" || JSON.stringify(run) !== before) {
    for (const task of overview) task.soon();
    sections.update([{ ...run, color: seriesColor(0) }]);
  }
  return pollInterval([run]);
});
