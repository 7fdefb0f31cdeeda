"""Records each request that ends: in the metrics, and in the log."""

import logging
import time

from ndwire.errors import Error
from ndwire_server.base import logs
from ndwire_server.base.ledger import LEDGER
from ndwire_server.base.meter import METER
from ndwire_server.base.slow import SLOW
from ndwire_server.base.timing import Timing
from ndwire_server.base.tracing import TRACING

log = logging.getLogger(__name__)

HEALTH_METHODS = ("Check", "Watch", "ServerLive", "ServerReady")
"""They need no token, and the dashboard does not count them."""


def record_request(
    method: str, timing: Timing, status: str, reason: str, moved: tuple[int, int] = (0, 0)
) -> None:
    """Counts and logs a request. A failure's message is left out, as it may quote the client.

    `moved` is its bytes, received and sent, that are not counted yet.
    """
    tenant, seconds = timing.tenant, time.monotonic() - timing.began
    has_failed = status not in ("OK", "CANCELLED")
    is_error = has_failed and method not in HEALTH_METHODS
    METER.request(method, status, seconds, (reason or status) if is_error else "")
    LEDGER.moved(tenant, *moved, 0, 1)
    if seconds >= SLOW.least_seconds:
        SLOW.add(method, timing, status, reason, seconds)
    if timing.end_span:
        timing.end_span(timing, status, reason)
    level = logging.INFO if has_failed else logging.DEBUG
    if log.isEnabledFor(level):
        fields = {"method": method, "name": tenant, "status": status, "reason": reason}
        log.log(level, "request", extra={"fields": fields | {"seconds": round(seconds, 6)}})


def command_timing(method: str, tenant: str = "") -> Timing:
    """Starts the record of the session's command that this thread is applying."""
    timing = Timing(tenant, logs.current.request_id)
    if tracer := TRACING.tracer:
        tracer.begin(timing, "ndwire.v1.TensorService/Session", name=method)
    return timing


def record_failure(method: str, tenant: str, cause: Error) -> None:
    """Records a session's command that failed before any work."""
    record_request(method, command_timing(method, tenant), cause.code, cause.reason or "")
