"""The backend that runs kernels with NumPy."""

import math
import time
from collections.abc import Callable
from functools import lru_cache

from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.cores import Cores, ignore_float_errors
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.backends.interface import LocalBackend, Turn
from ndwire_server.backends.probes import measure
from ndwire_server.backends.speeds import Speed
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.base.timing import Span
from ndwire_server.compiler.plan import Plan

_ONE_CORE = Speed(
    flops=6e10,
    double_flops=3e10,
    bytes=5e9,
    launches=3e5,
    transfer_bytes=math.inf,
    start_seconds=0,
)
_TINY_SECONDS = 1e-3

# Each small call asks twice.
one_core_seconds = lru_cache(1024)(_ONE_CORE.seconds)


def is_tiny(plan: Plan) -> bool:
    """Whether it is so short that queueing it, or handing it over, would take as long."""
    return one_core_seconds(plan.cost) < _TINY_SECONDS and not plan.is_open_ended


def _on_cores(one: Speed, cores: int) -> Speed:
    return one._replace(
        flops=one.flops * cores,
        double_flops=one.double_flops * cores,
        half_flops=one.half_flops * cores,
        # A few cores use up the memory's bandwidth.
        bytes=one.bytes * min(cores, 8),
    )


def _thread_seconds(work: Callable[[], object]) -> float:
    """Times work by the thread's own clock, which other processes do not disturb."""
    began, used = time.perf_counter(), time.thread_time()
    work()
    # On some systems that clock ticks too seldom to see short work.
    return (time.thread_time() - used) or (time.perf_counter() - began)


class CpuBackend(LocalBackend):
    """Each core is a slot. A plan runs on its caller's thread, and borrows more cores if it can."""

    may_overcommit = True

    def __init__(self, cores: int, memory: HostMemory) -> None:
        speed = _on_cores(_ONE_CORE, cores)
        super().__init__("cpu", f"{cores} core{'s' * (cores > 1)}", speed, memory.limit)
        self.slots = cores
        self._cores = Cores(cores)
        self._memory = memory
        self._is_measured = False

    def measure(self) -> None:
        """Measures one core, and from then on learns from finished work."""
        device = CpuDevice(self._cores, 1, self._memory, lambda: False, "")
        one = measure(device, _thread_seconds, _ONE_CORE, self._memory.limit // 4)
        self.set_speed(_on_cores(one, self.slots))
        self._memory.pool.trim()
        self._is_measured = True

    def run(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> tuple[str, Tensors]:
        arrays = {value: tensor.array for value, tensor in inputs.items()}
        if not turn:
            ignore_float_errors()
            device = CpuDevice(
                self._cores, 1, self._memory, context.cancelled.is_set, context.tenant
            )
            # It cannot give way, so it does without the cost of a `with`.
            computing = Span(context.timing, "compute", "a plan", "cpu")
            try:
                results = plan.run(device, arrays, context.failures, context.is_stack)
            finally:
                computing.end()
        else:
            # A job's units run side by side, so each cuts its work for its share of the cores.
            sharers = max(self.active, 1) if context.is_job else 1
            count = 1 if is_tiny(plan) else max(self.slots // sharers, 1)
            was_shared = self.active > 1
            with self._cores.using(turn, context.cancelled) as poll:
                device = CpuDevice(self._cores, count, self._memory, poll, context.tenant)
                device.check_work = turn.check_work
                with Span(context.timing, "compute", "a plan", "cpu"):
                    results = plan.run(device, arrays, context.failures, context.is_stack)
            if self._is_measured and len(results) == len(plan.targets):
                self.estimator.ran(plan, turn.held_seconds(), was_shared or self.active > 1)
        return "cpu", {value: Tensor(array) for value, array in results.items()}

    def to_host(self, array: Array, context: RunContext) -> Array:
        return array

    def memory_used(self) -> int:
        return self._memory.used
