"""The worker that runs kernels with NumPy."""

import math
import threading
from functools import partial

from ndwire.ops.record import Cost
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.cores import Cores, ignore_float_errors
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.backends.interface import Speed, Worker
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
# Work this short runs on its RPC's own thread: handing it over would take as long.
INLINE_SECONDS = 1e-3


def one_core_seconds(cost: Cost) -> float:
    return _ONE_CORE.seconds(cost)


def is_tiny(plan: Plan) -> bool:
    return one_core_seconds(plan.cost) < INLINE_SECONDS


class CpuWorker(Worker):
    def __init__(self, cores: int, memory: HostMemory) -> None:
        speed = _ONE_CORE._replace(
            flops=_ONE_CORE.flops * cores,
            double_flops=_ONE_CORE.double_flops * cores,
            # A few cores use up the memory's bandwidth.
            bytes=_ONE_CORE.bytes * min(cores, 8),
        )
        super().__init__("cpu", f"{cores} core{'s' * (cores > 1)}", speed, memory.limit)
        self.concurrency = cores
        self._cores = Cores(cores)
        self._memory = memory

    def wait_seconds(self, plan: Plan) -> float:
        starts_now = is_tiny(plan) or self.active < self._cores.count
        return 0.0 if starts_now else self.backlog_seconds

    def run(self, plan: Plan, inputs: Tensors, context: RunContext) -> Tensors:
        arrays = {value: tensor.array for value, tensor in inputs.items()}
        inline = is_tiny(plan)
        # A job's threads take no turn. They share the cores, and have a lower priority instead.
        sharers = self.active if context.is_batch else 1
        count = 1 if inline else max(self._cores.count // max(sharers, 1), 1)
        device = CpuDevice(self._cores, count, self._memory, context.cancelled)
        if inline:
            ignore_float_errors()
            results = plan.run(device, arrays, context.failures)
        else:
            task = partial(plan.run, device, arrays, context.failures)
            results = self._cores.run(task, context.cancelled, context.is_batch)
        return {value: Tensor(array) for value, array in results.items()}

    def to_host(self, array: Array, cancelled: threading.Event) -> Array:
        return array

    def memory_used(self) -> int:
        return self._memory.used
