"""The server as Prometheus metrics. `docs/operations.md` lists them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ndwire._version import __version__
from ndwire.errors import REASONS, Error
from ndwire_server.base.meter import BATCH_BUCKETS, BUCKETS, METER, REFUSALS, WORK, Totals
from ndwire_server.functions.activity import ACTIVITY
from ndwire_server.health import CAUSES
from ndwire_server.http.state import ServerState

# Series that exist from the start, so that their first rise shows in `rate` and in alerts.
_REFUSALS = {reason: 0 for reason, (kind, _) in REASONS.items() if kind.code in REFUSALS}
_REQUESTS = {(m, s): 0 for m in WORK for s in ("OK", "INTERNAL")}
_ERRORS = {("item", reason): 0 for reason in REASONS} | {
    ("request", reason): 0 for reason in REASONS if reason not in _REFUSALS
}


def _family(
    kind: type[Counter] | type[Gauge],
    name: str,
    text: str,
    values: Mapping[Any, float] | float,
    labels: Sequence[str] = (),
) -> Metric:
    family = kind(f"ndwire_{name}", text, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family


def _buckets(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, float]]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    return list(zip(names, accumulate(counts), strict=True))


def _activity(totals: Totals) -> Iterator[Metric]:
    text, labels = "Requests that have ended.", ["method", "status"]
    yield _family(Counter, "requests", text, _REQUESTS | totals.requests, labels)
    text = "The time from a request's arrival to its answer."
    durations = HistogramMetricFamily("ndwire_request_duration_seconds", text, labels=["method"])
    for method, counts in totals.durations.items():
        durations.add_metric([method], _buckets(BUCKETS, counts), totals.request_seconds[method])
    yield durations
    for name, text in (
        ("rows", "The rows in each run of a batched function."),
        ("calls", "The calls that each such run had rows of."),
        ("wait_seconds", "The time until a call's first row was put in a run."),
    ):
        bounds = BATCH_BUCKETS[name]
        buckets = _buckets(bounds, [totals.batches[name, i] for i in range(len(bounds) + 1)])
        yield HistogramMetricFamily(f"ndwire_batch_{name}", text, buckets, totals.batch_sums[name])
    yield _family(Counter, "ops", "Ops that have run.", totals.ops, ["op", "device"])
    text = "Compute time, split among a graph's ops by their estimates."
    yield _family(Counter, "op_seconds", text, totals.op_seconds, ["op", "device"])
    text = "Time that work has spent in queue, transfer and compute."
    yield _family(Counter, "phase_seconds", text, totals.seconds, ["phase"])
    yield _family(Counter, "received_bytes", "Messages from clients.", totals.bytes["received"])
    yield _family(Counter, "sent_bytes", "Messages to clients.", totals.bytes["sent"])
    text, labels = "Bytes of mounts' files, with those of workers.", ["mount", "direction"]
    yield _family(Counter, "mount_bytes", text, totals.mount_bytes, labels)
    text = "Requests refused for a limit or for their credentials."
    yield _family(Counter, "refusals", text, _REFUSALS | totals.refusals, ["reason"])
    text = "Requests and jobs' items that have failed, without refusals."
    yield _family(Counter, "errors", text, _ERRORS | totals.errors, ["source", "reason"])
    text = "Repeats of a request by the SDK, of a job's unit, or of a cluster's task."
    yield _family(Counter, "retries", text, totals.retries, ["kind"])
    text = "Items that have got their result."
    yield _family(Counter, "job_items_finished", text, totals.items, ["state"])
    yield _family(
        Counter, "jit_plans", "Plans that the loop compiler has done.", totals.jit["plans"]
    )
    yield _family(Counter, "jit_seconds", "The time that it took.", totals.jit["seconds"])
    yield _family(Counter, "jit_runs", "Runs that used compiled loops.", totals.jit["runs"])


def _functions() -> Iterator[Metric]:
    """Has no labels, since this page needs no token and functions' names are tenants' own."""
    totals = ACTIVITY.totals()
    for name, key, text in (
        ("calls", "calls", "Calls of published functions."),
        ("errors", "errors", "Those calls that gave no result."),
        ("rows", "rows", "The rows that batched functions have answered."),
        ("compute_seconds", "compute", "The compute time of published functions."),
    ):
        yield _family(Counter, f"function_{name}", text, totals[key])


def _workers(state: ServerState) -> Iterator[Metric]:
    statuses = {(each.name, each.device): each for each in state.scheduler.statuses()}
    causes = {each.cause for each in state.health.problems(list(statuses.values()))}
    degraded = {cause: float(cause in causes) for cause in CAUSES}
    yield _family(Gauge, "degraded", "1 while this cause stops some work.", degraded, ["cause"])
    labels = ["worker", "device"]
    up = {key: float(not each.fault) for key, each in statuses.items()}
    yield _family(Gauge, "worker_up", "Whether a worker takes work.", up, labels)
    kind: type[Counter] | type[Gauge]
    for kind, name, field, text in (
        (Gauge, "worker_active_graphs", "active", "Graphs that are queued or running."),
        (Counter, "worker_graphs", "completed", "Graphs that ran to their end."),
        (Gauge, "worker_memory_used_bytes", "memory_used_bytes", "Held, or set aside for work."),
        (Gauge, "worker_memory_cached_bytes", "memory_cached_bytes", "Evictable device copies."),
        (Gauge, "worker_memory_limit_bytes", "memory_limit_bytes", "A worker's memory limit."),
        (Counter, "cpu_fallbacks", "cpu_fallbacks", "Graphs for a GPU that ran on the CPU."),
    ):
        values = {key: getattr(each, field) for key, each in statuses.items()}
        yield _family(kind, name, text, values, labels)


def _usage(state: ServerState) -> Iterator[Metric]:
    memory, blobs = state.scheduler.memory, state.job_store.blobs
    held = {"host": memory.held, "workers": memory.held_elsewhere}
    text = "Tensors in the server's memory, and on GPUs or the cluster."
    yield _family(Gauge, "resident_bytes", text, held, ["place"])
    yield _family(Gauge, "reserved_bytes", "Host memory set aside for work.", memory.reserved)
    yield _family(Gauge, "memory_limit_bytes", "The limit on host memory.", memory.limit)
    yield _family(Gauge, "disk_used_bytes", "What the data directory's blobs take.", blobs.used)
    yield _family(Gauge, "sessions", "Open sessions.", len(state.sessions))
    yield _family(Gauge, "requests_in_flight", "Calls and transfers.", state.in_flight())
    yield _family(Gauge, "disk_free_bytes", "What the disk and its quota have left.", blobs.free)
    jobs, items = state.job_store.count_by_state()
    yield _family(Gauge, "jobs", "Jobs that are kept.", jobs, ["state"])
    yield _family(Gauge, "job_items", "The items of those jobs.", items, ["state"])
    held_up = state.queue.count_held_up(jobs["queued"] + jobs["running"])
    yield _family(Gauge, "jobs_held_up", "Jobs that have an obstacle.", held_up)


class _Server(Collector):
    """Reads the server's metrics at each scrape."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        yield _family(Gauge, "build_info", "The version.", {__version__: 1}, ["version"])
        is_serving = float(not self._state.stopping.is_set())
        yield _family(Gauge, "serving", "0 once the server is stopping.", is_serving)
        certificates, text = self._state.certificates, "When the TLS certificate expires."
        expiry = {(): certificates.current.expires.timestamp()} if certificates else {}
        yield _family(Gauge, "certificate_expiry_timestamp_seconds", text, expiry)
        yield from _activity(METER.read())
        yield from _functions()
        yield from _workers(self._state)
        # A failed disk takes its own figures with it, and `degraded` says so.
        with suppress(Error, OSError):
            yield from _usage(self._state)


def registry(state: ServerState) -> CollectorRegistry:
    made = CollectorRegistry()
    made.register(_Server(state))
    ProcessCollector("ndwire", registry=made)
    return made
