// Numbers as people read them. The API spells non-finite values as strings, which `Number` reads.

export const ABSENT = "–";

const orAbsent =
  (format) =>
  (given, ...rest) => {
    if (given == null) return ABSENT;
    const value = Number(given);
    if (Number.isFinite(value)) return format(value, ...rest);
    return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "-∞";
  };

const grouped = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dated = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const count = orAbsent((value) => grouped.format(Math.round(value) + 0));
export const compact = orAbsent((value) => short.format(value));
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const date = (unixSeconds) => dated.format(unixSeconds * 1000);

export const number = orAbsent((value, digits = 4) => {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return Number.isInteger(value) || size >= 10 ** (digits - 1) ? count(value) : value.toPrecision(digits);
});

export const percent = orAbsent((share) => {
  const size = Math.abs(share);
  return `${(100 * share).toFixed(size < 0.0995 || (size > 0.99 && size < 1) ? 1 : 0)}%`;
});

const TIME_UNITS = [
  ["d", 86400, 172800],
  ["h", 3600, 7200],
  ["min", 60, 120],
  ["s", 1, 1],
  ["ms", 1e-3, 1e-3],
];

/** The unit that suits so many seconds, and its size in seconds. */
export const timeUnit = (seconds) => TIME_UNITS.find(([, , from]) => Math.abs(seconds) >= from) ?? ["µs", 1e-6];

export const duration = orAbsent((seconds) => {
  const [unit, size] = timeUnit(seconds);
  return seconds === 0 ? "0" : `${number(seconds / size, 3)} ${unit}`;
});

export const signed = (format, value) => (value > 0 ? "+" : "") + format(value);

export function ago(unixSeconds) {
  const seconds = Date.now() / 1000 - unixSeconds;
  if (seconds < 120) return seconds < 60 ? "just now" : "1 min ago";
  const [unit, size] = timeUnit(seconds);
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

export const bytes = orAbsent((amount) => {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(Math.abs(amount)) / 10)));
  return `${number(amount / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const runName = (run) => run.name || run.id;
