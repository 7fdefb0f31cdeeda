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

    def delay(backend: LocalBackend) -> tuple[bool, float]:
        """Whether it lacks room for the plan, and the seconds of the plan's transfers."""
        location = None if backend is cpu else backend
        moved = [(value, x) for value, x in inputs.items() if x.location is not location]
        sent = sum(value.nbytes * backend.share_to_send(x) for value, x in moved)
        leaving = 0 if context.keep else plan.result_bytes
        transfers = (sent + leaving) / backend.transfer_bytes + sum(
            value.nbytes / x.location.transfer_bytes for value, x in moved if x.location
        )
        return not backend.has_room(plan, [x for _, x in moved]), transfers

    def rank(backend: LocalBackend, seconds: float) -> tuple[bool, float]:
        is_full, transfers = delays[backend]
        starts_now = backend.active < backend.slots or (backend is cpu and is_tiny(plan))
        # Work that shares a backend waits at most about as long as it runs, for each other plan.
        wait = 0.0 if starts_now else min(backend.backlog_seconds, backend.active * seconds)
        return is_full, wait + transfers + seconds

    delays = {backend: delay(backend) for backend in backends}
    best = min(backends, key=lambda each: rank(each, each.estimator.seconds(plan)))
    if is_tiny(plan):
        return best
    rival = min(backends, key=lambda each: rank(each, each.estimator.nominal.seconds(plan.cost)))
    return rival if rival is not best and rival.estimator.is_due_a_trial(plan) else best
