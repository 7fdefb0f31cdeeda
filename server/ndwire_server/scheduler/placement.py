"""Chooses the local backend on which a plan should finish first."""

from collections.abc import Sequence

from ndwire.errors import error
from ndwire_server.backends.cpu.backend import is_tiny
from ndwire_server.backends.interface import LocalBackend
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensors
from ndwire_server.compiler.plan import Plan


def working(backends: Sequence[LocalBackend]) -> list[LocalBackend]:
    """Those of the backends that have not failed. Raises if that is none of them."""
    if found := [backend for backend in backends if not backend.fault]:
        return found
    raise error("DEVICE_FAILED", f"{backends[0].device} has failed: {backends[0].fault}")


def place(
    backends: Sequence[LocalBackend],
    cpu: LocalBackend,
    plan: Plan,
    inputs: Tensors,
    context: RunContext,
) -> LocalBackend:
    """Prefers the backends with room. If none has, the run's own failure says so."""
    if len(backends) == 1:
        return backends[0]

    def rank(backend: LocalBackend) -> tuple[bool, float]:
        location = None if backend is cpu else backend
        moved = [(value, x) for value, x in inputs.items() if x.location is not location]
        arriving = sum(value.nbytes for value, _ in moved)
        leaving = 0 if context.keep else plan.result_bytes
        transfers = (arriving + leaving) / backend.speed.transfer_bytes + sum(
            value.nbytes / x.location.transfer_bytes for value, x in moved if x.location
        )
        is_full = plan.peak_bytes + arriving > backend.memory_limit - backend.memory_used()
        seconds = backend.speed.seconds(plan.cost)
        starts_now = backend.active < backend.slots or (backend is cpu and is_tiny(plan))
        # Work that shares a backend waits at most about as long as it runs, for each other plan.
        wait = 0.0 if starts_now else min(backend.backlog_seconds, backend.active * seconds)
        return is_full, wait + transfers + seconds

    return min(backends, key=rank)
