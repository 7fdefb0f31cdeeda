// What each chart shows. A series' key is a field of the timeline's points.

import { Chart } from "./chart.js";
import { find } from "./dom.js";
import { bytes, number, seconds } from "./format.js";
import { binary, decimal, logarithmic } from "./scales.js";

const SPECS = [
  {
    id: "throughput",
    title: "Throughput",
    caption: () => "per second",
    series: [
      { key: "requests", label: "Requests", tone: "blue" },
      { key: "ops", label: "Ops", tone: "teal" },
      { key: "items", label: "Job items", tone: "violet" },
    ],
    format: number,
    unit: "/s",
    scale: decimal(4),
    quiet: "No requests",
  },
  {
    id: "latency",
    title: "Latency",
    caption: () => "of calls and graphs, log scale",
    series: [
      { key: "p50", label: "p50", tone: "blue" },
      { key: "p95", label: "p95", tone: "teal" },
      { key: "p99", label: "p99", tone: "violet" },
    ],
    format: seconds,
    scale: logarithmic,
    isPercentile: true,
    quiet: "No calls",
  },
  {
    id: "errors",
    title: "Errors",
    caption: () => "per second",
    series: [
      { key: "errors", label: "Requests", tone: "bad" },
      { key: "failed_items", label: "Job items", tone: "violet" },
      { key: "refusals", label: "Refused", tone: "amber" },
    ],
    format: number,
    unit: "/s",
    scale: decimal(4),
    quiet: "No errors",
  },
  {
    id: "memory",
    title: "Memory",
    caption: (snapshot) => `host limit ${bytes(snapshot.memory_limit)}`,
    series: [
      { key: "used", label: "Host total", tone: "blue" },
      { key: "reserved", label: "For work", tone: "teal" },
      { key: "held_elsewhere", label: "GPU, cluster", tone: "violet" },
    ],
    format: bytes,
    scale: binary(2 ** 20),
    limit: (snapshot) => snapshot.memory_limit,
    quiet: "No tensors held",
  },
  {
    id: "time",
    title: "Where time goes",
    caption: () => "per second, summed",
    series: [
      { key: "compute", label: "Compute", tone: "blue" },
      { key: "transfer", label: "Transfer", tone: "teal" },
      { key: "queue", label: "Queue", tone: "violet" },
    ],
    format: seconds,
    scale: decimal(0.1),
    quiet: "No work",
  },
  {
    id: "network",
    title: "Network",
    caption: () => "per second",
    series: [
      { key: "received", label: "Received", tone: "blue" },
      { key: "sent", label: "Sent", tone: "teal" },
    ],
    format: bytes,
    unit: "/s",
    scale: binary(2 ** 12),
    quiet: "No traffic",
  },
];

const charts = SPECS.map((spec) => new Chart(spec));
find("#charts").append(...charts.map((chart) => chart.element));

export function showCharts(view, snapshot) {
  for (const chart of charts) chart.update(view, snapshot);
}
