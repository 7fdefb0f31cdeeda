"""What the runtime knows of a worker."""

import threading
from abc import ABC, abstractmethod
from typing import NamedTuple

from ndwire.ops.record import Cost
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Location, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.kernels.device import DeviceArray


class Speed(NamedTuple):
    """Nominal rates, per second. They need only be right enough to choose between devices."""

    flops: float
    double_flops: float
    bytes: float
    launches: float
    transfer_bytes: float
    """To or from the host."""
    start_seconds: float

    def seconds(self, cost: Cost) -> float:
        return (
            self.start_seconds
            + cost.flops / self.flops
            + cost.double_flops / self.double_flops
            + cost.bytes / self.bytes
            + cost.launches / self.launches
        )


class WorkerFailure(Exception):
    """The worker could not finish, for a reason of its own. Another one might."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Status(NamedTuple):
    """The fields of a `WorkerInfo` message."""

    name: str
    device: str
    description: str
    fault: str = ""
    memory_limit_bytes: int = 0
    memory_used_bytes: int = 0
    active: int = 0
    completed: int = 0
    cpu_fallbacks: int = 0


class Worker(Location, ABC):
    concurrency = 1
    """How many plans it runs at once."""

    def __init__(self, device: str, description: str, speed: Speed, memory_limit: int) -> None:
        self.device = device
        self.description = description
        self.speed = speed
        self.transfer_bytes = speed.transfer_bytes
        self.memory_limit = memory_limit
        self.fault = ""
        """Why it left the pool, once it has."""
        self.active = 0
        self.completed = 0
        self.cpu_fallbacks = 0
        self.backlog_seconds = 0.0
        self._counters = threading.Lock()

    def perform(self, plan: Plan, inputs: Tensors, context: RunContext) -> Tensors:
        """`run`, counted from when it is queued until it ends."""
        seconds, done = self.speed.seconds(plan.cost), False
        with self._counters:
            self.active += 1
            self.backlog_seconds += seconds
        try:
            results, done = self.run(plan, inputs, context), True
            return results
        finally:
            with self._counters:
                self.active -= 1
                self.completed += done
                self.backlog_seconds = self.backlog_seconds - seconds if self.active else 0.0

    def wait_seconds(self, plan: Plan) -> float:
        """How long the plan would queue here."""
        return self.backlog_seconds

    def status(self) -> Status:
        return Status(
            *(f"local/{self.device}", self.device, self.description, self.fault),
            *(self.memory_limit, self.memory_used()),
            *(self.active, self.completed, self.cpu_fallbacks),
        )

    def count_fallback(self) -> None:
        with self._counters:
            self.cpu_fallbacks += 1

    @abstractmethod
    def run(self, plan: Plan, inputs: Tensors, context: RunContext) -> Tensors:
        """Computes the plan's targets from inputs that are on the host or on this worker."""

    @abstractmethod
    def to_host(self, array: DeviceArray, cancelled: threading.Event) -> Array:
        """One of its arrays, in host memory."""

    @abstractmethod
    def memory_used(self) -> int: ...

    def close(self) -> None:
        """Lets go of its hardware."""
        return
