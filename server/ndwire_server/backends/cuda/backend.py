"""The backend that runs kernels on one GPU with CuPy."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import TypeVar

import numpy as np

from ndwire.errors import Error, error, format_size
from ndwire.ops.spec import Spec
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array
from ndwire_server.backends.cuda.device import CudaDevice
from ndwire_server.backends.cuda.memory import GpuMemory, allocation
from ndwire_server.backends.cuda.staging import Staging
from ndwire_server.backends.interface import BackendFailure, LocalBackend, Turn
from ndwire_server.backends.probes import measure
from ndwire_server.backends.speeds import Speed
from ndwire_server.base import logs
from ndwire_server.base.context import RunContext
from ndwire_server.base.stopwatch import measuring
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.base.timing import Span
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
_PROBE_COPY_BYTES = 16 << 20


def _nominal_speed(multiprocessors: int, double_ratio: int) -> Speed:
    flops = multiprocessors * 2e11
    return Speed(
        flops=flops,
        double_flops=flops / max(double_ratio, 1),
        bytes=multiprocessors * 8e9,
        launches=5e4,
        transfer_bytes=6e9,
        start_seconds=2e-4,
        half_flops=4 * flops,
        widens=False,
    )


def _checkpoint(context: RunContext, turn: Turn | None) -> None:
    """Lets other copies go first if the scheduler asks. Raises if this one is unwanted."""
    if turn and turn.must_yield:
        turn.give_way()
    if context.cancelled.is_set():
        raise error("CANCELLED", "it was cancelled")


class _RoomWasMade(BackendFailure):
    """A library found no memory outside the pool, and device copies have since made way."""


class CudaBackend(LocalBackend):
    """One GPU, which has one slot, one memory pool, a stream for kernels and two for copies.

    Its kernels run on a few threads of its own, since CUDA's libraries take memory for each thread.
    Only one of them runs at a time. The others are idle, or have work that has given way. Copies
    run on their callers' threads, one at a time in each direction.

    An array passes from one stream to another only after the host has waited for the first. That
    wait holds no slot, whereas a wait on the GPU would stall the kernels of whoever came next.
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
        self._kernels, self._uploads, self._downloads = (Staging(self._cupy) for _ in range(3))
        self.memory = GpuMemory(self._cupy, self.memory_limit, self._uploads.stream)
        self._device = device
        self._prepare_thread()
        # A missing compiler, cuBLAS or cuSOLVER shows now, and not in somebody's call.
        probe = self._kernels.to_device(np.eye(2))
        float(self._cupy.linalg.eigvalsh(self._cupy.matmul(probe, probe)).sum())
        del probe
        self.set_speed(self._measure())
        self.memory.give_back()

    def _measure(self) -> Speed:
        room, kernels = self.memory_limit // 4, self._kernels
        device = CudaDevice(self._cupy, kernels, lambda: False)
        device.tf32 = self._tf32
        speed = measure(device, partial(self._timed, kernels), self.estimator.nominal, room)
        sample = np.ones(min(_PROBE_COPY_BYTES, room), np.uint8)
        seconds = min(self._timed(kernels, partial(kernels.to_device, sample)) for _ in range(2))
        return speed._replace(transfer_bytes=sample.nbytes / max(seconds, 1e-9))

    def _timed(self, staging: Staging, work: Callable[[], object]) -> float:
        """Queues work on a stream and waits for it. Returns its seconds by the GPU's clock."""
        cuda = self._cupy.cuda
        began, ended = cuda.Event(), cuda.Event()
        began.record(staging.stream)
        work()
        ended.record(staging.stream)
        staging.finish()
        return float(cuda.get_elapsed_time(began, ended)) / 1000

    @property
    def concurrency(self) -> int:
        # One unit's copies overlap the other's kernels.
        return 2

    def _prepare_thread(self) -> None:
        """Makes the device, the stream and the pool current on this thread, once."""
        if hasattr(self._contexts, "stack"):
            return
        import cupyx

        self._device.use()
        self._contexts.stack = stack = ExitStack()
        stack.enter_context(self._kernels.stream)
        stack.enter_context(self._cupy.cuda.using_allocator(self.memory.malloc_for_kernels))
        # Without this, a solver that fails returns garbage in silence.
        stack.enter_context(cupyx.errstate(linalg="raise"))
        # A cached plan keeps its workspace. A bound in bytes would refuse the larger plans.
        self._cupy.fft.config.get_plan_cache().set_size(_FFT_PLANS)

    def run(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> tuple[str, Tensors]:
        """Leaves the results on the GPU. Without `context.keep`, they are ready for `to_host`."""
        task = partial(self._compute, plan, inputs, context, turn)
        try:
            return self.device, self._on_own_thread(task)
        except _RoomWasMade:
            log.info("%s evicted its device copies, and runs the work again", self.device)
        return self.device, self._on_own_thread(task)

    def _compute(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> Tensors:
        has_given_way = False

        def poll() -> bool:
            nonlocal has_given_way
            if turn and turn.must_yield:
                has_given_way = True
                self._give_way(turn)
            return context.cancelled.is_set()

        def launch() -> None:
            with measuring(context.timing, self.device):
                results.update(plan.run(device, arrays, context.failures, context.is_stack))
            if not context.keep:
                # A download then needs neither a kernel nor memory.
                for value, array in results.items():
                    if not array.flags.c_contiguous:
                        results[value] = self._cupy.ascontiguousarray(array)

        device = CudaDevice(self._cupy, self._kernels, poll)
        device.check_work = turn.check_work if turn else None
        device.tf32 = self._tf32
        device.use_spare(self.memory_limit - self.memory.used - plan.peak_bytes)
        device.host_values = {v: x.array for v, x in inputs.items() if not x.location}
        device.checkpoint()
        results: dict[Spec, DeviceArray] = {}
        kept: set[int] = set()
        with self._reading(inputs, device, kept, context) as arrays:
            with Span(context.timing, "compute", "a plan", self.device):
                seconds = self._timed(self._kernels, launch)
            if context.keep:
                kept.update(map(allocation, results.values()))
        if len(results) == len(plan.targets):
            # A profile's waits slow a run as much as other work would.
            self.estimator.ran(plan, seconds, has_given_way or bool(context.timing.tally))
        return {value: Tensor(array, self) for value, array in results.items()}

    @contextmanager
    def _reading(
        self, inputs: Tensors, device: CudaDevice, kept: set[int], context: RunContext
    ) -> Iterator[dict[Spec, DeviceArray]]:
        """Gives a run's inputs on the GPU, and keeps their device copies until it is over."""
        copies = self.memory.copies
        # The plan sends a 0-d input itself, unless it can pass that to a kernel as a number.
        arrays = {value: x.array for value, x in inputs.items() if x.location or not value.ndim}
        read: list[tuple[Array, DeviceArray]] = []

        def take(value: Spec, offered: DeviceArray | None) -> None:
            if (copy := copies.read(inputs[value].array, offered)) is not None:
                read.append((inputs[value].array, copy))
                arrays[value] = copy

        try:
            # Those that are here come first, so that sending the others cannot evict them.
            for value in inputs.keys() - arrays.keys():
                take(value, None)
            with Span(context.timing, "transfer", "to the GPU"):
                for value in [value for value in inputs if value not in arrays]:
                    arrays[value] = self._kernels.to_device(inputs[value].array, device.checkpoint)
                    take(value, arrays[value])
            yield arrays
        except BaseException:
            # An upload could reuse the run's memory while kernels that were queued still read it.
            self._kernels.finish()
            raise
        finally:
            copies.release([array for array, _ in read], kept)
            self.memory.end_run()

    def prefetch(self, arrays: Sequence[Array], context: RunContext, turn: Turn) -> None:
        """Makes device copies of those of a queued run's inputs that there is room to spare for."""
        copies, checkpoint = self.memory.copies, partial(_checkpoint, context, turn)
        malloc = partial(self.memory.malloc, spare_awaited=True)
        sent: list[tuple[Array, DeviceArray]] = []

        def send() -> None:
            room = (self.memory_limit - self.memory.used) // 2 - copies.awaited_bytes
            for array in {id(array): array for array in arrays}.values():
                if copies.lacks(array) and array.nbytes <= room:
                    checkpoint()
                    room -= array.nbytes
                    sent.append((array, self._uploads.to_device(array, checkpoint)))

        # The run meets the same fault, if it lasts, and is the one to deal with it.
        with self.memory.in_transit(), suppress(MemoryError, RuntimeError):
            try:
                with (
                    self._copying(self._uploads, malloc),
                    Span(context.timing, "transfer", "to the GPU"),
                ):
                    seconds = self._timed(self._uploads, send)
                self.estimator.copied(sum(array.nbytes for array, _ in sent), seconds)
                self.transfer_bytes = self.estimator.transfer_bytes
                while sent:
                    copies.add_awaited(*sent.pop())
            finally:
                sent.clear()

    def to_host(self, array: DeviceArray, context: RunContext, turn: Turn | None = None) -> Array:
        def fetch() -> Array:
            out = self._host.empty(array.shape, array.dtype)
            with (
                self._copying(self._downloads, self.memory.malloc),
                Span(context.timing, "transfer", "from the GPU"),
            ):
                return self._downloads.to_host(array, out, partial(_checkpoint, context, turn))

        return self._guarded(fetch, self._downloads)

    @contextmanager
    def _copying(self, staging: Staging, malloc: Callable[[int], object]) -> Iterator[None]:
        """Makes the device, a stream and the pool current on a caller's thread."""
        # Switching back afterwards would open a context on GPU 0.
        self._device.use()
        with staging.stream, self._cupy.cuda.using_allocator(malloc):
            yield

    def share_to_send(self, tensor: Tensor) -> float:
        return 1.0 if tensor.location else self.memory.copies.share_to_send(tensor.array)

    def has_room(self, plan: Plan, arriving: Iterable[Tensor]) -> bool:
        # A copy that a run is reading already counts as used.
        is_in_use = self.memory.copies.is_being_read
        return super().has_room(plan, [x for x in arriving if not is_in_use(x.array)])

    def _give_way(self, turn: Turn) -> None:
        # What it has launched counts as its own time, and not as that of the next work.
        self._kernels.finish()
        self._in_use.release()
        try:
            turn.give_way()
        finally:
            self._in_use.acquire()

    def _on_own_thread(self, task: Callable[[], Result]) -> Result:
        def start() -> Result:
            with self._in_use:
                return self._guarded(tasks.pop(), self._kernels)

        # Each is popped from its list, so that neither the pool nor an exception keeps it alive.
        tasks = [task]
        futures = [self._threads.submit(logs.for_this_request(start))]
        return futures.pop().result()

    def memory_used(self) -> int:
        if self.fault:
            return 0
        # The pool answers for this thread's device. Switching back would open a context on GPU 0.
        self._device.use()
        return self.memory.used

    def memory_cached(self) -> int:
        return 0 if self.fault else self.memory.copies.idle_bytes

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _guarded(self, task: Callable[[], Result], staging: Staging) -> Result:
        """Runs a task on a stream, and turns CUDA's errors into `BackendFailure`."""
        if self.fault:
            raise self._failed()
        try:
            if staging is self._kernels:
                self._prepare_thread()
            return task()
        except Error as refusal:
            # Its traceback would keep the run's arrays on the GPU.
            failure: Exception = refusal.with_traceback(None)
        except Exception as cause:
            failure = self._diagnose(cause, staging)
        try:
            raise failure
        finally:
            # This frame would otherwise be in a cycle with it, and keep the task's inputs.
            del failure

    def _diagnose(self, cause: Exception, staging: Staging) -> BackendFailure:
        """Tells a failed GPU from a lack of memory and from a fault in the work alone."""
        try:
            # A poisoned context fails every later call, and a sound one does not.
            staging.finish()
        except Exception as poison:
            self.fault = str(poison) or type(poison).__name__
            log.error("%s has failed and leaves the pool: %s", self.device, self.fault)
            return self._failed()
        if isinstance(cause, MemoryError) or any(sign in str(cause) for sign in _OUT_OF_MEMORY):
            self._cupy.fft.config.get_plan_cache().clear()
            # If it was the pool that refused, it has evicted all that would help.
            is_worth_retrying = not isinstance(cause, MemoryError) and self.memory.copies.evict(
                math.inf
            )
            self.memory.give_back()
            return (_RoomWasMade if is_worth_retrying else BackendFailure)(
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
