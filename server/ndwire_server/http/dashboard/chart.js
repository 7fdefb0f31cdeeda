// One line chart: its legend, axes and curves, and a read-out for the pointer or the arrow keys.

import { clone, find, list, shape, write } from "./dom.js";
import { clock } from "./format.js";

const MARGIN = { left: 58, right: 4, top: 8, bottom: 20 };
const TICK_SECONDS = [15, 20, 30, 60, 120, 300, 600];
const TICK_PIXELS = 64;
const SNAP_PIXELS = 16;

/** Splits points wherever a series has no data. */
function runs(points, key) {
  const found = [];
  points.forEach((point, index) => {
    if (point[key] === null) return;
    const before = points[index - 1];
    if (before?.stretch !== point.stretch || before[key] === null) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

export class Chart {
  element = clone("chart");
  #svg = find("svg", this.element);
  #hidden = new Set();
  #spec;
  #view;
  #limit;
  #frame;
  /** In pixels, or null while there is no read-out. */
  #cursor = null;

  constructor(spec) {
    this.#spec = spec;
    this.element.id = spec.id;
    write(find("h2", this.element), spec.title);
    this.#svg.setAttribute("aria-label", `${spec.title} over time. The arrow keys read out its values.`);
    find(".legend", this.element).addEventListener("click", (event) => this.#toggle(event));
    for (const type of ["pointermove", "pointerdown"]) {
      this.#svg.addEventListener(type, (event) => {
        this.#point(event.clientX - this.#svg.getBoundingClientRect().left);
      });
    }
    this.#svg.addEventListener("pointerleave", (event) => {
      // A finger leaves as soon as it is lifted, which is when the read-out can be seen.
      if (event.pointerType !== "touch") this.#point(null);
    });
    this.#svg.addEventListener("blur", () => this.#point(null));
    this.#svg.addEventListener("keydown", (event) => this.#step(event));
    new ResizeObserver(() => this.#view && this.#draw()).observe(this.#svg);
  }

  update(view, snapshot) {
    this.#view = view;
    this.#limit = this.#spec.limit?.(snapshot);
    write(find("header p", this.element), this.#spec.caption(snapshot));
    this.#draw();
  }

  #toggle(event) {
    const key = event.target.closest("button")?.dataset.key;
    if (!key) return;
    if (!this.#hidden.delete(key)) this.#hidden.add(key);
    this.#draw();
  }

  #text(value) {
    return value === null || value === undefined ? "–" : this.#spec.format(value) + (this.#spec.unit ?? "");
  }

  #draw() {
    const { series, scale, quiet = "" } = this.#spec;
    const { points, end, seconds, latest } = this.#view;
    list(find(".legend", this.element), "legend-entry", series, ({ key }) => key, (button, each) => {
      button.setAttribute("aria-pressed", !this.#hidden.has(each.key));
      write(find(".key", button), each.label, each.tone);
      write(find("b", button), this.#text(latest?.[each.key]));
    });

    const shown = series.filter(({ key }) => !this.#hidden.has(key));
    const values = shown.flatMap(({ key }) => points.map((point) => point[key])).filter(Boolean);
    write(find(".quiet", this.element), values.length || this.#hidden.size ? "" : quiet);

    // A limit that is far off would flatten the curves.
    const showsLimit = Math.max(0, ...values) > this.#limit / 3;
    const { ticks, place } = scale(showsLimit ? [...values, this.#limit] : values);
    const box = this.#svg.getBoundingClientRect();
    const [left, right] = [MARGIN.left, box.width - MARGIN.right];
    const [top, bottom] = [MARGIN.top, box.height - MARGIN.bottom];
    const x = (time) => right - ((end - time) / seconds) * (right - left);
    const y = (value) => bottom - place(value) * (bottom - top);
    this.#frame = { left, right, top, bottom, x, y, points, shown };

    this.#drawAxes(ticks, showsLimit);
    find(".curves", this.element).replaceChildren(...shown.map((each) => this.#curve(each)).reverse());
    this.#point(this.#cursor);
  }

  #drawAxes(ticks, showsLimit) {
    const { left, right, bottom, x, y } = this.#frame;
    const { end, seconds } = this.#view;
    const rule = (value, kind) => {
      const level = Math.round(y(value)) + 0.5;
      return shape("line", { class: kind, x1: left, x2: right, y1: level, y2: level });
    };
    const marks = ticks.flatMap((tick) => [
      rule(tick, "rule"),
      shape("text", { class: "value", x: left - 8, y: y(tick) + 4 }, this.#spec.format(tick)),
    ]);
    if (showsLimit) {
      marks.push(rule(this.#limit, "limit"), shape("text", { x: left + 4, y: y(this.#limit) - 4 }, "limit"));
    }
    const step = TICK_SECONDS.find((each) => x(end) - x(end - each) >= TICK_PIXELS) ?? seconds;
    for (let time = Math.ceil((end - seconds) / step) * step; time <= end; time += step) {
      const label = step < 60 ? clock(time) : clock(time).slice(0, -3);
      marks.push(shape("line", { class: "rule", x1: x(time), x2: x(time), y1: bottom, y2: bottom + 5 }));
      if (x(time) + 3.5 * label.length < right) {
        marks.push(shape("text", { class: "time", x: x(time), y: bottom + 17 }, label));
      }
    }
    find(".axes", this.element).replaceChildren(...marks);
  }

  #curve({ key, tone }) {
    const { bottom, x, y, points } = this.#frame;
    const group = shape("g", { "data-key": key, "data-tone": tone });
    for (const run of runs(points, key)) {
      const corners = run.map((point) => `${x(point.time).toFixed(1)},${y(point[key]).toFixed(1)}`);
      if (run.length === 1) {
        group.append(shape("circle", { cx: x(run[0].time), cy: y(run[0][key]), r: 1.75 }));
        continue;
      }
      // On a logarithmic axis, an area would mean nothing.
      if (!this.#spec.isPercentile) {
        const base = [run.at(-1), run[0]].map((point) => `${x(point.time)},${bottom}`);
        group.append(shape("polygon", { points: [...corners, ...base].join(" ") }));
      }
      group.append(shape("polyline", { points: corners.join(" ") }));
    }
    return group;
  }

  #nearest() {
    const { x, points } = this.#frame;
    const distances = points.map((point) => Math.abs(x(point.time) - this.#cursor));
    const least = Math.min(...distances);
    return least <= SNAP_PIXELS ? distances.indexOf(least) : -1;
  }

  #step(event) {
    const { x, points } = this.#frame;
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") this.#point(null);
    if (!move || !points.length) return;
    event.preventDefault();
    const index = this.#cursor === null ? -1 : this.#nearest();
    const point = index < 0 ? points.at(-1) : (points[index + move] ?? points[index]);
    this.#point(x(point.time));
  }

  #point(cursor) {
    this.#cursor = cursor;
    const { left, right, top, bottom, x, y, points, shown } = this.#frame;
    const point = cursor === null ? undefined : points[this.#nearest()];
    const [marks, readout] = [find(".cursor", this.element), find(".readout", this.element)];
    readout.hidden = !point;
    marks.replaceChildren();
    if (!point) return;

    const at = x(point.time);
    marks.append(shape("line", { x1: at, x2: at, y1: top, y2: bottom }));
    for (const { key, tone } of shown.filter((each) => point[each.key] !== null)) {
      marks.append(shape("circle", { "data-tone": tone, cx: at, cy: y(point[key]), r: 4 }));
    }
    const { step } = this.#view;
    const merged = step > 1 ? ` · ${this.#spec.isPercentile ? "all calls" : "mean"} of ${Math.round(point.seconds)} s` : "";
    write(find("p", readout), clock(point.time) + merged);
    list(find("dl", readout), "readout-entry", shown, ({ key }) => key, (row, { key, label, tone }) => {
      write(find("dt", row), label, tone);
      write(find("dd", row), this.#text(point[key]));
    });
    const width = readout.offsetWidth;
    const beside = at > (left + right) / 2 ? at - width - 12 : at + 12;
    readout.style.left = `${Math.max(0, Math.min(beside, right - width))}px`;
  }
}
