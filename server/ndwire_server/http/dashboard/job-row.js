// What a job's row in a list and its own view have in common.

import { fillBar, find, write } from "./dom.js";
import { counted, span, whole } from "./format.js";

export const STATES = {
  running: ["Running", "blue"],
  queued: ["Queued", "plain"],
  submitting: ["Submitting", "plain"],
  succeeded: ["Succeeded", "good"],
  completed_with_failures: ["With failures", "warn"],
  cancelled: ["Cancelled", "plain"],
};

export const nameOf = (job) => job.name || "Unnamed";

function progress({ state, items, succeeded, failed, seconds_left: left }) {
  if (state === "submitting") return `${counted(items, "item")} so far`;
  const parts = [`${whole(succeeded + failed)} of ${counted(items, "item")}`];
  if (failed) parts.push(`${whole(failed)} failed`);
  if (left !== null) parts.push(`${span(Math.max(left, 1))} left`);
  return parts.join(" · ");
}

/** Fills in a job's name, state, progress and obstacle. */
export function fillJob(root, job) {
  const bar = find(".bar", root);
  const [label, tone] = job.obstacle ? ["Held up", "warn"] : STATES[job.state];
  write(find(".name", root), nameOf(job));
  write(find(".badge", root), label, tone);
  bar.setAttribute("aria-label", nameOf(job));
  bar.dataset.tone = job.state === "completed_with_failures" ? "good" : tone;
  if (job.items) fillBar(bar, job.succeeded / job.items, job.failed / job.items);
  else fillBar(bar, Number(job.state === "succeeded"), 0);
  write(find(".items", root), progress(job));
  write(find(".problem", root), job.obstacle ?? "");
}

/** What to tell a viewer whom the server does not know. */
export function strangerRemark({ takes_tokens: takesTokens }) {
  if (takesTokens) return "Sign in to see your jobs.";
  return "The server cannot tell who is looking, so jobs are only counted. “ndwire job list” shows yours.";
}
