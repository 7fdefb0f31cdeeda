"""Chooses the worker on which a plan should finish first."""

from collections.abc import Sequence

from ndwire.errors import error, quote
from ndwire_server.backends.interface import Worker
from ndwire_server.base.tensor import Tensors
from ndwire_server.compiler.plan import Plan


def candidates(workers: Sequence[Worker], device: str) -> list[Worker]:
    """The working members of the pool that `device` allows. Empty allows any."""
    named = [w for w in workers if device in ("", w.device, w.device.partition(":")[0])]
    if not named:
        there = ", ".join(worker.device for worker in workers)
        raise error("NO_SUCH_DEVICE", f"this server has no device {quote(device)}, only {there}")
    if working := [worker for worker in named if not worker.fault]:
        return working
    raise error("DEVICE_FAILED", f"{named[0].device} has failed: {named[0].fault}")


def place(
    workers: Sequence[Worker], cpu: Worker, plan: Plan, inputs: Tensors, keep: bool
) -> Worker:
    """Prefers the workers with room. If none has, the run's own failure says so."""
    if len(workers) == 1:
        return workers[0]

    def rank(worker: Worker) -> tuple[bool, float]:
        location = None if worker is cpu else worker
        moved = [
            (value, tensor) for value, tensor in inputs.items() if tensor.location is not location
        ]
        arriving = sum(value.nbytes for value, _ in moved)
        leaving = 0 if keep else plan.result_bytes
        transfers = (arriving + leaving) / worker.speed.transfer_bytes + sum(
            value.nbytes / tensor.location.transfer_bytes
            for value, tensor in moved
            if tensor.location
        )
        full = plan.peak_bytes + arriving > worker.memory_limit - worker.memory_used()
        return full, worker.wait_seconds(plan) + transfers + worker.speed.seconds(plan.cost)

    return min(workers, key=rank)
