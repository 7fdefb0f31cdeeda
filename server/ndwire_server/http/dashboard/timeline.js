// The samples of the last quarter of an hour, and the points that charts draw from them.

const KEPT_SECONDS = 900;
// A busy server may be late with a sample. After this long, there is really no data.
const GAP_SECONDS = 5;
// Longer ranges merge samples, since they have more of them than a chart has room for.
const STEPS = { 60: 1, 300: 3, 900: 10 };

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

  /** Points of one `stretch` have no gap between them. */
  view(seconds) {
    const last = this.#samples.at(-1);
    const latest = last?.stretch === this.#stretch && this.#now - last.time < GAP_SECONDS ? last : null;
    const end = latest?.time ?? this.#now;
    const step = STEPS[seconds];
    const points = [];
    for (const sample of this.#samples) {
      if (sample.time < end - seconds) continue;
      // Slots are fixed to the clock, so that a curve keeps its shape as it scrolls.
      const slot = Math.floor(sample.time / step);
      if (points.at(-1)?.slot !== slot || points.at(-1).stretch !== sample.stretch) {
        points.push({ slot, stretch: sample.stretch, samples: [] });
      }
      points.at(-1).samples.push(sample);
      points.at(-1).time = sample.time;
    }
    return { points, latest, end, seconds, step };
  }
}
