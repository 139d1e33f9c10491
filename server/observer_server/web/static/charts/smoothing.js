/**
 * A smoothed value for each point of a line. Thinning leaves only extremes, whose average is not the series'. So a
 * thinned line is smoothed through its `means`, and without those not at all.
 */
export function smoothLine({ step, value, thinned, means }, weight) {
  if (!thinned) return smooth(value, weight);
  if (!means?.step.length) return null;
  const levels = smooth(means.mean.map(Number), weight);
  let bucket = 0;
  return value.map((raw, at) => {
    while (means.step[bucket + 1] <= step[at]) bucket++;
    return Number.isFinite(raw) ? levels[bucket] : raw;
  });
}

/** A bias-corrected moving average. Non-finite values stay as they are, and do not enter it. */
function smooth(values, weight) {
  let average = 0;
  let mass = 0;
  return values.map((value) => {
    if (!Number.isFinite(value)) return value;
    average = weight * average + (1 - weight) * value;
    mass = weight * mass + (1 - weight);
    return average / mass;
  });
}
