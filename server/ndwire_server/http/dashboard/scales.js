// A scale has its `ticks`, and `place` maps a value to its share of the axis, from 0 to 1.

const MOST_INTERVALS = 4;

function linear(top, steps) {
  const step = steps.find((each) => each * MOST_INTERVALS >= top);
  const intervals = Math.ceil(top / step);
  return {
    ticks: Array.from({ length: intervals + 1 }, (_, index) => index * step),
    place: (value) => value / (intervals * step),
  };
}

/** The axis reaches at least `least`, so that a trickle does not look like a flood. */
export const decimal = (least) => (values) => {
  const top = Math.max(least, ...values);
  const power = 10 ** Math.floor(Math.log10(top / MOST_INTERVALS));
  return linear(top, [1, 2, 2.5, 5, 10, 20].map((each) => each * power));
};

export const binary = (least) => (values) => {
  const top = Math.max(least, ...values);
  return linear(top, [2 ** Math.ceil(Math.log2(top / MOST_INTERVALS)), top]);
};

/** For latency, whose tail is often a hundred times its median. */
export function logarithmic(values) {
  const powers = (values.length ? values : [0.001, 0.1]).map((value) => Math.log10(value));
  const low = Math.floor(Math.min(...powers));
  const high = Math.max(Math.ceil(Math.max(...powers)), low + 1);
  return {
    ticks: Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index)),
    place: (value) => (Math.log10(value) - low) / (high - low),
  };
}
