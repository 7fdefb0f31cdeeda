import { fillBar, find, list, write } from "./dom.js";
import { bytes, counted, whole } from "./format.js";

const NEARLY_FULL = 0.9;

function state({ fault, active }) {
  if (fault) return ["Failed", "bad"];
  return active ? [`${whole(active)} active`, "blue"] : ["Idle", "plain"];
}

function fill(row, worker) {
  const { memory_used_bytes: used, memory_limit_bytes: limit, cpu_fallbacks: fallbacks } = worker;
  write(find(".name", row), worker.name);
  write(find(".badge", row), ...state(worker));
  write(find(".description", row), worker.description);
  const [bar, share] = [find(".bar", row), limit ? used / limit : 0];
  bar.dataset.tone = share > NEARLY_FULL ? "amber" : "blue";
  fillBar(bar, share);
  const cached = worker.memory_cached_bytes ? ` · ${bytes(worker.memory_cached_bytes)} cached` : "";
  write(find(".memory", row), `Memory ${bytes(used)}${limit ? ` of ${bytes(limit)}` : ""}${cached}`);
  const fallen = fallbacks ? ` · ${counted(fallbacks, "CPU fallback")}` : "";
  write(find(".work", row), `${counted(worker.completed, "graph")} run${fallen}`);
  write(find(".problem", row), worker.fault);
}

export function showWorkers({ workers }) {
  // In a large cluster, the failed ones must not be scrolled out of sight.
  const sorted = [...workers].sort((a, b) => Boolean(b.fault) - Boolean(a.fault));
  list(find("#workers .rows"), "worker", sorted, ({ name, device }) => `${name} ${device}`, fill);
  find("#workers .empty").hidden = workers.length > 0;
}
