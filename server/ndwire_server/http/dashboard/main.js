// Polls the server, and hands each snapshot to the parts of the page.

import { showCharts } from "./charts.js";
import { find } from "./dom.js";
import { showJobs } from "./jobs.js";
import { showOps } from "./ops.js";
import { showFacts, showStatus } from "./summary.js";
import { Timeline } from "./timeline.js";
import { currentToken, onTokenChange, rejectToken, showToken } from "./token.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

const timeline = new Timeline();
let snapshot = null;
let failure = null;
let hasRestarted = false;
let timer;
let polls = 0;

function show() {
  showStatus(snapshot, failure, hasRestarted);
  if (!snapshot) return;
  find("main").hidden = false;
  const view = timeline.view(Number(find("#range :checked").value));
  showFacts(snapshot, view.latest);
  showCharts(view, snapshot);
  showWorkers(snapshot);
  showOps(snapshot);
  showJobs(snapshot);
  showToken(snapshot);
}

async function ask(token) {
  try {
    const response = await fetch(`_dashboard/snapshot?since=${timeline.since}`, {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.ok) return { found: await response.json() };
    return { status: response.status, why: `The answer was HTTP ${response.status}.` };
  } catch (error) {
    if (error.name === "SyntaxError") return { why: "Something else answers at its address." };
    return { why: error.name === "TypeError" ? "The connection failed." : "It did not answer in time." };
  }
}

async function poll() {
  clearTimeout(timer);
  const [mine, token] = [++polls, currentToken()];
  const { found, status, why = null } = await ask(token);
  // A late answer to a forgotten token must not bring its jobs back.
  if (mine !== polls) return;
  if (token && status === 401) {
    rejectToken();
    changeViewer();
    return;
  }
  timer = setTimeout(poll, POLL_MS);
  failure = why;
  if (found) {
    hasRestarted ||= snapshot !== null && snapshot.started !== found.started;
    snapshot = found;
    timeline.add(found);
  }
  show();
}

/** The last viewer's jobs go at once, even if the server cannot be reached. */
function changeViewer() {
  if (snapshot) {
    snapshot = { ...snapshot, caller: null, jobs: [] };
    show();
  }
  poll();
}

onTokenChange(changeViewer);
find("#range").addEventListener("change", () => snapshot && show());
// A hidden tab's timers may run only once a minute.
document.addEventListener("visibilitychange", () => document.hidden || poll());
poll();
