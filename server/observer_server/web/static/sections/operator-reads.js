// A run's operators, read once for all the sections that show them.

import * as view from "../view.js";
import { getOfRank } from "./rank-choice.js";

// Each update of the page brings new run objects, so no answer outlives the update that it was read for.
const answers = new WeakMap();

export const arrangement = () => (["type", "operator"].includes(view.get("by")) ? view.get("by") : "tree");

export function readOperators(run, by) {
  const key = `${by} ${view.get("rank")}`;
  if (answers.get(run)?.key !== key) {
    const answer = getOfRank(run.id, "operators", { by });
    answers.set(run, { key, answer });
    answer.catch(() => answers.delete(run));
  }
  return answers.get(run).answer;
}
