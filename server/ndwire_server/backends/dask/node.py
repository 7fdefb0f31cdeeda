"""ndwire inside one Dask worker: a scheduler of its own, and the tasks that use it."""

import asyncio
import json
import logging
import os
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import starmap
from typing import Any, cast

import dask
from distributed import get_worker, secede

from ndwire.errors import Error, error, within
from ndwire.v1 import tensor_pb2
from ndwire.wire.tensors import read_tensor, spec_of
from ndwire_server.backends.cpu.backend import CpuBackend
from ndwire_server.backends.cuda.discovery import parse_devices, start_gpus
from ndwire_server.backends.dask.files import WorkerReader
from ndwire_server.backends.dask.internals import DaskWorker
from ndwire_server.backends.dask.payload import TaskPayload, on_host
from ndwire_server.backends.dask.tally import WorkerLedger
from ndwire_server.backends.dask.task import STATUS, TIME_SPENT, Invocation, Task, resource
from ndwire_server.backends.interface import Outcome, Portion
from ndwire_server.base.context import Failures, RunContext
from ndwire_server.base.logs import trace
from ndwire_server.base.machine import usable_memory
from ndwire_server.base.memory import HostMemory, out_of_memory
from ndwire_server.base.meter import METER
from ndwire_server.base.mounting import MountSetting
from ndwire_server.base.stopwatch import measuring
from ndwire_server.base.tally import Tally
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Span, Timing
from ndwire_server.compiler.executable import compile
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.batching import run_portions
from ndwire_server.scheduler.calls import plan_for
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.scheduler.reading import LOAD_BYTES
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.storage.file_input import FileInput
from ndwire_server.storage.mounts.mounts import Mounts

log = logging.getLogger(__name__)

# Dask spills from 60% of a worker's memory, and pauses it at 80%.
_SHARE_OF_MEMORY = 0.75
# Dask cannot spill spare buffers, so few are kept.
_SHARE_FOR_SPARES = 0.05
# A task takes one of a resource. It is a worker's threads that limit how many run.
_UNLIMITED = 1e6
_THREADS = 256
_POLL_SECONDS = 0.05


def _failure(cause: Error | None) -> tuple[str | None, str] | None:
    return (cause.reason, str(cause)) if cause else None


@contextmanager
def _place(places: threading.Semaphore, context: RunContext) -> Iterator[None]:
    with Span(context.timing, "queue", "a turn"):
        places.acquire()
    try:
        yield
    finally:
        places.release()


class _Node:
    """The scheduler and backends of one Dask worker."""

    def __init__(self, worker: DaskWorker) -> None:
        self.worker = worker
        limit = worker.memory_limit or usable_memory()
        memory = HostMemory(int(limit * _SHARE_OF_MEMORY), label="its memory for tensors")
        memory.pool.capacity = int(limit * _SHARE_FOR_SPARES)
        named = parse_devices(os.environ.get("NDWIRE_DEVICES") or "auto")
        gpu_limit = dask.config.get("ndwire.gpu-memory-limit", None)
        tf32 = bool(dask.config.get("ndwire.tf32", False))
        gpus = start_gpus(named, gpu_limit, memory.pool, most=1, tf32=tf32)
        self.mounts = Mounts(starmap(MountSetting, dask.config.get("ndwire.mounts", ())))
        self._weights: dict[str, float] = {}
        self._ledgers: dict[str, WorkerLedger] = defaultdict(WorkerLedger)
        """By server, since several may share a cluster."""
        self._flows = Counter[int]()
        """How many tasks of each flow have been started here, and have not ended."""
        self._lock = threading.Lock()
        backends = [CpuBackend(worker.threads, memory), *gpus]
        self.scheduler = Scheduler(backends, memory, WorkLimits(), self._weight_of, _THREADS)
        self.main = backends[-1]
        self._unit_places: dict[str, tuple[threading.Semaphore, threading.Semaphore]] = {}
        """Each tenant runs a unit for each slot, and reads the files of as many more."""
        self.device = self.main.device
        # dask-cuda gives each worker its GPU by listing that one first.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
        if gpus and named is None and visible.isdigit():
            self.device = f"cuda:{int(visible)}"

    def _weight_of(self, tenant: str) -> float:
        return self._weights.get(tenant, 1.0)

    def status(self) -> dict[str, Any]:
        statuses = self.scheduler.statuses()
        own = statuses[-1]._replace(
            name=self.worker.address,
            device=self.device,
            active=self.worker.queued + sum(each.active for each in statuses),
            completed=sum(each.completed for each in statuses),
        )
        if self.main is self.scheduler.cpu:
            # Tensors that came from other workers are known only to Dask.
            used = max(own.memory_used_bytes, self.worker.stored_bytes)
            own = own._replace(memory_used_bytes=used)
        return own._asdict()

    def time_spent(self, server: str) -> dict[str, Any]:
        ledger = self.ledger_of(server)
        return {
            "reading": ledger.reading(),
            "progress": ledger.progress(),
            "device": self.device,
            "queued": self.worker.queued,
        }

    def ledger_of(self, server: str) -> WorkerLedger:
        with self._lock:
            return self._ledgers[server]

    def perform(
        self, task: Task, flow: int, operands: Sequence[bytes | TaskPayload], timing: Timing
    ) -> tuple[Sequence[Tensor | None], Any]:
        """Has the scheduler run a task, while Dask's thread watches over it."""
        self._weights[task.tenant] = task.weight
        context = RunContext(
            threading.Event(),
            tenant=task.tenant,
            device=self.main.device if task.device.startswith("cuda") else task.device,
            keep=bool(task.kept),
            is_job=task.is_job,
            is_stack=task.is_stack,
            timing=timing,
        )
        work = partial(self._run_with_spilling, task, operands, context)
        # It is popped from its list, so that no cycle through an exception keeps tensors alive.
        futures = [self.scheduler.submit(work, task.tenant, task.is_job)]
        is_released, holds_thread = self.worker.watch_task(), not task.is_job
        with self._lock:
            self._flows[flow] += 1
        try:
            if task.is_job:
                secede()
            while not wait(futures, _POLL_SECONDS).done:
                if is_released():
                    context.cancelled.set()
                if holds_thread and self._is_other_flow_waiting():
                    holds_thread = False
                    secede()
            return futures.pop().result()
        finally:
            with self._lock:
                self._flows[flow] -= 1

    def _is_other_flow_waiting(self) -> bool:
        """Whether a task of another tenant or length, or one that moves data, needs a thread."""
        key = self.worker.next_task()
        return isinstance(key, tuple) and not self._flows[key[-1]]

    def _run_with_spilling(
        self, task: Task, operands: Sequence[bytes | TaskPayload], context: RunContext
    ) -> tuple[Sequence[Tensor | None], Any]:
        """Runs a task, and has Dask spill tensors for as long as they are in its way."""
        scheduler = copy(self.scheduler)
        scheduler.limits = task.limits
        inputs = [self._tensor(operand, context) for operand in operands]
        while True:
            try:
                if not task.is_job:
                    with measuring(context.timing):
                        return _run_once(scheduler, task, inputs, context)
                portions = _portions(task.invocations, inputs)
                return _flattened(self._run_unit(scheduler, task, portions, context))
            except Error as cause:
                if cause.reason not in ("MEMORY_BUSY", "MEMORY_LIMIT"):
                    raise
                refusal = error(cause.reason, f"on the worker {self.worker.address}: {cause}")
            if not (refusal.reason == "MEMORY_BUSY" and self.worker.spill()):
                # The original would make a cycle with this frame, which holds the inputs.
                raise within("", refusal)

    def _run_unit(
        self, scheduler: Scheduler, task: Task, portions: Sequence[Portion], context: RunContext
    ) -> list[list[Outcome]]:
        """Runs a job's items. Those in files are read while an earlier unit has the slot."""
        slots = self.main.concurrency
        computing, reading = self._unit_places.setdefault(
            task.tenant, (threading.Semaphore(slots), threading.Semaphore(2 * slots))
        )

        def compute(some: Sequence[Portion]) -> list[list[Outcome]]:
            with _place(computing, context):
                return run_portions(scheduler, some, context)

        if not task.host:
            return compute(portions)
        reader = WorkerReader(self.mounts, scheduler.memory, slots, task.host)
        try:
            with _place(reading, context):
                return reader.run(portions, compute, context, LOAD_BYTES)
        except Error as cause:
            if cause.reason not in ("NO_SUCH_MOUNT", "MOUNT_FAILED"):
                raise
            return [[Outcome(each.rows, reader.blame(cause))] for each in portions]

    def _tensor(self, operand: bytes | TaskPayload, context: RunContext) -> Tensor:
        """A task's input. One that belongs on a GPU goes back there, if it fits."""
        if isinstance(operand, bytes):
            return Tensor(read_tensor(tensor_pb2.Tensor.FromString(operand)))
        tensor = cast(Tensor, operand.tensors[0])
        if operand.on_gpu and not tensor.location and self.main is not self.scheduler.cpu:
            value, move = (
                spec_of(tensor.array),
                context._replace(device=self.main.device, keep=True),
            )
            try:
                moved = self.scheduler.run(Plan([], {value}, ()), {value: tensor}, move)[1]
            except Error:
                return tensor
            tensor = operand.tensors[0] = moved[value]
        return tensor


def _run_once(
    scheduler: Scheduler, task: Task, inputs: Sequence[Tensor], context: RunContext
) -> tuple[list[Tensor | None], Any]:
    """Runs a task's one invocation. Returns each result, and each one's failure if any."""
    (invocation,) = task.invocations
    executable = compile(invocation.function, invocation.forms)
    pairs = zip(executable.inputs, invocation.operands, strict=True)
    given = {value: inputs[position] for value, position in pairs if isinstance(position, int)}
    failures: Failures = {}
    results = scheduler.run(
        plan_for(executable, given), given, context._replace(failures=failures)
    )[1]
    if context.cancelled.is_set():
        raise error("CANCELLED", "it was cancelled")
    tensors = [results.get(value) for value in executable.outputs]
    for index, tensor in list(enumerate(tensors))[task.kept :]:
        if tensor and tensor.location:
            tensors[index] = Tensor(scheduler.to_host(tensor, context))
    return tensors, [_failure(failures.get(value)) for value in executable.outputs]


def _portions(invocations: Sequence[Invocation], inputs: Sequence[Tensor]) -> list[Portion]:
    return [
        Portion(
            executable=compile(each.function, each.forms),
            inputs=[
                x if isinstance(x, FileInput) else inputs[cast(int, x)].array for x in each.operands
            ],
            stacked=each.stacked,
            rows=range(each.rows),
        )
        for each in invocations
    ]


def _flattened(by_portion: Sequence[Sequence[Outcome]]) -> tuple[list[Tensor], Any]:
    """Returns the arrays of all outcomes, and for each portion their rows and failures."""
    tensors: list[Tensor] = []
    notes: list[list[object]] = []
    for outcomes in by_portion:
        notes.append([])
        for rows, result in outcomes:
            if isinstance(result, Error):
                notes[-1].append((rows.start, rows.stop, _failure(result)))
            else:
                notes[-1].append((rows.start, rows.stop, None))
                tensors += map(Tensor, result)
    return tensors, notes


_NODES: dict[str, _Node] = {}
_STARTING = threading.Lock()


def _start(worker: DaskWorker) -> _Node:
    with _STARTING:
        if worker.id not in _NODES:
            _NODES[worker.id] = _Node(worker)
        return _NODES[worker.id]


async def enrol(dask_worker: Any) -> dict[str, Any]:
    """Readies this worker, offers its resources to Dask's scheduler, and describes it."""
    worker = DaskWorker(dask_worker)
    node = await asyncio.to_thread(_start, worker)
    worker.answer(STATUS, node.status)
    worker.answer(TIME_SPENT, node.time_spent)
    names = {node.device, node.device.partition(":")[0], worker.address}
    await worker.offer({resource(name): _UNLIMITED for name in names})
    return {
        "speed": list(node.main.estimator.measured),
        "concurrency": node.main.concurrency,
        "status": node.status(),
        "mounts": [each.name for each in node.mounts.usable_by("")],
    }


def perform(pickled: bytes, flow: int, *operands: bytes | TaskPayload) -> TaskPayload:
    """Runs a `Task`. It never raises, since Dask would log its arguments and fail what follows."""
    node = _NODES[get_worker().id]
    report: dict[str, Any] = {"address": node.worker.address, "device": node.device}
    if any(isinstance(each, TaskPayload) and not each.tensors[0] for each in operands):
        return TaskPayload([None], json.dumps(report | {"lacks_input": True}).encode())
    tensors: Sequence[Tensor | None] = ()
    failure, task = None, pickle.loads(pickled)
    timing = Timing(task.tenant)
    ledger = node.ledger_of(task.server)
    timing.intervals = [] if task.keeps_intervals else None
    timing.tally = Tally() if task.keeps_tally else None
    try:
        with ledger.running(task.id, timing):
            tensors, report["notes"] = node.perform(task, flow, operands, timing)
    except Error as cause:
        failure = _failure(cause)
    except MemoryError:
        failure = _failure(out_of_memory())
    except Exception as cause:
        # The log is Dask's here, and would print the exception's message.
        log.error("a task failed: %s", trace(cause))
        failure = "INTERNAL", f"work failed inside the worker {node.worker.address}: see its log"
    if node.main.fault:
        # Only a new process has a sound GPU. A nanny starts one, and what was here is rebuilt.
        os._exit(1)
    report["failure"], report["counted"] = failure, METER.drain()
    report["timing"] = timing.report()
    report["reading"] = ledger.reading()
    report["on_gpu"] = [bool(tensor and tensor.location) for tensor in tensors]
    return TaskPayload(tensors or [None], json.dumps(report).encode(), any(report["on_gpu"][:1]))


def pick(payload: TaskPayload, index: int) -> TaskPayload:
    """Takes one result out, so that it can be freed, moved and spilled apart from the others."""
    tensor = payload.tensors[index] if index < len(payload.tensors) else None
    return TaskPayload([tensor], on_gpu=payload.on_gpu)


def piece(payload: TaskPayload, start: int, stop: int) -> TaskPayload:
    """Takes some of a tensor's elements, in row-major order."""
    if not (tensor := payload.tensors[0]):
        return payload
    array = on_host(tensor)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return TaskPayload([Tensor(flat[start:stop])])


def rest(payload: TaskPayload, start: int) -> TaskPayload:
    """Takes the report, and the results that go to the server."""
    return TaskPayload(payload.tensors[start:], payload.report)
