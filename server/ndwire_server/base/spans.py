"""Turns each request's record of its time into OpenTelemetry's spans. It needs an extra."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import entry_points

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ndwire._version import __version__
from ndwire.errors import quote
from ndwire.wire.headers import Headers
from ndwire_server.base import logs
from ndwire_server.base.slow import describe
from ndwire_server.base.timing import Timing

log = logging.getLogger(__name__)

_OTLP = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
_PHASES = "queue", "transfer", "compute"
# By OpenTelemetry's conventions, the other statuses are the caller's faults, and not errors.
_SERVER_FAULTS = frozenset(
    ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
)
# Long work that keeps giving way has thousands of intervals, which would fill the exporter's queue.
_MAX_CHILDREN = 64
_FLUSH_SECONDS = 2.0
_W3C = TraceContextTextMapPropagator()


def _exporter(name: str) -> SpanExporter:
    """Makes the exporter that `OTEL_TRACES_EXPORTER` names. It reads its own variables."""
    if name == "otlp":
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        protocol = next(filter(None, map(os.environ.get, variables)), "grpc").strip()
        if protocol not in _OTLP:
            raise ValueError(f"OTLP's protocol is grpc or http/protobuf, not {quote(protocol)}")
        name = _OTLP[protocol]
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    if name in _OTLP.values():
        raise ImportError(name)
    raise ValueError(f"no exporter {quote(name)} is installed")


class Tracer:
    """Makes a span for each request, and has a background thread send them to the exporters."""

    def __init__(self, exporter_names: Sequence[str]) -> None:
        # It would quote each client's malformed `tracestate`.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        exporters = list(map(_exporter, exporter_names))
        defaults = Resource({"service.name": "ndwire", "service.version": __version__})
        resource = Resource.create(defaults.merge(OTELResourceDetector().detect()).attributes)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("ndwire", __version__)

    def begin(self, timing: Timing, method: str, system: str = "grpc", name: str = "") -> None:
        """Starts a request's span, and has its intervals kept, unless the sampler drops it.

        `method` is `SERVICE/METHOD`, and names the span unless `name` does.
        """
        headers = logs.headers_of(timing.request_id) or Headers()
        epoch = time.time_ns() - time.monotonic_ns()
        span = self._tracer.start_span(
            name or method,
            _W3C.extract(dict(headers.metadata()), Context()),
            SpanKind.SERVER,
            {"rpc.system.name": system, "rpc.method": method},
            start_time=epoch + int(timing.began * 1e9),
        )
        if span.is_recording():
            timing.intervals = timing.intervals or []
            timing.end_span = partial(self._end, span, epoch, headers)

    def _end(
        self, span: Span, epoch: int, headers: Headers, timing: Timing, status: str, reason: str
    ) -> None:
        """Ends a request's span. A failure's message is left out, as it may quote the client."""
        now = time.monotonic_ns()
        phases = [each for each in timing.intervals or () if each.name in _PHASES]
        op, shapes = describe(timing)
        facts: dict[str, str | float] = {
            "rpc.status_code": status,
            "ndwire.reason": reason,
            "ndwire.request_id": str(timing.request_id),
            "ndwire.x_request_id": headers.x_request_id,
            "ndwire.tenant": timing.tenant,
            "ndwire.op": op,
            "ndwire.shapes": shapes,
            "ndwire.device": timing.device,
            "ndwire.worker": timing.worker,
            "ndwire.omitted_spans": max(len(phases) - _MAX_CHILDREN, 0),
            **{f"ndwire.{phase}_seconds": getattr(timing, phase) for phase in _PHASES},
        }
        if status in _SERVER_FAULTS:
            facts["error.type"] = status
            span.set_status(StatusCode.ERROR, reason or None)
        span.set_attributes({key: value for key, value in facts.items() if value})
        parent = set_span_in_context(span, Context())
        phases.sort(key=lambda each: each.start - each.end)
        for name, start, end, details in phases[:_MAX_CHILDREN]:
            attributes = {f"ndwire.{key}": value for key, value in details.items()}
            child = self._tracer.start_span(
                name, parent, attributes=attributes, start_time=epoch + int(start * 1e9)
            )
            child.end(epoch + int(end * 1e9))
        span.end(epoch + now)

    def close(self) -> None:
        """Sends the spans that are waiting, but does not wait long for a receiver."""
        flush = threading.Thread(target=self._provider.shutdown, name="ndwire-spans", daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
        if flush.is_alive():
            log.warning("the last spans are lost, as sending them took over %g s", _FLUSH_SECONDS)
