// The published functions that the viewer may see. The card is hidden until one has been called.

import { find, list, write } from "./dom.js";
import { seconds, tally } from "./format.js";
import { Feed } from "./server.js";
import { onTokenChange } from "./token.js";

const NONE = { functions: [], has_more: false };

function show({ functions, has_more: hasMore }) {
  list(find("#functions tbody"), "function", functions, ({ name }) => name, (row, each) => {
    write(find(".name", row), each.name);
    write(find(".calls", row), tally(each.calls));
    write(find(".rows-done", row), each.rows ? tally(each.rows) : "–");
    write(find(".errors", row), tally(each.errors), each.errors ? "bad" : "plain");
    for (const key of ["p50", "p99", "compute"]) write(find(`.${key}`, row), seconds(each[key]));
  });
  const which = hasMore ? `the ${functions.length} with the most compute, ` : "";
  write(find("#functions header p"), `${which}since the start`);
  find("#functions").hidden = functions.length === 0;
}

const feed = new Feed("functions", ({ found }) => found && show(found));
onTokenChange(() => show(NONE));

export function showFunctions({ caller }) {
  feed.follow(caller && {});
  if (!caller) show(NONE);
}
