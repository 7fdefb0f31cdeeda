// What the chosen range adds up to, and its errors and refusals by reason.

import { find, list, write } from "./dom.js";
import { bytes, clock, seconds, span, tally } from "./format.js";

// The tones are those of the chart of errors.
const SOURCES = {
  request: ["failed requests", "bad"],
  item: ["failed job items", "violet"],
  refusal: ["refused requests", "amber"],
};

export function showTotals(view) {
  const { totals } = view;
  const ops = tally(totals.ops);
  const facts = [
    ["Requests", tally(totals.requests), `${tally(totals.refusals)} refused`],
    ["Job items", tally(totals.items), `${tally(totals.failed_items)} failed`],
    ["Errors", tally(totals.errors + totals.failed_items), "requests and items"],
    ["Latency", seconds(totals.p50), totals.p50 === null ? "" : `p50, and p99 ${seconds(totals.p99)}`],
    ["Compute", seconds(totals.compute), `for ${ops} ${ops === "1" ? "op" : "ops"}`],
    ["Received", bytes(Math.round(totals.received)), `and ${bytes(Math.round(totals.sent))} sent`],
  ];
  list(find("#totals dl"), "fact", facts, ([label]) => label, (row, [label, value, note]) => {
    write(find("dt", row), label);
    write(find("b", row), value);
    write(find("span", row), note);
  });

  list(find("#reasons tbody"), "reason", totals.reasons, ({ key }) => key, (row, each) => {
    write(find(".name", row), each.reason);
    write(find(".source", row), ...SOURCES[each.source]);
    write(find(".count", row), tally(each.count));
    write(find(".last", row), clock(each.time));
  });
  find("#reasons table").hidden = totals.reasons.length === 0;
  find("#reasons .empty").hidden = totals.reasons.length > 0;
  for (const card of ["#totals", "#reasons"]) write(find(`${card} header p`), `in the last ${span(view.seconds)}`);
}
