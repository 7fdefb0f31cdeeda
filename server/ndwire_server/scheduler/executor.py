"""The one path that all work takes: check, prune, plan, place, admit, run."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ndwire.errors import error, quote
from ndwire.graph.builder import Graph
from ndwire.graph.prune import prune
from ndwire.graph.request import Request, build
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire.wire.codec import Slot
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.backend import is_tiny
from ndwire_server.backends.interface import Status, Worker, WorkerFailure
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.tensor import Location, Tensor, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.scheduler.placement import candidates, place
from ndwire_server.scheduler.prepared import PlanCache, Prepared
from ndwire_server.storage.blobs import Blob

log = logging.getLogger(__name__)


# Room for the scalars that come with a run, which no plan counts.
_SCALAR_BYTES = 4096
# Results this small that leave at once are not worth entering in the books.
_PASSING_BYTES = 1 << 14


class Outcome(NamedTuple):
    slots: list[Slot]
    name_bytes: int
    tensors: list[Tensor]
    device: str


class Executor:
    def __init__(
        self, cpu: Worker, gpus: Sequence[Worker], memory: HostMemory, limits: WorkLimits
    ) -> None:
        self.limits = limits
        self.cpu = cpu
        self.workers = [cpu, *gpus]
        self.memory = memory
        self.plans = PlanCache()

    @property
    def has_gpu(self) -> bool:
        return len(self.workers) > 1

    @property
    def concurrency(self) -> int:
        """How many of jobs' units it takes to keep the workers busy."""
        return sum(worker.concurrency for worker in self.workers)

    def statuses(self) -> list[Status]:
        return [worker.status() for worker in self.workers]

    def check_device(self, device: str) -> None:
        candidates(self.workers, device)

    def is_inline(self, plan: Plan, tenant: str) -> bool:
        """Whether the plan, given inputs on the host, is over too soon to be worth a thread."""
        return is_tiny(plan) and self.memory.fits(plan.peak_bytes + _SCALAR_BYTES, tenant)

    def is_near(self, blob: Blob) -> bool:
        """Whether `open` gives it on the host at once."""
        return blob.is_resident

    def hold(self, array: Array) -> Tensor:
        """An array that a client has sent, in the form in which a session keeps it."""
        return Tensor(array)

    def open(self, value: Tensor | Blob, context: RunContext) -> Tensor:
        return Tensor(value.load(context)) if isinstance(value, Blob) else value

    def on_disk(self, tensor: Tensor) -> Blob | None:
        """A blob that has its elements already."""
        return None

    def execute(
        self,
        request: Request,
        tensors: Mapping[Spec, Tensor | None],
        context: RunContext,
        structure: Hashable = None,
    ) -> Outcome:
        """Runs a request on its inputs. Its plan is kept under `structure`, if it has just one."""
        self.check_device(context.device)
        known = {value: tensor for value, tensor in tensors.items() if tensor}
        context = context.also_holding(known.values())

        def prepare(steps: Sequence[Step], targets: set[Spec]) -> tuple[Plan, Tensors]:
            steps, sources = prune(steps, targets, known)
            _require_elements(request, sources - known.keys())
            inputs = {value: known[value] for value in sources}
            return Plan(steps, targets, strided(inputs)), inputs

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            nonlocal structure
            structure = None
            if value not in known:
                known.update(self.run(*prepare(steps, {value}), context._replace(keep=False))[1])
            return tuple(self.to_host(known[value], context).tolist())

        graph = Graph(read_sizes)
        outputs, gradients = build(graph, request)
        plan, inputs = prepare(graph.steps, {*outputs.values(), *gradients.values()})
        values = {**tensors, **known}
        positions = {value: index for index, value in enumerate(values) if value in inputs}
        slots = [("output", name) for name in outputs] + [("gradient", name) for name in gradients]
        name_bytes = sum(len(name.encode()) for _, name in slots)
        targets = [*outputs.values(), *gradients.values()]
        prepared = Prepared(plan, positions, slots, name_bytes, targets)
        if structure:
            self.plans.offer(structure, prepared)
        return self.repeat(prepared, list(values.values()), context)

    def repeat(self, prepared: Prepared, tensors: Sequence[Any], context: RunContext) -> Outcome:
        """Runs a request that has been checked before."""
        plan, positions, slots, name_bytes, targets = prepared
        inputs = {value: tensors[index] for value, index in positions.items()}
        device, results = self.run(plan, inputs, context)
        return Outcome(slots, name_bytes, list(map(results.__getitem__, targets)), device)

    def to_host(self, tensor: Tensor, context: RunContext) -> Array:
        array: Array = tensor.array
        self.memory.require_sendable(array.nbytes, "sending the tensor")
        return self._bring(tensor.location, array, context) if tensor.location else array

    def _bring(self, location: Location, array: Any, context: RunContext) -> Array:
        assert isinstance(location, Worker)
        with self.memory.reserve(array.nbytes, f"a copy of a tensor on {location.device}", context):
            try:
                copy = location.to_host(array, context.cancelled)
            except WorkerFailure as failure:
                raise error(failure.reason, str(failure)) from None
            self.memory.charge(copy, context.tenant)
        return copy

    def run(self, plan: Plan, inputs: Tensors, context: RunContext) -> tuple[str, Tensors]:
        """Places, admits and runs a plan. Returns the device that it ran on, and its results."""
        self.limits.check(plan)
        device, keep = context.device, context.keep
        sent = 0 if keep else plan.result_bytes
        self.memory.require_sendable(sent, plan)
        worker = self.cpu
        if device or self.has_gpu:
            worker = place(candidates(self.workers, device), self.cpu, plan, inputs, keep)
        if worker is not self.cpu and plan.cpu_only:
            worker.count_fallback()
        elif worker is not self.cpu:
            try:
                return worker.device, self._run_on(worker, plan, inputs, sent, context)
            except WorkerFailure as failure:
                if device:
                    raise error(failure.reason, str(failure)) from None
                log.warning("%s; running the work on the CPU instead", str(failure))
                worker.count_fallback()
        return "cpu", self._run_on(self.cpu, plan, inputs, plan.peak_bytes, context)

    def _run_on(
        self, worker: Worker, plan: Plan, inputs: Tensors, host_bytes: int, context: RunContext
    ) -> Tensors:
        here, on_host = dict(inputs), []
        for value, tensor in inputs.items():
            if tensor.location and tensor.location is not worker:
                tensor = here[value] = Tensor(self.to_host(tensor, context))
                context = context.also_holding([tensor])
            if not tensor.location:
                on_host.append(tensor.array)
        # Inputs that came in the request are not counted yet, and a result may be a view of one.
        host_bytes += self.memory.uncharged_bytes(on_host)
        if plan.leaner and worker is self.cpu and not self.memory.fits(host_bytes, context.tenant):
            host_bytes, plan = host_bytes - plan.peak_bytes + plan.leaner.peak_bytes, plan.leaner
        elsewhere = plan.result_bytes if context.keep and worker is not self.cpu else 0
        with self.memory.reserve(host_bytes, plan, context, on_host, elsewhere):
            results = worker.perform(plan, here, context)
            if context.keep or host_bytes > _PASSING_BYTES:
                for tensor in results.values():
                    self.memory.charge(tensor.array, context.tenant)
        return results


def strided(inputs: Tensors) -> frozenset[Spec]:
    """The values whose arrays are not row-major."""
    return frozenset(v for v, tensor in inputs.items() if not tensor.array.flags.c_contiguous)


def _require_elements(request: Request, missing: set[Spec]) -> None:
    if missing:
        names = [name for name, value in request.inputs.items() if value in missing]
        what = f"the input {quote(names[0])}" if names else "a cotangent"
        raise invalid(f"{what} is only a spec, but its elements are needed")
