"""The worker that runs kernels on one GPU with CuPy."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import ModuleType

import numpy as np

from ndwire.errors import Error, format_size
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array
from ndwire_server.backends.cuda.device import CudaDevice
from ndwire_server.backends.cuda.staging import Staging
from ndwire_server.backends.interface import Speed, Worker, WorkerFailure
from ndwire_server.backends.queueing import Result, run_queued
from ndwire_server.base.context import RunContext
from ndwire_server.base.meter import METER
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.kernels.device import DeviceArray

log = logging.getLogger(__name__)

# The rest is for cuBLAS and cuSOLVER, which allocate outside the pool.
_SHARE_OF_FREE_MEMORY = 0.9
_FFT_PLANS = 4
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


class CudaWorker(Worker):
    """All of a GPU's work runs on one thread, which keeps its device, stream and pool current."""

    def __init__(
        self, cupy: ModuleType, index: int, memory_limit: int | None, host: BufferPool
    ) -> None:
        self._cupy = cupy
        self._host = host
        self._contexts = ExitStack()
        self._thread = ThreadPoolExecutor(1, f"ndwire-cuda-{index}")
        try:
            self._thread.submit(self._start, index, memory_limit).result()
        except BaseException:
            self._thread.shutdown()
            raise

    def _start(self, index: int, memory_limit: int | None) -> None:
        import cupyx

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
        self._contexts.enter_context(self._stream)
        self._contexts.enter_context(cuda.using_allocator(self._pool.malloc))
        # Without this, a solver that fails returns garbage in silence.
        self._contexts.enter_context(cupyx.errstate(linalg="raise"))
        # A cached plan keeps its workspace. A bound in bytes would refuse the larger plans.
        self._cupy.fft.config.get_plan_cache().set_size(_FFT_PLANS)
        self._staging = Staging(self._cupy, self._stream)
        # A missing compiler, cuBLAS or cuSOLVER shows now, and not in somebody's call.
        probe = self._staging.to_device(np.eye(2))
        float(self._cupy.linalg.eigvalsh(self._cupy.matmul(probe, probe)).sum())
        self._device = device

    def run(self, plan: Plan, inputs: Tensors, context: RunContext) -> Tensors:
        def task() -> Tensors:
            device = CudaDevice(self._cupy, self._staging, context.cancelled)
            device.checkpoint()
            with METER.timing("transfer"):
                arrays = {
                    value: tensor.array if tensor.location else device.from_host(tensor.array)
                    for value, tensor in inputs.items()
                }
            results = plan.run(device, arrays, context.failures)
            return {
                value: Tensor(array, self) if context.keep else Tensor(self._download(array))
                for value, array in results.items()
            }

        return run_queued(self._thread, partial(self._guarded, task), context.cancelled)

    def to_host(self, array: DeviceArray, cancelled: threading.Event) -> Array:
        task = partial(self._download, array)
        return run_queued(self._thread, partial(self._guarded, task), cancelled)

    def memory_used(self) -> int:
        if self.fault:
            return 0
        # The pool answers for this thread's device. Switching back would open a context on GPU 0.
        self._device.use()
        return int(self._pool.used_bytes())

    def close(self) -> None:
        self._thread.submit(self._contexts.close)
        self._thread.shutdown(wait=False)

    def _download(self, array: DeviceArray) -> Array:
        with METER.timing("transfer"):
            return self._staging.to_host(array, self._host.empty(array.shape, array.dtype))

    def _guarded(self, task: Callable[[], Result]) -> Result:
        if self.fault:
            raise self._failed()
        try:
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

    def _diagnose(self, cause: Exception) -> WorkerFailure:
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
            return WorkerFailure(
                "GPU_MEMORY_LIMIT",
                f"{self.device} ran out of memory: its --gpu-memory-limit is "
                f"{format_size(self.memory_limit)}",
            )
        # CUDA's own errors name a routine and a status, and never an element.
        why = cause if type(cause).__name__.startswith(("CU", "LinAlg")) else "see the trace"
        log.error("work failed on %s: %s", self.device, why, exc_info=cause)
        return WorkerFailure("INTERNAL", f"work failed on {self.device}: see the server's log")

    def _failed(self) -> WorkerFailure:
        return WorkerFailure("DEVICE_FAILED", f"{self.device} has failed: {self.fault}")
