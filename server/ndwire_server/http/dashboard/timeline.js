// The samples of the last quarter of an hour, and the points and totals that are made of them.

const KEPT_SECONDS = 900;
// A busy server may be late with a sample. After this long, there is really no data.
const GAP_SECONDS = 5;
// Longer ranges merge samples, since they have more of them than a chart has room for.
const STEPS = { 60: 1, 300: 3, 900: 10 };

const RATES = [
  ...["requests", "ops", "items", "errors", "failed_items", "refusals"],
  ...["received", "sent", "queue", "transfer", "compute"],
];
const LEVELS = ["used", "reserved", "held_elsewhere"];

const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

const duration = (samples) => sum(samples, ({ seconds }) => seconds);

/** Each is the least duration that so many calls in a hundred did not exceed, or null with no calls. */
function percentiles(samples) {
  const joined = new Map();
  for (const { durations } of samples) {
    for (const [index, count, microseconds] of durations) {
      if (!joined.has(index)) joined.set(index, { index, count: 0, microseconds: 0 });
      const bucket = joined.get(index);
      bucket.count += count;
      bucket.microseconds += microseconds;
    }
  }
  const buckets = [...joined.values()].sort((a, b) => a.index - b.index);
  const calls = sum(buckets, ({ count }) => count);
  const at = (percent) => {
    let below = 0;
    const bucket = buckets.find(({ count }) => 100 * (below += count) >= percent * calls);
    return bucket ? bucket.microseconds / bucket.count / 1e6 : null;
  };
  return { p50: at(50), p95: at(95), p99: at(99) };
}

/** Integrates these fields over the samples' time, and divides by `seconds`. */
function integrals(samples, keys, seconds = 1) {
  const of = (key) => sum(samples, (sample) => sample[key] * sample.seconds) / seconds;
  return Object.fromEntries(keys.map((key) => [key, of(key)]));
}

function reasons(samples) {
  const found = new Map();
  for (const { time, reasons } of samples) {
    for (const [source, reason, count] of reasons) {
      const key = `${source} ${reason}`;
      found.set(key, { key, source, reason, time, count: count + (found.get(key)?.count ?? 0) });
    }
  }
  return [...found.values()].sort((a, b) => b.count - a.count);
}

/** The points of samples that have no gap between them. */
function points(samples, step) {
  // Slots are fixed to the clock, so that a curve keeps its shape as it scrolls.
  const slots = [...Map.groupBy(samples, ({ time }) => Math.floor(time / step)).values()];
  return slots.map((slot, index) => {
    const { time, stretch } = slot.at(-1);
    // The first and last slots are cut short, so a burst would stand taller there than it will
    // elsewhere. They borrow from their neighbours to make up a whole step.
    const isLast = index === slots.length - 1;
    const spare = isLast ? samples.slice(0, -slot.length) : index ? [] : samples.slice(slot.length).reverse();
    const joined = [...slot];
    while (spare.length && duration(joined) < step - 0.5) joined.push(spare.pop());
    const seconds = duration(joined);
    return { time, stretch, seconds, ...integrals(joined, [...RATES, ...LEVELS], seconds), ...percentiles(joined) };
  });
}

export class Timeline {
  #samples = [];
  #stretch = 0;
  #started = null;
  #now = 0;

  /** The time after which samples are still wanted. */
  since = 0;

  add({ samples, started, time }) {
    if (started !== this.#started) {
      // What led up to a restart is worth keeping, and the server has forgotten it.
      this.#samples = this.#samples.filter((sample) => sample.time < started);
      this.#started = started;
      this.#stretch++;
      this.since = 0;
    }
    for (const sample of samples) {
      if (sample.time - this.since > GAP_SECONDS) this.#stretch++;
      this.#samples.push({ ...sample, used: sample.held + sample.reserved, stretch: this.#stretch });
      this.since = sample.time;
    }
    this.#now = time;
    this.#samples = this.#samples.filter((sample) => sample.time > time - KEPT_SECONDS);
  }

  /** Points of one `stretch` have no gap between them. `latest` is the newest, with memory as it is now. */
  view(seconds) {
    const last = this.#samples.at(-1);
    const isCurrent = last?.stretch === this.#stretch && this.#now - last.time < GAP_SECONDS;
    const end = isCurrent ? last.time : this.#now;
    const step = STEPS[seconds];
    const samples = this.#samples.filter(({ time }) => time > end - seconds);
    const stretches = [...Map.groupBy(samples, ({ stretch }) => stretch).values()];
    const all = stretches.flatMap((each) => points(each, step));
    const latest = isCurrent ? { ...all.at(-1), ...Object.fromEntries(LEVELS.map((key) => [key, last[key]])) } : null;
    const totals = { ...integrals(samples, RATES), ...percentiles(samples), reasons: reasons(samples) };
    return { points: all, latest, totals, end, seconds, step };
  }
}
