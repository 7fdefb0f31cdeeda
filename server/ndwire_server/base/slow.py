"""Logs slow requests, and keeps each tenant's slowest of the last quarter of an hour."""

import heapq
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from ndwire.ops.spec import Form, Spec
from ndwire_server.base.timing import Timing

log = logging.getLogger(__name__)

METHODS = ("Call", "Run", "Session.run", "CallFunction", "ModelInfer", "Upload", "Download")
"""Those that can be slow. Streams and waits last as long as they are asked to."""
WINDOW_SECONDS = 900
SHOWN = 10

# Quicker requests are not worth a place on the page, and so cost only one comparison.
_LEAST_SECONDS = 0.01
_NAMED_OPS, _NAMED_SHAPES = 3, 4
_SECONDS = attrgetter("seconds")


class SlowRequest(NamedTuple):
    """A request that has ended. It has none of the request's memory."""

    seconds: float
    queue: float
    transfer: float
    compute: float
    ended: float
    """In seconds since 1970."""
    request_id: str
    method: str
    tenant: str
    status: str
    reason: str
    op: str
    shapes: str
    device: str
    worker: str


def describe(timing: Timing) -> tuple[str, str]:
    """Names a piece of work's op, function or costliest ops, and its largest inputs."""
    what, inputs = timing.subject
    op = what if isinstance(what, str) else _some(what.op_names[:_NAMED_OPS], len(what.op_names))
    largest = heapq.nlargest(_NAMED_SHAPES, range(len(inputs)), lambda i: _spec(inputs[i]).nbytes)
    return op, _some([repr(_spec(inputs[index])) for index in sorted(largest)], len(inputs))


def _spec(value: Spec | Form) -> Spec:
    return value if isinstance(value, Spec) else Spec(*value)


def _some(names: Sequence[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names)} more" if count > len(names) else "")


class SlowRequests:
    """Keeps each tenant's slowest requests of each minute.

    So a request is never pushed out by another tenant's, nor by slower ones that expire before it.
    """

    def __init__(self) -> None:
        self.least_seconds = math.inf
        """A quicker request need not be offered to `add`."""
        self._logged_seconds = math.inf
        self._minutes: deque[tuple[int, dict[str, list[SlowRequest]]]] = deque(
            maxlen=WINDOW_SECONDS // 60 + 1
        )
        """For each minute that had any, a heap for each tenant."""
        self._lock = threading.Lock()

    def log_from(self, seconds: float) -> None:
        self._logged_seconds, self.least_seconds = seconds, min(seconds, _LEAST_SECONDS)

    def add(self, method: str, timing: Timing, status: str, reason: str, seconds: float) -> None:
        """Takes a request as it ends, if it is of a method that can be slow."""
        seconds -= timing.blocked
        if method not in METHODS or seconds < self.least_seconds or not timing.tenant:
            return
        op, shapes = describe(timing)
        request = SlowRequest(
            seconds=round(seconds, 6),
            queue=round(timing.queue, 6),
            transfer=round(timing.transfer, 6),
            compute=round(timing.compute, 6),
            ended=time.time(),
            request_id=timing.request_id,
            method=method,
            tenant=timing.tenant,
            status=status,
            reason=reason,
            op=op,
            shapes=shapes,
            device=timing.device,
            worker=timing.worker,
        )
        self._keep(request)
        if seconds >= self._logged_seconds:
            _log(request)

    def slowest(self, tenant: str | None) -> list[SlowRequest]:
        """Lists a tenant's slowest recent requests, or with None everyone's, the slowest first."""
        since = time.time() - WINDOW_SECONDS
        with self._lock:
            recent = [
                request
                for _, by_tenant in self._minutes
                for heap in (by_tenant.values() if tenant is None else [by_tenant.get(tenant, [])])
                for request in heap
                if request.ended > since
            ]
        return heapq.nlargest(SHOWN, recent, _SECONDS)

    def _keep(self, request: SlowRequest) -> None:
        minute = int(request.ended // 60)
        with self._lock:
            if not self._minutes or self._minutes[-1][0] != minute:
                self._minutes.append((minute, {}))
            heap = self._minutes[-1][1].setdefault(request.tenant, [])
            (heapq.heappush if len(heap) < SHOWN else heapq.heappushpop)(heap, request)


def _log(request: SlowRequest) -> None:
    fields = {
        "request_id": request.request_id,
        "method": request.method,
        "name": request.tenant,
        "status": request.status,
        "reason": request.reason,
        "op": request.op,
        "shapes": request.shapes,
        "device": request.device,
        "worker": request.worker,
        "seconds": request.seconds,
        "queue": request.queue,
        "transfer": request.transfer,
        "compute": request.compute,
    }
    log.info("slow request", extra={"fields": fields})


SLOW = SlowRequests()
