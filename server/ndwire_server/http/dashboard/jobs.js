import { fillBar, find, list, write } from "./dom.js";
import { counted, span, whole } from "./format.js";

const STATES = {
  running: ["Running", "blue"],
  queued: ["Queued", "plain"],
  submitting: ["Submitting", "plain"],
  succeeded: ["Succeeded", "good"],
  completed_with_failures: ["With failures", "warn"],
  cancelled: ["Cancelled", "plain"],
};

function progress({ state, items, succeeded, failed, seconds_left: left }) {
  if (state === "submitting") return `${counted(items, "item")} so far`;
  const parts = [`${whole(succeeded + failed)} of ${counted(items, "item")}`];
  if (failed) parts.push(`${whole(failed)} failed`);
  if (left !== null) parts.push(`${span(Math.max(left, 1))} left`);
  return parts.join(" · ");
}

function fill(row, job, { time, takes_tokens: hasOwners }) {
  const [name, bar] = [job.name || "Unnamed", find(".bar", row)];
  const [label, tone] = job.obstacle ? ["Held up", "warn"] : STATES[job.state];
  write(find(".name", row), name);
  find(".name", row).title = name;
  write(find(".badge", row), label, tone);
  bar.setAttribute("aria-label", name);
  bar.dataset.tone = job.state === "completed_with_failures" ? "good" : tone;
  if (job.items) fillBar(bar, job.succeeded / job.items, job.failed / job.items);
  else fillBar(bar, Number(job.state === "succeeded"), 0);
  write(find(".items", row), progress(job));
  write(find(".origin", row), [hasOwners && job.owner, job.id, job.output && `to ${job.output}`].filter(Boolean).join(" · "));
  find(".origin", row).title = `Submitted ${span(time - job.created)} ago`;
  write(find(".problem", row), job.obstacle ?? "");
}

function remark({ caller, jobs, job_counts: counts, takes_tokens: takesTokens }) {
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  if (!total) return "No jobs yet. Submit one with “ndwire job submit”.";
  if (!caller && takesTokens) return "Sign in to see your jobs.";
  if (!caller) return "The server cannot tell who is looking, so jobs are only counted. “ndwire job list” shows yours.";
  if (!jobs.length) return "None of these jobs is yours.";
  return caller.is_admin && total > jobs.length ? `“ndwire job list” shows all ${whole(total)}.` : "";
}

export function showJobs(snapshot) {
  const { jobs, job_counts: counts } = snapshot;
  const states = Object.keys(STATES).filter((state) => counts[state]);
  list(find("#job-counts"), "job-count", states, String, (row, state) => {
    const [label, tone] = STATES[state];
    write(row, `${whole(counts[state])} ${label.toLowerCase()}`, tone);
  });
  list(find("#jobs .rows"), "job", jobs, ({ id }) => id, (row, job) => fill(row, job, snapshot));
  write(find("#jobs .empty"), remark(snapshot));
}
