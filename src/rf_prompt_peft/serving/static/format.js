/** Format seconds as m:ss, with tenths below a minute of total `duration`. */
export function formatTime(seconds, duration = Infinity) {
  const digits = duration < 60 ? 1 : 0;
  const rounded = Number(seconds.toFixed(digits));
  return `${Math.floor(rounded / 60)}:${(rounded % 60).toFixed(digits).padStart(2 + 2 * digits, "0")}`;
}

/** Format a probability as a percentage that never rounds to certainty. */
export function formatProbability(probability) {
  if (probability < 0.01) return "<1%";
  if (probability > 0.99) return ">99%";
  return `${Math.round(100 * probability)}%`;
}
