"""ndwire inside one Dask worker: an executor of its own, and the tasks that use it."""

import asyncio
import json
import logging
import os
import pkgutil
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import dask
from distributed import Status as DaskStatus
from distributed import get_worker, secede
from distributed.worker import thread_state

from ndwire._version import __version__
from ndwire.errors import Error, error
from ndwire.v1 import tensor_pb2
from ndwire.wire.tensors import read_tensor, spec_of
from ndwire_server.backends.cpu.backend import CpuWorker
from ndwire_server.backends.cuda.discovery import parse_devices, start_gpus
from ndwire_server.backends.dask.payload import TaskPayload
from ndwire_server.backends.interface import Worker
from ndwire_server.base.context import RunContext
from ndwire_server.base.logs import trace
from ndwire_server.base.machine import usable_memory, yield_to_others
from ndwire_server.base.memory import HostMemory, out_of_memory
from ndwire_server.base.meter import METER
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.executor import Executor
from ndwire_server.scheduler.limits import WorkLimits

log = logging.getLogger(__name__)

Work: TypeAlias = Callable[
    [Executor, bytes, Sequence[Tensor], RunContext], tuple[Sequence[Tensor | None], Any]
]
"""`work(executor, description, inputs, terms)` gives tensors, and notes on them for JSON."""

STATUS = "ndwire_status"

# Dask spills from 60% of a worker's memory, and pauses it at 80%.
_SHARE_OF_MEMORY = 0.75
# Dask cannot spill spare buffers, so few are kept.
_SHARE_FOR_SPARES = 0.05
# A task takes one. It is a worker's threads that limit how many run.
_PLENTY = 1e6


def resource(name: str) -> str:
    """The Dask resource that only workers of this version offer, for a device or an address."""
    return f"ndwire-{__version__}/{name}"


BATCH = resource("batch")
"""Jobs' tasks give their threads back for interactive work, so this is what limits them."""


class _Node:
    def __init__(self, worker: Any) -> None:
        limit = worker.memory_manager.memory_limit or usable_memory()
        memory = HostMemory(int(limit * _SHARE_OF_MEMORY), label="its memory for tensors")
        memory.pool.capacity = int(limit * _SHARE_FOR_SPARES)
        named = parse_devices(os.environ.get("NDWIRE_DEVICES") or "auto")
        gpu_limit = dask.config.get("ndwire.gpu-memory-limit", None)
        gpus = start_gpus(named, gpu_limit, memory.pool, most=1)
        self.executor = Executor(
            CpuWorker(worker.state.nthreads, memory), gpus, memory, WorkLimits()
        )
        self.main = self.executor.workers[-1]
        self.device = self.main.device
        # dask-cuda gives each worker its GPU by listing that one first.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
        if gpus and named is None and visible.isdigit():
            self.device = f"cuda:{int(visible)}"


_NODES: dict[str, _Node] = {}
_STARTING = threading.Lock()


def _start(worker: Any) -> _Node:
    with _STARTING:
        if worker.id not in _NODES:
            _NODES[worker.id] = _Node(worker)
        return _NODES[worker.id]


async def enrol(dask_worker: Any) -> dict[str, Any]:
    """Readies this worker, offers its resources to the scheduler, and describes it."""
    node = await asyncio.to_thread(_start, dask_worker)

    def status() -> dict[str, Any]:
        return _status(dask_worker)

    # Unlike `Client.run`, a handler is not logged each time.
    dask_worker.handlers[STATUS] = status
    names = {node.device, node.device.partition(":")[0], dask_worker.address}
    offered = {resource(name): _PLENTY for name in names}
    await dask_worker.set_resources(**offered, **{BATCH: node.main.concurrency})
    # New resources do not make the scheduler look again at tasks that had no worker. Resuming does.
    if dask_worker.status == DaskStatus.running:
        dask_worker.status = DaskStatus.paused
        dask_worker.status = DaskStatus.running
    return {
        "speed": list(node.main.speed),
        "concurrency": node.main.concurrency,
        "status": status(),
    }


def _status(dask_worker: Any) -> dict[str, Any]:
    node = _NODES[dask_worker.id]
    own = node.main.status()._replace(name=dask_worker.address, device=node.device)
    workers = node.executor.workers
    if node.main is node.executor.cpu:
        # Tensors that came from other workers are known only to Dask.
        spilled = getattr(dask_worker.data, "spilled_total", (0,))[0]
        own = own._replace(
            memory_used_bytes=max(own.memory_used_bytes, dask_worker.state.nbytes - spilled)
        )
    queued = len(dask_worker.state.constrained)
    return own._replace(
        active=queued + sum(worker.active for worker in workers),
        completed=sum(worker.completed for worker in workers),
    )._asdict()


class _Released(threading.Event):
    """Is set once nobody wants a task's result. Dask itself would let the task run on."""

    def __init__(self, worker: Any) -> None:
        super().__init__()
        self._task = worker.state.tasks[thread_state.key]

    def is_set(self) -> bool:
        return bool(self._task.state == "cancelled")


def perform(
    work: str,
    description: bytes,
    options: tuple[str, bool, bool],
    *operands: bytes | TaskPayload,
) -> TaskPayload:
    """The task. It never raises, since Dask would log its arguments and fail all that follows."""
    worker = get_worker()
    node = _NODES[worker.id]
    device, keep, is_batch = options
    pinned = node.main.device if device.startswith("cuda") else device
    context = RunContext(_Released(worker), device=pinned, keep=keep, is_batch=is_batch)
    if is_batch:
        secede()
        yield_to_others()
    report: dict[str, Any] = {"address": worker.address, "device": node.device}
    tensors: Sequence[Tensor | None] = ()
    if any(isinstance(each, TaskPayload) and not each.tensors[0] for each in operands):
        return TaskPayload([None], json.dumps(report | {"lacks_input": True}).encode())
    failure = None
    try:
        inputs = [_tensor(node, operand, context) for operand in operands]
        tensors, report["notes"] = _with_room(
            worker, lambda: pkgutil.resolve_name(work)(node.executor, description, inputs, context)
        )
    except Error as cause:
        failure = cause.reason, str(cause)
    except MemoryError:
        failure = "MEMORY_LIMIT", str(out_of_memory())
    except Exception as cause:
        # The log is Dask's here, and would print the exception's message.
        log.error("a task failed: %s", trace(cause))
        failure = "INTERNAL", f"work failed inside the worker {worker.address}: see its log"
    if node.main.fault:
        # Only a new process has a sound GPU. A nanny starts one, and what was here is rebuilt.
        os._exit(1)
    report["failure"], report["counted"] = failure, METER.hand_over()
    report["on_gpu"] = [bool(tensor and tensor.location) for tensor in tensors]
    return TaskPayload(tensors or [None], json.dumps(report).encode(), any(report["on_gpu"][:1]))


def pick(payload: TaskPayload, index: int) -> TaskPayload:
    """One result, so that it can be freed, moved and spilled apart from the others."""
    tensor = payload.tensors[index] if index < len(payload.tensors) else None
    return TaskPayload([tensor], on_gpu=payload.on_gpu)


def piece(payload: TaskPayload, start: int, stop: int) -> TaskPayload:
    if not (tensor := payload.tensors[0]):
        return payload
    array = (
        cast(Worker, tensor.location).to_host(tensor.array, threading.Event())
        if tensor.location
        else tensor.array
    )
    return TaskPayload(
        [Tensor((array.reshape(-1) if array.flags.c_contiguous else array.flat)[start:stop])]
    )


def rest(payload: TaskPayload, start: int) -> TaskPayload:
    """The report, and the results that go to the server."""
    return TaskPayload(payload.tensors[start:], payload.report)


def _tensor(node: _Node, operand: bytes | TaskPayload, context: RunContext) -> Tensor:
    if isinstance(operand, bytes):
        return Tensor(read_tensor(tensor_pb2.Tensor.FromString(operand)))
    tensor = cast(Tensor, operand.tensors[0])
    if operand.on_gpu and not tensor.location and node.main is not node.executor.cpu:
        value = spec_of(tensor.array)
        move = RunContext(context.cancelled, device=node.main.device, keep=True)
        try:
            moved = node.executor.run(Plan([], {value}, ()), {value: tensor}, move)[1]
        except Error:
            return tensor
        tensor = operand.tensors[0] = moved[value]
    return tensor


def _with_room(worker: Any, attempt: Callable[[], Any]) -> Any:
    """Has Dask spill the tensors that are in the way."""

    async def spill() -> bool:
        return hasattr(worker.data, "evict") and worker.data.evict() != -1

    while True:
        try:
            return attempt()
        except Error as cause:
            if cause.reason not in ("MEMORY_BUSY", "MEMORY_LIMIT"):
                raise
            refusal = error(cause.reason, f"on the worker {worker.address}: {cause}")
        loop = worker.loop.asyncio_loop
        is_busy = refusal.reason == "MEMORY_BUSY"
        if not (is_busy and asyncio.run_coroutine_threadsafe(spill(), loop).result()):
            raise refusal
