// The card that lists jobs. Its search, filters and pages are kept in the address.

import { address, go, link } from "./address.js";
import { find, list, write } from "./dom.js";
import { span, whole } from "./format.js";
import { STATES, fillJob, nameOf, strangerRemark } from "./job-row.js";
import { Feed } from "./server.js";
import { onTokenChange } from "./token.js";

const FILTERS = ["search", "state", "tenant"];
const LISTS = ["unfinished", "ended"];
const FIRST_PAGES = { unfinished: null, ended: null };
const NO_PAGE = { jobs: [], previous: null, next: null };
const TYPING_MS = 200;
// A search may read every job's name.
const SEARCH_SECONDS = 3;

const [search, stateFilter] = [find("#job-search"), find("#job-state")];
let snapshot = null;
let answer = {};
let typing = null;

const feed = new Feed("jobs", (latest) => {
  // The header reports a server that is away, and its last jobs stay in sight.
  if (latest.found || latest.status) answer = latest;
  draw();
});

const countsOf = ({ caller, job_counts: all, own_job_counts: own }) => (caller ? own : all) ?? {};

const hasJobs = () => Object.values(countsOf(snapshot)).some(Boolean);

function fill(row, job) {
  fillJob(row, job);
  Object.assign(find(".name", row), { href: link({ job: job.id }), title: nameOf(job) });
  const tenant = find(".tenant", row);
  tenant.hidden = !(snapshot.takes_tokens && snapshot.caller.is_admin);
  tenant.href = link({ tenant: job.tenant, ...FIRST_PAGES });
  write(tenant, job.tenant);
  const age = `${job.ended ? "ended" : "created"} ${span(snapshot.time - (job.ended ?? job.created))} ago`;
  write(find(".id", row), job.id);
  write(find(".age", row), age);
}

function drawList(name, page) {
  const part = find(`#${name}-jobs`);
  part.hidden = !page.jobs.length && page.previous === null;
  list(find(".rows", part), "job", page.jobs, ({ id }) => id, fill);
  find("nav", part).hidden = page.previous === null && page.next === null;
  for (const button of part.querySelectorAll("nav button")) {
    const cursor = { ...page, first: page.previous === null ? null : "" }[button.name];
    button.disabled = cursor === null;
    button.onclick = () => go({ [name]: cursor });
  }
}

function remark(pages) {
  const { caller } = snapshot;
  if (!snapshot.job_counts) return "Jobs cannot be read.";
  if (!hasJobs()) {
    const none = caller && !caller.is_admin ? "You have no jobs" : "No jobs yet";
    return `${none}. Submit one with “ndwire job submit”.`;
  }
  if (!caller) return strangerRemark(snapshot);
  if (!answer.found) return answer.why ?? "";
  if (pages.some(({ jobs }) => jobs.length)) return "";
  return LISTS.some(address) ? "No jobs are left on this page." : "No job matches.";
}

function drawCounts({ caller, takes_tokens: takesTokens }) {
  const counts = countsOf(snapshot);
  const states = Object.keys(STATES).filter((state) => counts[state]);
  list(find("#job-counts"), "job-count", states, String, (row, state) => {
    const [label, tone] = STATES[state];
    write(row, `${whole(counts[state])} ${label.toLowerCase()}`, tone);
  });
  const whose = caller && !caller.is_admin ? "yours" : "of every tenant";
  write(find("#job-scope"), takesTokens && states.length ? whose : "");
}

function draw() {
  const { caller } = snapshot;
  const pages = LISTS.map((name) => (caller && answer.found?.[name]) || NO_PAGE);
  drawCounts(snapshot);
  LISTS.forEach((name, index) => drawList(name, pages[index]));
  write(find("#jobs .empty"), remark(pages));

  find("#job-filters").hidden = !caller || !hasJobs();
  if (typing === null && search.value.trim() !== address("search")) search.value = address("search");
  if (stateFilter.value !== address("state")) stateFilter.value = address("state");
  find("#job-tenant").hidden = !(caller?.is_admin && address("tenant"));
  write(find("#job-tenant bdi"), address("tenant"));
}

export function showJobs(latest) {
  snapshot = latest;
  const query = Object.fromEntries([...FILTERS, ...LISTS].map((key) => [key, address(key)]));
  feed.seconds = query.search ? SEARCH_SECONDS : 1;
  feed.follow(snapshot.caller && !address("job") ? query : null);
  draw();
}

onTokenChange(() => {
  answer = {};
});
stateFilter.append(...Object.entries(STATES).map(([state, [label]]) => new Option(label, state)));
stateFilter.addEventListener("change", () => go({ state: stateFilter.value, ...FIRST_PAGES }));
find("#job-tenant").addEventListener("click", () => go({ tenant: null, ...FIRST_PAGES }));
search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    typing = null;
    go({ search: search.value.trim(), ...FIRST_PAGES }, { replace: true });
  }, TYPING_MS);
});
