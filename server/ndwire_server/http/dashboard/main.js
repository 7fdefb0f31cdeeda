// Polls the server, and hands each snapshot to the parts of the page.

import { address, go, onAddressChange } from "./address.js";
import { showCharts } from "./charts.js";
import { showConnection } from "./connect.js";
import { find } from "./dom.js";
import { showFunctions } from "./functions.js";
import { showJobView } from "./job-view.js";
import { showJobs } from "./jobs.js";
import { showOps } from "./ops.js";
import { Feed } from "./server.js";
import { showSlow } from "./slow.js";
import { showFacts, showStatus } from "./summary.js";
import { Timeline } from "./timeline.js";
import { onTokenChange, showToken } from "./token.js";
import { showTotals } from "./totals.js";
import { showUsage } from "./usage.js";
import { showWorkers } from "./workers.js";

const RANGES = [...document.querySelectorAll("#range input")];

const timeline = new Timeline();
let snapshot = null;
let failure = null;
let hasRestarted = false;

function show() {
  const range = RANGES.find(({ value }) => value === address("range")) ?? RANGES[0];
  range.checked = true;
  if (!snapshot && !failure) return;
  showStatus(snapshot, failure, hasRestarted);
  if (!snapshot) return;
  find("main").hidden = false;
  showJobView(snapshot);
  const view = timeline.view(Number(range.value));
  showConnection(snapshot);
  showFacts(snapshot, view.latest);
  showCharts(view, snapshot);
  showTotals(view);
  showFunctions(snapshot);
  showWorkers(snapshot);
  showOps(snapshot);
  showJobs(snapshot);
  showSlow(snapshot);
  showUsage(snapshot);
  showToken(snapshot);
}

function receive({ found, why = null }) {
  failure = why;
  if (found) {
    hasRestarted ||= snapshot !== null && snapshot.started !== found.started;
    snapshot = found;
    timeline.add(found);
  }
  show();
}

// The last viewer's data goes at once, even if the server cannot be reached.
onTokenChange(() => {
  snapshot &&= { ...snapshot, caller: null };
  show();
});
onAddressChange(show);
find("#range").addEventListener("change", ({ target }) => go({ range: target.value }, { replace: true }));
show();
new Feed("snapshot", receive).follow(() => ({ since: timeline.since, host: location.hostname }));
