// The slowest recent requests, and where each one's time went.

import { fillBar, find, list, write } from "./dom.js";
import { clock, seconds } from "./format.js";
import { Feed } from "./server.js";
import { onTokenChange } from "./token.js";

const KINDS = {
  Call: "call",
  Run: "graph",
  "Session.run": "remote arrays",
  CallFunction: "function",
  ModelInfer: "inference",
  Upload: "upload",
  Download: "download",
};
const PHASES = ["queue", "transfer", "compute"];

let requests = null;
let viewer = {};

const feed = new Feed("slow", ({ found }) => {
  requests = found ?? requests;
  draw();
}, 2);

onTokenChange(() => {
  requests = null;
  draw();
});

function fill(row, each) {
  const kind = KINDS[each.method];
  write(find(".name", row), each.op || kind);
  write(find(".shapes", row), each.shapes);
  write(find(".badge", row), each.status === "OK" ? "" : each.reason || each.status);
  find(".badge", row).hidden = each.status === "OK";
  write(find(".seconds", row), seconds(each.seconds));
  // Branches that run side by side on a cluster may add up to more than the request took.
  const measured = PHASES.reduce((sum, phase) => sum + each[phase], 0);
  fillBar(find(".bar", row), ...PHASES.map((phase) => each[phase] / Math.max(each.seconds, measured)));
  for (const phase of PHASES) write(find(`.${phase}`, row), seconds(each[phase]));
  write(find(".other", row), seconds(Math.max(each.seconds - measured, 0)));
  const place = [each.device, each.worker].filter(Boolean).join(" at ");
  const origin = [viewer.caller.is_admin && viewer.takesTokens && each.tenant, each.op && kind, place, clock(each.ended)];
  write(find(".origin", row), origin.filter(Boolean).join(" · "));
  write(find(".id", row), each.request_id);
}

function absence() {
  if (viewer.caller) return requests ? "No request has been slow." : "";
  return viewer.takesTokens ? "Sign in to see your slowest requests." : "Requests are shown only to their owners.";
}

function draw() {
  const shown = (viewer.caller && requests) || [];
  list(find("#slow .rows"), "slow-request", shown, (each) => `${each.request_id} ${each.ended}`, fill);
  write(find("#slow .empty"), shown.length ? "" : absence());
}

export function showSlow({ caller, takes_tokens: takesTokens }) {
  viewer = { caller, takesTokens };
  feed.follow(caller ? {} : null);
  draw();
}
