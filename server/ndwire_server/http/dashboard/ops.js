import { fillBar, find, list, write } from "./dom.js";
import { percent, seconds, tally } from "./format.js";

export function showOps({ ops, compute_seconds: total }) {
  list(find("#ops tbody"), "op", ops, ({ op, device }) => `${op} ${device}`, (row, each) => {
    const share = total ? each.seconds / total : 0;
    write(find(".name", row), each.op);
    write(find(".device", row), each.device);
    write(find(".runs", row), tally(each.count));
    write(find(".each", row), each.count ? seconds(each.seconds / each.count) : "–");
    write(find(".total", row), seconds(each.seconds));
    write(find(".share span", row), percent(share));
    fillBar(find(".bar", row), share);
  });
  find("#ops table").hidden = ops.length === 0;
  find("#ops .empty").hidden = ops.length > 0;
}
