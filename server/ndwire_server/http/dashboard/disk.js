// What fills one tenant's disk, for an admin. Each listing is logged, so it is not polled.

import { find, list, write } from "./dom.js";
import { bytes, quoted, whole } from "./format.js";
import { ask } from "./server.js";

let tenant = null;
let onDelete;
/** The tokens of the pages up to the one that is shown. */
let pages = [];
let listing = null;
let turn = 0;

function title({ kind, name, version, label }) {
  if (kind === "other") return "Work under way";
  if (kind === "function") return `${name}, version ${version}`;
  return kind === "job" && label ? label : name;
}

function fill(row, item) {
  const { kind, name, label, time, size, own_size: own } = item;
  const facts = [
    kind === "session" ? `session of ${label}` : kind !== "other" && kind,
    kind === "job" && label && name,
    time && new Date(time * 1000).toISOString().slice(0, 10),
    own < size && kind !== "other" && `shares bytes, frees ${bytes(own)}`,
  ];
  write(find(".name", row), title(item));
  write(find(".origin", row), facts.filter(Boolean).join(" · "));
  write(find(".size", row), bytes(size));
  const button = find("button", row);
  button.hidden = kind === "other";
  write(button, kind === "session" ? "End" : "Delete");
  button.setAttribute("aria-label", `${button.textContent} ${title(item)}`);
  button.onclick = () => remove(item, button);
}

function draw(problem = "") {
  const items = listing?.items ?? [];
  find("#disk").hidden = !tenant;
  write(find("#disk h3"), tenant ? `${tenant}, on disk${listing ? `: ${bytes(listing.used)}` : ""}` : "");
  list(find("#disk .rows"), "disk-item", items, ({ kind, version, name }) => `${kind} ${version} ${name}`, fill);
  write(find("#disk .empty"), listing && !items.length ? "It stores nothing." : "");
  write(find("#disk .problem"), problem);
  write(find("#disk-rest"), listing?.later_items ? `${whole(listing.later_items)} more, of ${bytes(listing.later_size)}` : "");
  find("#disk-larger").hidden = pages.length < 2;
  find("#disk-smaller").hidden = !listing?.next_token;
}

async function load(wanted, problem) {
  const mine = ++turn;
  if (!tenant) return;
  const { found, why } = await ask("disk", { tenant, page: wanted.at(-1) });
  // A late answer must not bring back what another tenant or another viewer had.
  if (mine !== turn) return;
  if (found && !found.items.length && wanted.length > 1) return load(wanted.slice(0, -1), problem);
  if (found) [listing, pages] = [found, wanted];
  draw(problem ?? why);
}

async function remove(item, button) {
  const { kind, name, version } = item;
  const owner = tenant;
  if (!confirm(`${button.textContent} the ${kind} ${quoted(title(item))} of ${kind === "session" ? item.label : owner}? This cannot be undone.`)) return;
  button.disabled = true;
  const { why } = await ask("disk/delete", { tenant: owner, kind, name, version }, "POST");
  button.disabled = false;
  if (tenant !== owner) return;
  load(pages, why);
  onDelete();
}

find("#disk-refresh").addEventListener("click", () => load(pages));
find("#disk-larger").addEventListener("click", () => load(pages.slice(0, -1)));
find("#disk-smaller").addEventListener("click", () => load([...pages, listing.next_token]));

/** Shows a tenant's disk, or for null nobody's. The same tenant again changes nothing. */
export function showDisk(name, afterDelete) {
  onDelete = afterDelete;
  if (name === tenant) return;
  [tenant, listing, pages] = [name, null, [""]];
  draw();
  load(pages);
}
