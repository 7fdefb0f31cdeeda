// One job's own view, which takes the place of the cards while the address names a job.

import { address, go, link } from "./address.js";
import { find, list, write } from "./dom.js";
import { counted, moment, quoted, seconds, span, whole } from "./format.js";
import { fillJob, nameOf, strangerRemark } from "./job-row.js";
import { Feed, ask } from "./server.js";
import { onTokenChange } from "./token.js";

// The server counts more of a large job's failures with each request.
const COUNTING_SECONDS = 0.1;

const view = find("#job-view");
let snapshot = null;
let id = "";
let answer = {};
/** Names this visit's retry, so that a second click makes no second job. */
let retryKey = "";

const feed = new Feed("job", (latest) => {
  const read = latest.found?.failures_read;
  const isCounting = latest.found?.ended && read < latest.found.failed && read !== answer.found?.failures_read;
  feed.seconds = isCounting ? COUNTING_SECONDS : 1;
  if (latest.found || latest.status) answer = latest;
  draw();
});

const duration = (value) => (value < 60 ? seconds(Math.max(value, 0)) : span(value));

function times({ created, queued, started, ended, state, succeeded, failed }) {
  // Release 0.1 did not record when a job was queued or started.
  const isLost = started === null && (state === "running" || succeeded + failed > 0);
  const absent = isLost ? "Not recorded" : ended ? "Never" : "Not yet";
  const between = (from, to) => `${duration((to ?? snapshot.time) - from)}${to ? "" : " so far"}`;
  return [
    ["Created", moment(created)],
    ["Started", started ? moment(started) : absent],
    ["Ended", ended ? moment(ended) : "Not yet"],
    ["Waited", queued && between(queued, started ?? ended)],
    ["Ran", started && between(started, ended)],
  ];
}

function drawDetails(job) {
  const details = [
    ["Id", job.id],
    ["Tenant", snapshot.takes_tokens && job.tenant],
    ...times(job),
    ["Priority", job.priority && String(job.priority)],
    ["Device", job.device],
    ["Output folder", job.output],
    ["Retry of", job.retry_of, job.retry_of],
    ...job.retries.map((retry) => ["Retried as", retry, retry]),
  ].filter(([, text]) => text);
  const keyOf = ([label, , target = ""]) => label + target;
  list(find("dl", view), "job-detail", details, keyOf, (row, [label, text, target]) => {
    write(find("dt", row), label);
    write(find("a", row), text);
    if (target) find("a", row).href = link({ job: target });
  });
}

function fillMessage(row, { text, count, keys }) {
  write(find(".message", row), text);
  write(find(".noun", row), count === 1 ? "Item " : "Items ");
  // Each key has an element of its own, so that its direction of writing cannot move the others.
  list(find(".examples", row), "job-key", keys, String, (part, key) => write(find("bdi", part), key));
  write(find(".more", row), count > keys.length ? ` and ${whole(count - keys.length)} more` : "");
}

const sum = (groups) => groups.reduce((total, { count }) => total + count, 0);

function fillReason(row, { reason, meaning, count, messages }) {
  write(find(".reason", row), reason || "No reason given");
  write(find(".badge", row), counted(count, "item"), "bad");
  write(find(".meaning", row), meaning);
  list(find("ul", row), "job-message", messages, ({ text }) => text, fillMessage);
  const others = count - sum(messages);
  write(find(".rest", row), others ? `${counted(others, "more item")} with other messages` : "");
}

function drawFailures({ failed, failures_read: read, reasons, tenant, id: jobId }) {
  const part = find("#job-failures");
  part.hidden = !failed;
  list(find(".rows", part), "job-reason", reasons, ({ reason }) => reason, fillReason);
  const partial = `Counted ${whole(read)} of ${whole(failed)} so far`;
  write(find("header p", part), read < failed ? partial : "");
  const notes = [
    read > sum(reasons) && `${counted(read - sum(reasons), "more item")} failed for other reasons.`,
    `“ndwire job results ${jobId} --failed” lists every one${tenant === snapshot.caller.name ? "" : ", for the job’s owner"}.`,
  ];
  write(find(".note", part), notes.filter(Boolean).join(" "));
}

function remark() {
  if (!snapshot.caller) return strangerRemark(snapshot);
  if (answer.status !== 404) return answer.why ?? "";
  const whose = snapshot.caller.is_admin ? "There is" : "You have";
  return `${whose} no job with this id. It may have been deleted, or have expired.`;
}

function draw() {
  const job = snapshot.caller && answer.found;
  write(find(".empty", view), id && remark());
  // Its markup is made afresh, so that nothing of a job stays in the page once it is out of sight.
  list(find("#job-body"), "job-page", job ? [job] : [], () => job.id, (body) => fillJob(body, job));
  if (!job) return;
  drawDetails(job);
  drawFailures(job);
  find("[name=cancel]", view).hidden = job.ended !== null;
  find("[name=retry]", view).hidden = job.state !== "completed_with_failures";
}

/** Gives the server's answer, unless it failed or the viewer has moved on. */
async function act(button, query) {
  const problem = find(".refusal", view);
  button.disabled = true;
  const { found, status, why } = await ask(`job/${button.name}`, { id, ...query }, "POST");
  button.disabled = false;
  write(problem, found ? "" : `${why}${status ? "" : " It may still take effect, and is safe to repeat."}`);
  feed.refresh();
  return button.isConnected && found;
}

async function press({ target }) {
  if (target.name === "cancel") {
    const question = `Cancel ${quoted(nameOf(answer.found))}? It keeps its results so far, and cannot be resumed or retried.`;
    if (confirm(question)) await act(target);
  } else if (target.name === "retry") {
    const retry = await act(target, { key: retryKey });
    if (retry) go({ job: retry.id });
  }
}

function open(next) {
  const last = id;
  [id, answer] = [next, {}];
  retryKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  view.hidden = !id;
  if (id) {
    view.focus();
    scrollTo(0, 0);
  } else {
    (find(`#jobs [data-key="${CSS.escape(last)}"] .name`) ?? find("#job-search")).focus();
  }
}

export function showJobView(latest) {
  snapshot = latest;
  if (address("job") !== id) open(address("job"));
  find(".back", view).href = link({ job: null });
  feed.follow(snapshot.caller && id ? { id } : null);
  draw();
}

onTokenChange(() => {
  answer = {};
});
view.addEventListener("click", press);
