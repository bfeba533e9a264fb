// Formats numbers, sizes and times for people.

const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
let skewS = 0;

/** Sets the cluster's time. Ages are counted from it, since the browser's clock may be wrong. */
export function setClock(at) {
  const skew = at - Date.now() / 1000;
  skewS = Math.abs(skew) > 5 ? skew : 0;
}

export const now = () => Date.now() / 1000 + skewS;
export const count = (number) => GROUPED.format(number);
export const compact = (number) => COMPACT.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const ago = (at) => (now() - at < 2 ? "just now" : `${roughSpan(now() - at)} ago`);
export const runTime = (job) => (job.ended_at ?? now()) - job.started_at;
export const bytes = (size) => scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
export const rate = (bits) => scaled(bits, 1000, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"]);
export const rtt = (micros) => scaled(micros, 1000, ["µs", "ms", "s"], 2);

/** Formats a percentage. It shows 0% only for nothing, and 100% only for all. */
export function percent(part, whole) {
  if (!whole || !part) return "0%";
  const rounded = Math.round((100 * part) / whole);
  return rounded < 1 ? "<1%" : `${part < whole ? Math.min(rounded, 99) : rounded}%`;
}

export function span(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const s = Math.round(seconds);
  const pair = (big, bigUnit, small, smallUnit) =>
    `${Math.floor(big)} ${bigUnit}${small >= 1 ? ` ${Math.floor(small)} ${smallUnit}` : ""}`;
  if (s < 60) return `${s} s`;
  if (s < 3600) return pair(s / 60, "min", s % 60, "s");
  if (s < 86400) return pair(s / 3600, "h", (s % 3600) / 60, "min");
  return pair(s / 86400, "d", (s % 86400) / 3600, "h");
}

/** Formats a duration in its largest unit only, as in "3 h". */
export function roughSpan(seconds) {
  return span(Math.max(Math.floor(seconds), 1)).split(" ").slice(0, 2).join(" ");
}

/** Formats the time of day, with the date unless that is today. */
export function clock(at, { seconds = true } = {}) {
  const date = new Date(at * 1000);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  const time = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return date.toLocaleString("en", { ...day, ...time, ...(seconds && { second: "2-digit" }) });
}

function scaled(value, base, units, digits = 3) {
  let step = 0;
  for (; value >= base - 0.5 && step < units.length - 1; step++) value /= base;
  const rounded = value >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits));
  return `${rounded}\u00a0${units[step]}`;
}
