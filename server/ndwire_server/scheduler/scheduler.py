"""The one path that all work takes: place, queue, admit, run."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar, cast

from ndwire.errors import error, quote
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.backend import CpuBackend, is_tiny, one_core_seconds
from ndwire_server.backends.cuda.backend import CudaBackend
from ndwire_server.backends.interface import Backend, BackendFailure, LocalBackend, Status, Turn
from ndwire_server.base.context import RunContext
from ndwire_server.base.machine import lower_thread_priority
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.stopwatch import labels_of
from ndwire_server.base.tally import Activity
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.fair_queue import FairQueue
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.scheduler.placement import place, working
from ndwire_server.scheduler.transfers import Transfers
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.lazy import LazyTensor

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Room for the scalars that come with a run, which no plan counts.
_SCALAR_BYTES = 4096
# Results this small that leave at once are not worth entering in the memory's accounts.
_PASSING_BYTES = 1 << 14


class Scheduler:
    """Runs plans on its backends, of which the first is the CPU.

    A caller that has a thread to wait on, as an RPC has, calls `run` on it. Other work is handed
    to `submit`, which gives each tenant up to `threads` threads.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        memory: HostMemory,
        limits: WorkLimits,
        weight_of: Callable[[str], float],
        threads: int,
    ) -> None:
        self.limits = limits
        self.memory = memory
        self.weight_of = weight_of
        self.backends = backends
        self.local = [each for each in backends if isinstance(each, LocalBackend)]
        self.cpu, self._others = self.local[0], backends[1:]
        self._queues = {
            each: FairQueue(each.slots, each.may_overcommit, weight_of) for each in self.local
        }
        self._gpus = [each for each in self.local if isinstance(each, CudaBackend)]
        self._transfers: dict[LocalBackend, Transfers] = {
            each: Transfers(each, weight_of) for each in self._gpus
        }
        if self._gpus:
            cast(CpuBackend, self.cpu).measure()
        self._threads: dict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, threads, "ndwire-run")
        )
        self._job_threads: dict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, threads, "ndwire-job", lower_thread_priority)
        )

    @property
    def has_gpu(self) -> bool:
        return any(name.startswith("cuda") for each in self._others for name in each.devices)

    @property
    def job_backends(self) -> Sequence[Backend]:
        """Where jobs run: on the cluster if there is one, and otherwise on the local backends."""
        return [each for each in self._others if not each.slots] or self.local

    def statuses(self) -> list[Status]:
        return [status for backend in self.backends for status in backend.statuses()]

    def leads(self, tenants: Sequence[str]) -> dict[str, float]:
        """Each tenant's greatest lead in virtual time over the busy tenants of any device."""
        by_device = [queue.leads(tenants) for queue in self._queues.values()]
        return dict(zip(tenants, map(max, zip(*by_device, strict=True)), strict=True))

    def check_device(self, device: str) -> None:
        """Raises unless work can be pinned to the device."""
        if not (named := [each for each in self.backends if each.offers(device)]):
            there = ", ".join(dict.fromkeys(n for each in self.backends for n in each.devices))
            raise error(
                "NO_SUCH_DEVICE", f"this server has no device {quote(device)}, only {there}"
            )
        if all(each.slots for each in named):
            working(cast(list[LocalBackend], named))

    def submit(
        self, work: Callable[[], Result], tenant: str, is_job: bool = False
    ) -> Future[Result]:
        """Calls `work` on one of the tenant's threads. A job's have a low priority."""
        return (self._job_threads if is_job else self._threads)[tenant].submit(work)

    def is_inline(self, plan: Plan, context: RunContext) -> bool:
        """Whether the plan, given inputs on the host, is over too soon to be worth a thread."""
        return (
            is_tiny(plan)
            and self.memory.fits(plan.peak_bytes + _SCALAR_BYTES, context.tenant)
            and not (self._others and self._claimant(plan, {}, context))
        )

    def run(self, plan: Plan, inputs: Tensors, context: RunContext) -> tuple[str, Tensors]:
        """Places, queues, admits and runs a plan. Returns its device, and its results."""
        self.limits.check(plan)
        sent = 0 if context.keep else plan.result_bytes
        self.memory.require_sendable(sent, plan)
        if context.device:
            self.check_device(context.device)
        if self._others:
            if claimant := self._claimant(plan, inputs, context):
                return claimant.run(plan, inputs, context, None)
            if (ran := self._try_gpu(plan, inputs, sent, context)) is not None:
                return ran
        return self._run_on(self.cpu, plan, inputs, plan.peak_bytes, context)

    def cpu_turn(self, context: RunContext, seconds: float) -> Turn:
        """Waits for a core, for work of about that long that is not a plan."""
        return self._queues[self.cpu].take(context, seconds)

    def hold(self, array: Array, tenant: str) -> Tensor:
        """An array that a client has sent, in the form in which a session keeps it."""
        return self._adopted(array, tenant) or Tensor(array)

    def open(self, value: Tensor | LazyTensor, context: RunContext) -> Tensor:
        """The value as a tensor that a plan can read. A lazy one is loaded, with no turn."""
        if not isinstance(value, LazyTensor):
            return value
        return self._adopted(value, context.tenant) or Tensor(value.load(context))

    def is_on_host(self, lazy: LazyTensor, tenant: str) -> bool:
        """Whether `open` gives it in host memory at once."""
        return lazy.is_resident and not self._adopted(lazy, tenant)

    def blob_of(self, tensor: Tensor) -> Blob | None:
        """A blob that has the tensor's elements already."""
        return cast(Backend, tensor.location).blob_of(tensor.array) if tensor.location else None

    def blobs_kept_by(self, tensors: Sequence[Tensor]) -> set[Blob]:
        """The blobs that stay on the disk for as long as these tensors do."""
        return {
            blob
            for backend in self.backends
            for blob in backend.blobs_kept_by(x.array for x in tensors if x.location is backend)
        }

    def to_host(self, tensor: Tensor, context: RunContext) -> Array:
        array: Array = tensor.array
        self.memory.require_sendable(array.nbytes, "sending the tensor")
        if not isinstance(backend := tensor.location, LocalBackend):
            return cast(Backend, backend).to_host(array, context) if backend else array
        with self.memory.reserve(array.nbytes, f"a copy of a tensor on {backend.device}", context):
            try:
                copy = self._transfers[backend].to_host(array, context)
            except BackendFailure as failure:
                raise error(failure.reason, str(failure)) from None
            self.memory.charge(copy, context.tenant)
        return copy

    def _adopted(self, value: Array | LazyTensor, tenant: str) -> Tensor | None:
        if isinstance(value, LazyTensor) and not isinstance(value, Blob):
            return None
        for backend in self._others:
            if tensor := backend.adopt(value, tenant):
                return tensor
        return None

    def _claimant(self, plan: Plan, inputs: Tensors, context: RunContext) -> Backend | None:
        for backend in self._others:
            if backend.claims(plan, inputs, context):
                return backend
        return None

    def _try_gpu(
        self, plan: Plan, inputs: Tensors, sent: int, context: RunContext
    ) -> tuple[str, Tensors] | None:
        """Runs the plan on a GPU if one suits it best. None leaves it to the CPU."""
        if not self._gpus:
            return None
        self._note_inputs(plan, inputs)
        allowed = working([each for each in self.local if each.offers(context.device)])
        if (backend := place(allowed, self.cpu, plan, inputs, context)) is self.cpu:
            return None
        if not plan.cpu_only:
            try:
                return self._run_on(backend, plan, inputs, sent, context)
            except BackendFailure as failure:
                if context.device:
                    raise error(failure.reason, str(failure)) from None
                log.warning("%s; running the work on the CPU instead", str(failure))
        backend.count_fallback()
        if tally := context.timing.tally:
            name, now = f"fall back from {backend.device}", time.monotonic()
            tally.add(Activity("fallback", name, "cpu", (), labels_of(plan.steps)), now, now, 0)
        return None

    def _note_inputs(self, plan: Plan, inputs: Tensors) -> None:
        """Tells each GPU which host arrays are being used, and which may be overwritten."""
        for value, (array, location) in inputs.items():
            for gpu in () if location else self._gpus:
                copies = gpu.memory.copies
                (copies.forget if value in plan.owned else copies.note_use)(array)

    def _run_on(
        self,
        backend: LocalBackend,
        plan: Plan,
        inputs: Tensors,
        host_bytes: int,
        context: RunContext,
    ) -> tuple[str, Tensors]:
        here, on_host, is_cpu = inputs, [], backend is self.cpu
        for value, tensor in inputs.items():
            if tensor.location and tensor.location is not backend:
                tensor = Tensor(self.to_host(tensor, context))
                here, context = {**here, value: tensor}, context.also_holding([tensor])
            if not tensor.location:
                on_host.append(tensor.array)
        # Inputs that came in the request are not counted yet, and a result may be a view of one.
        host_bytes += self.memory.uncharged_bytes(on_host)
        needs_turn = context.is_job or not (is_cpu and is_tiny(plan))
        # The backlog matters only to placement.
        seconds = backend.estimator.seconds(plan) if self._gpus else 0.0
        is_complete, turn, transfers = False, None, self._transfers.get(backend)
        backend.count_queued(seconds)
        try:
            if transfers:
                transfers.prefetch(on_host, context)
            # Work takes its turn before its memory, so that a long queue is in nobody's way.
            turn = self._take_turn(backend, plan, on_host, context) if needs_turn else None
            if plan.leaner and is_cpu and not self.memory.fits(host_bytes, context.tenant):
                host_bytes, plan = (
                    host_bytes - plan.peak_bytes + plan.leaner.peak_bytes,
                    plan.leaner,
                )
            elsewhere = plan.result_bytes if context.keep and not is_cpu else 0
            # But it holds no turn while it waits for memory.
            before_waiting = turn.end if turn else None
            with self.memory.reserve(host_bytes, plan, context, on_host, elsewhere, before_waiting):
                if turn and turn.has_ended:
                    turn = self._take_turn(backend, plan, on_host, context)
                if turn and plan.has_functions:
                    turn.check_work = partial(self.limits.check_running, turn.held_seconds)
                ran = backend.run(plan, here, context, turn)
                if transfers and turn and not context.keep:
                    ran = ran[0], transfers.deliver(cast(dict[Spec, Tensor], ran[1]), context, turn)
                is_complete = True
                # The results of merged calls are copied at once to arrays that are charged.
                if context.keep or (host_bytes > _PASSING_BYTES and not context.shares):
                    for tensor in ran[1].values():
                        self.memory.charge(tensor.array, context.tenant)
            return ran
        finally:
            if turn:
                turn.end()
                turn.check_work = None
            if transfers:
                transfers.settle(on_host)
            backend.count_ended(seconds, is_complete)

    def _take_turn(
        self, backend: LocalBackend, plan: Plan, on_host: Sequence[Array], context: RunContext
    ) -> Turn:
        if backend is self.cpu:
            return self.cpu_turn(context, one_core_seconds(plan.cost))
        # Work that has given way keeps its memory on the GPU.
        fits = backend.has_room(plan, map(Tensor, on_host))
        return self._queues[backend].take(context, backend.estimator.seconds(plan), fits)
