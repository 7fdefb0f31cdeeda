"""The backend that runs kernels with NumPy."""

import math

from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.cores import Cores, ignore_float_errors
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.backends.interface import LocalBackend, Speed, Turn
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.tensor import Tensor, Tensors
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

one_core_seconds = _ONE_CORE.seconds


def is_tiny(plan: Plan) -> bool:
    """Whether it is so short that queueing it, or handing it over, would take as long."""
    return one_core_seconds(plan.cost) < _TINY_SECONDS and not plan.is_open_ended


class CpuBackend(LocalBackend):
    """Each core is a slot. A plan runs on its caller's thread, and borrows more cores if it can."""

    may_overcommit = True

    def __init__(self, cores: int, memory: HostMemory) -> None:
        speed = _ONE_CORE._replace(
            flops=_ONE_CORE.flops * cores,
            double_flops=_ONE_CORE.double_flops * cores,
            # A few cores use up the memory's bandwidth.
            bytes=_ONE_CORE.bytes * min(cores, 8),
        )
        super().__init__("cpu", f"{cores} core{'s' * (cores > 1)}", speed, memory.limit)
        self.slots = cores
        self._cores = Cores(cores)
        self._memory = memory

    def run(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> tuple[str, Tensors]:
        arrays = {value: tensor.array for value, tensor in inputs.items()}
        if not turn:
            ignore_float_errors()
            device = CpuDevice(
                self._cores, 1, self._memory, context.cancelled.is_set, context.tenant
            )
            results = plan.run(device, arrays, context.failures)
        else:
            # A job's units run side by side, so each cuts its work for its share of the cores.
            sharers = max(self.active, 1) if context.is_job else 1
            count = 1 if is_tiny(plan) else max(self.slots // sharers, 1)
            with self._cores.using(turn, context.cancelled) as poll:
                device = CpuDevice(self._cores, count, self._memory, poll, context.tenant)
                device.check_work = turn.check_work
                results = plan.run(device, arrays, context.failures)
        return "cpu", {value: Tensor(array) for value, array in results.items()}

    def to_host(self, array: Array, context: RunContext) -> Array:
        return array

    def memory_used(self) -> int:
        return self._memory.used
