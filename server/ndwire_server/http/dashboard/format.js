const short = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));

function scaled(value, base, units) {
  let index = 0;
  for (; value >= base - 0.5 && index < units.length - 1; index++) value /= base;
  return short(value) + units[index];
}

export const whole = (value) => value.toLocaleString("en");

export const counted = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A user's text inside a dialog's sentence, isolated so that its direction of writing cannot turn the rest round. */
export const quoted = (text) => `“\u2068${text}\u2069”`;

export const number = (value) => scaled(Number(value.toFixed(value < 1 ? 3 : 1)), 1000, ["", "k", "M", "G", "T"]);

/** A count, which is exact until it is too long to read. */
export const tally = (value) => (value < 1e6 ? whole(Math.round(value)) : number(value));

export const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);

export const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`);

export function seconds(value) {
  if (value === null) return "–";
  if (value >= 3600) return `${short(value / 3600)} h`;
  return value ? scaled(value * 1e6, 1000, [" µs", " ms", " s"]) : "0 s";
}

/** A long time, in its two largest units. */
export function span(value) {
  const total = Math.max(Math.round(value), 0);
  const parts = [
    [Math.floor(total / 86400), "d"],
    [Math.floor(total / 3600) % 24, "h"],
    [Math.floor(total / 60) % 60, "min"],
    [total % 60, "s"],
  ];
  const first = parts.findIndex(([count]) => count);
  if (first < 0) return "0 s";
  return parts.slice(first, first + 2).filter(([count]) => count).flat().join(" ");
}

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const clock = (time) => CLOCK.format(time * 1000);

const MOMENT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const moment = (time) => MOMENT.format(time * 1000);
