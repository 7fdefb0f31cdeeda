"""The backend that runs kernels on one GPU with CuPy."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import TypeVar

import numpy as np

from ndwire.errors import Error, format_size
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array
from ndwire_server.backends.cuda.device import CudaDevice
from ndwire_server.backends.cuda.staging import Staging
from ndwire_server.backends.interface import BackendFailure, LocalBackend, Speed, Turn
from ndwire_server.base.context import RunContext
from ndwire_server.base.meter import METER
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.kernels.device import DeviceArray

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The rest is for cuBLAS and cuSOLVER, which allocate outside the pool.
_SHARE_OF_FREE_MEMORY = 0.9
_FFT_PLANS = 4
# Far more than the tenants and lengths of work that take turns on one GPU.
_MOST_THREADS = 1024
# How the CUDA runtime, the driver and the maths libraries each say that memory ran out.
_OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "_ALLOC_FAILED")


def _nominal_speed(multiprocessors: int, double_ratio: int) -> Speed:
    flops = multiprocessors * 2e11
    return Speed(
        flops=flops,
        double_flops=flops / max(double_ratio, 1),
        bytes=multiprocessors * 8e9,
        launches=5e4,
        transfer_bytes=6e9,
        start_seconds=2e-4,
    )


class CudaBackend(LocalBackend):
    """One GPU, which has one slot, one stream and one memory pool.

    Its work runs on a few threads of its own, since CUDA's libraries take memory for each thread.
    Only one of them runs at a time. The others are idle, or have work that has given way.
    """

    slots = 1

    def __init__(
        self,
        cupy: ModuleType,
        index: int,
        memory_limit: int | None,
        host: BufferPool,
        tf32: bool = False,
    ) -> None:
        self._cupy = cupy
        self._host = host
        self._tf32 = tf32
        self._contexts = threading.local()
        self._in_use = threading.Lock()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, f"ndwire-cuda-{index}")
        try:
            self._threads.submit(self._start, index, memory_limit).result()
        except BaseException:
            self._threads.shutdown()
            raise

    def _start(self, index: int, memory_limit: int | None) -> None:
        cuda = self._cupy.cuda
        device = cuda.Device(index)
        device.use()
        properties = cuda.runtime.getDeviceProperties(index)
        super().__init__(
            f"cuda:{index}",
            properties["name"].decode(),
            _nominal_speed(
                properties["multiProcessorCount"],
                properties.get("singleToDoublePrecisionPerfRatio", 32),
            ),
            memory_limit or int(device.mem_info[0] * _SHARE_OF_FREE_MEMORY),
        )
        self._pool = cuda.MemoryPool()
        self._pool.set_limit(size=self.memory_limit)
        self._stream = cuda.Stream(non_blocking=True)
        self._device = device
        self._prepare_thread()
        self._staging = Staging(self._cupy, self._stream)
        # A missing compiler, cuBLAS or cuSOLVER shows now, and not in somebody's call.
        probe = self._staging.to_device(np.eye(2))
        float(self._cupy.linalg.eigvalsh(self._cupy.matmul(probe, probe)).sum())

    def _prepare_thread(self) -> None:
        """Makes the device, the stream and the pool current on this thread, once."""
        if hasattr(self._contexts, "stack"):
            return
        import cupyx

        self._device.use()
        self._contexts.stack = stack = ExitStack()
        stack.enter_context(self._stream)
        stack.enter_context(self._cupy.cuda.using_allocator(self._pool.malloc))
        # Without this, a solver that fails returns garbage in silence.
        stack.enter_context(cupyx.errstate(linalg="raise"))
        # A cached plan keeps its workspace. A bound in bytes would refuse the larger plans.
        self._cupy.fft.config.get_plan_cache().set_size(_FFT_PLANS)

    def run(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> tuple[str, Tensors]:
        def poll() -> bool:
            if turn and turn.must_yield:
                self._give_way(turn)
            return context.cancelled.is_set()

        def task() -> Tensors:
            device = CudaDevice(self._cupy, self._staging, poll)
            device.check_work = turn.check_work if turn else None
            device.tf32 = self._tf32
            device.use_spare(self.memory_limit - self._pool.used_bytes() - plan.peak_bytes)
            device.host_values = {v: x.array for v, x in inputs.items() if not x.location}
            device.checkpoint()
            with METER.timing("transfer"):
                arrays = {
                    value: tensor.array
                    if tensor.location or not value.ndim
                    else device.from_host(tensor.array)
                    for value, tensor in inputs.items()
                }
            results = plan.run(device, arrays, context.failures)
            return {
                value: Tensor(array, self) if context.keep else Tensor(self._download(array))
                for value, array in results.items()
            }

        return self.device, self._on_own_thread(task)

    def to_host(self, array: DeviceArray, context: RunContext) -> Array:
        return self._on_own_thread(partial(self._download, array))

    def _give_way(self, turn: Turn) -> None:
        # What it has launched counts as its own time, and not as that of the next work.
        self._stream.synchronize()
        self._in_use.release()
        try:
            turn.give_way()
        finally:
            self._in_use.acquire()

    def _on_own_thread(self, task: Callable[[], Result]) -> Result:
        def start() -> Result:
            with self._in_use:
                return self._guarded(tasks.pop())

        # Each is popped from its list, so that neither the pool nor an exception keeps it alive.
        tasks = [task]
        futures = [self._threads.submit(start)]
        return futures.pop().result()

    def memory_used(self) -> int:
        if self.fault:
            return 0
        # The pool answers for this thread's device. Switching back would open a context on GPU 0.
        self._device.use()
        return int(self._pool.used_bytes())

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _download(self, array: DeviceArray) -> Array:
        with METER.timing("transfer"):
            return self._staging.to_host(array, self._host.empty(array.shape, array.dtype))

    def _guarded(self, task: Callable[[], Result]) -> Result:
        """Runs a task to its end on the GPU, and turns CUDA's errors into `BackendFailure`."""
        if self.fault:
            raise self._failed()
        try:
            self._prepare_thread()
            result = task()
            # Launches return at once, so this is where a kernel's fault comes to light.
            self._stream.synchronize()
            return result
        except Error as refusal:
            # Its traceback would keep the run's arrays on the GPU.
            failure: Exception = refusal.with_traceback(None)
        except Exception as cause:
            failure = self._diagnose(cause)
        raise failure

    def _diagnose(self, cause: Exception) -> BackendFailure:
        """Tells a failed GPU from a lack of memory and from a fault in the work alone."""
        try:
            # A poisoned context fails every later call, and a sound one does not.
            self._stream.synchronize()
        except Exception as poison:
            self.fault = str(poison) or type(poison).__name__
            log.error("%s has failed and leaves the pool: %s", self.device, self.fault)
            return self._failed()
        if isinstance(cause, MemoryError) or any(sign in str(cause) for sign in _OUT_OF_MEMORY):
            self._cupy.fft.config.get_plan_cache().clear()
            self._pool.free_all_blocks()
            return BackendFailure(
                "GPU_MEMORY_LIMIT",
                f"{self.device} ran out of memory: its --gpu-memory-limit is "
                f"{format_size(self.memory_limit)}",
            )
        # CUDA's own errors name a routine and a status, and never an element.
        why = cause if type(cause).__name__.startswith(("CU", "LinAlg")) else "see the trace"
        log.error("work failed on %s: %s", self.device, why, exc_info=cause)
        return BackendFailure("INTERNAL", f"work failed on {self.device}: see the server's log")

    def _failed(self) -> BackendFailure:
        return BackendFailure("DEVICE_FAILED", f"{self.device} has failed: {self.fault}")
