// What each tenant has used, beside its quota. A tenant's name opens its days and its disk.

import { address, go, link } from "./address.js";
import { showDisk } from "./disk.js";
import { fillBar, find, list, write } from "./dom.js";
import { bytes, counted, seconds, whole } from "./format.js";
import { Feed } from "./server.js";
import { onTokenChange } from "./token.js";

const NEARLY_FULL = 0.9;
const DEFAULT_DAYS = "30";
const FIGURES = { cpu_seconds: seconds, gpu_seconds: seconds, received_bytes: bytes, sent_bytes: bytes, requests: whole };
const choice = find("#usage select");

let usage = null;
let viewer = {};
let asked = {};

const feed = new Feed("usage", ({ found }) => {
  usage = found ?? usage;
  draw();
}, 3);

onTokenChange(() => {
  [usage, viewer] = [null, {}];
  draw();
});

choice.addEventListener("change", () => go({ days: choice.value }, { replace: true }));

function fillFigures(row, figures) {
  for (const [name, format] of Object.entries(FIGURES)) write(find(`.${name}`, row), format(figures[name]));
}

function fillLimit(cell, used, limit, otherwise = "") {
  write(find("span", cell), `${bytes(used)}${limit ? ` of ${bytes(limit)}` : otherwise}`);
  const [bar, share] = [find(".bar", cell), limit ? used / limit : 0];
  bar.hidden = !limit;
  bar.dataset.tone = share > NEARLY_FULL ? "amber" : "blue";
  fillBar(bar, share);
}

function fillTenant(row, { name, total, memory, disk, disk_free: free, sessions, quota }) {
  const [anchor, isOpen] = [find("a", row), name === asked.tenant];
  write(anchor, name);
  anchor.href = link({ usage: isOpen ? "" : name });
  anchor.setAttribute("aria-expanded", isOpen);
  const terms = [
    `weight ${quota.weight}`,
    quota.sessions ? `${whole(sessions)} of ${counted(quota.sessions, "session")}` : sessions && counted(sessions, "session"),
    quota.queue && `queue of ${whole(quota.queue)}`,
  ];
  write(find(".terms", row), terms.filter(Boolean).join(" · "));
  fillFigures(row, total);
  fillLimit(find(".memory", row), memory, quota.memory);
  fillLimit(find(".disk", row), disk, quota.disk, `, ${bytes(free)} free`);
}

function fillDay(row, day) {
  write(find("th", row), day.day);
  fillFigures(row, day);
}

const computed = ({ total }) => total.cpu_seconds + total.gpu_seconds;

function absence() {
  if (viewer.caller) return "";
  return viewer.takesTokens ? "Sign in to see your usage." : "Usage is shown only to its owner.";
}

function draw() {
  const tenants = ((viewer.caller && usage?.tenants) || []).toSorted((a, b) => computed(b) - computed(a));
  const open = tenants.find(({ name }) => name === asked.tenant)?.name;
  const days = (open && usage.days) || [];
  choice.hidden = !viewer.caller;
  list(find("#tenants"), "tenant", tenants, ({ name }) => name, fillTenant);
  write(find("#usage > .empty"), absence());
  find("#tenant-details").hidden = !open;
  write(find("#days h3"), open ? `${open}, by day` : "");
  list(find("#days tbody"), "day", days, ({ day }) => day, fillDay);
  write(find("#days .empty"), open && usage.days?.length === 0 ? "It used nothing on these days." : "");
  showDisk(viewer.caller?.is_admin && open ? open : null, () => feed.refresh());
}

export function showUsage({ caller, takes_tokens: takesTokens }) {
  viewer = { caller, takesTokens };
  const days = [...choice.options].some(({ value }) => value === address("days")) ? address("days") : DEFAULT_DAYS;
  const tenant = address("usage");
  const isNew = tenant !== asked.tenant;
  // One tenant's days must not stand under another's name while the answer is on its way.
  if (usage && isNew) usage.days = null;
  if (days !== asked.days) choice.value = days;
  asked = { days, tenant };
  feed.follow(caller ? asked : null);
  draw();
  if (isNew && find("#tenants a:focus")) find("#days h3").scrollIntoView({ block: "center" });
}
