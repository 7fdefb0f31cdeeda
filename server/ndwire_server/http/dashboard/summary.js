// The top of the page: whether the server is well, and its headline figures.

import { find, list, write } from "./dom.js";
import { bytes, clock, percent, span, whole } from "./format.js";

const RESTART_NOTICE_SECONDS = 60;

function troubles(snapshot, failure) {
  if (failure) {
    const age = snapshot ? ` The figures below are from ${clock(snapshot.time)}.` : "";
    const text = `${failure}${age} This page keeps trying.`;
    return [{ status: "Unreachable", tone: "bad", title: "The server is unreachable.", text }];
  }
  if (snapshot.stopping) {
    const text = "Calls under way may finish, and jobs go on at the next start.";
    return [{ status: "Stopping", tone: "warn", title: "The server is stopping.", text }];
  }
  return snapshot.problems.map(({ summary, detail, remedy }) => {
    const text = [detail, remedy].filter(Boolean).join(" ");
    return { status: "Degraded", tone: "warn", title: summary, text };
  });
}

/** `snapshot` is the last that came, if any did. */
export function showStatus(snapshot, failure, hasRestarted) {
  const notices = troubles(snapshot, failure);
  const [found] = notices;
  if (!failure && hasRestarted && snapshot.time - snapshot.started < RESTART_NOTICE_SECONDS) {
    const title = `The server restarted at ${clock(snapshot.started)}.`;
    notices.push({ tone: "blue", title, text: "Its totals count from then." });
  }
  write(find("#status"), found?.status ?? "Serving", found?.tone ?? "good");
  document.title = found ? `${found.status} · ndwire` : "ndwire";
  find("#version").style.visibility = failure ? "hidden" : "";
  find("main").classList.toggle("stale", Boolean(failure));
  list(find("#notices"), "notice", notices, ({ title }) => title, (row, { tone, title, text }) => {
    row.dataset.tone = tone;
    write(find("strong", row), title);
    write(find("span", row), text);
  });
}

export function showFacts(snapshot, latest) {
  const { workers, job_counts: jobs, memory_limit: limit } = snapshot;
  const facts = [
    ["In flight", whole(snapshot.in_flight), snapshot.in_flight === 1 ? "request" : "requests"],
    ["Sessions", whole(snapshot.sessions), "open"],
    ["Workers", whole(workers.filter((worker) => !worker.fault).length), `of ${whole(workers.length)} up`],
    jobs ? ["Jobs", whole(jobs.running), `running, ${whole(jobs.queued)} queued`] : ["Jobs", "–", ""],
    ["Host memory", latest ? percent(latest.used / limit) : "–", `of ${bytes(limit)}`],
    ["Disk", ...bytes(snapshot.disk_used).split(" ")],
  ];
  list(find("#facts"), "fact", facts, ([label]) => label, (row, [label, value, note]) => {
    write(find("dt", row), label);
    write(find("b", row), value);
    write(find("span", row), note);
  });
  write(find("#version"), `Version ${snapshot.version} · up ${span(snapshot.time - snapshot.started)}`);
}
