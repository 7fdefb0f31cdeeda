"""The one path that all work takes: check, prune, plan, place, admit, run."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from ndwire.errors import error, quote
from ndwire.graph.builder import Graph
from ndwire.graph.prune import prune
from ndwire.graph.request import Request, build
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire.wire.tensors import Array
from ndwire_server.runtime.limits import WorkLimits
from ndwire_server.runtime.placement import candidates, place
from ndwire_server.store.blobs import Blob
from ndwire_server.workers.cpu import is_tiny
from ndwire_server.workers.host_memory import HostMemory
from ndwire_server.workers.interface import Status, Tensor, Tensors, Terms, Worker, WorkerFailure
from ndwire_server.workers.plan import Plan

log = logging.getLogger(__name__)


# Room for the scalars that come with a run, which no plan counts.
_SCALAR_BYTES = 4096


class Outcome(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    device: str


class Executor:
    def __init__(
        self, cpu: Worker, gpus: Sequence[Worker], memory: HostMemory, limits: WorkLimits
    ) -> None:
        self.limits = limits
        self.cpu = cpu
        self.workers = [cpu, *gpus]
        self.memory = memory

    @property
    def has_gpu(self) -> bool:
        return len(self.workers) > 1

    @property
    def lanes(self) -> int:
        """How many of jobs' units it takes to keep the workers busy."""
        return sum(worker.lanes for worker in self.workers)

    def statuses(self) -> list[Status]:
        return [worker.status() for worker in self.workers]

    def check_device(self, device: str) -> None:
        candidates(self.workers, device)

    def is_inline(self, plan: Plan, owner: str) -> bool:
        """Whether the plan, given inputs on the host, is over too soon to be worth a thread."""
        return is_tiny(plan) and self.memory.fits(plan.peak_bytes + _SCALAR_BYTES, owner)

    def is_near(self, blob: Blob) -> bool:
        """Whether `open` gives it on the host at once."""
        return blob.is_resident

    def hold(self, array: Array) -> Tensor:
        """An array that a client has sent, in the form in which a session keeps it."""
        return Tensor(array)

    def open(self, value: Tensor | Blob, terms: Terms) -> Tensor:
        return Tensor(value.load(terms)) if isinstance(value, Blob) else value

    def on_disk(self, tensor: Tensor) -> Blob | None:
        """A blob that has its elements already."""
        return None

    def execute(self, request: Request, tensors: Tensors, terms: Terms) -> Outcome:
        """Runs a request on its inputs."""
        self.check_device(terms.device)
        known = dict(tensors)

        def compute(steps: Sequence[Step], targets: set[Spec], keep: bool) -> str:
            steps, sources = prune(steps, targets, known)
            _require_elements(request, sources - known.keys())
            inputs = {value: known[value] for value in sources}
            plan = Plan(steps, targets, strided(inputs))
            device, results = self.run(plan, inputs, terms._replace(keep=keep))
            known.update(results)
            return device

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            if value not in known:
                compute(steps, {value}, keep=False)
            return tuple(self.to_host(known[value], terms).tolist())

        graph = Graph(read_sizes)
        outputs, gradients = build(graph, request)
        device = compute(graph.steps, {*outputs.values(), *gradients.values()}, terms.keep)
        return Outcome(
            {name: known[value] for name, value in outputs.items()},
            {name: known[value] for name, value in gradients.items()},
            device,
        )

    def to_host(self, tensor: Tensor, terms: Terms) -> Array:
        cancelled = terms.cancelled
        array: Array = tensor.array
        self.memory.require_sendable(array.nbytes, "sending the tensor")
        if tensor.home:
            what = f"a copy of a tensor on {tensor.home.device}"
            with self.memory.reserve(array.nbytes, what, terms):
                try:
                    array = tensor.home.to_host(array, cancelled)
                except WorkerFailure as failure:
                    raise error(failure.reason, str(failure)) from None
                self.memory.charge(array, terms.owner)
        return array

    def run(self, plan: Plan, inputs: Tensors, terms: Terms) -> tuple[str, Tensors]:
        """Places, admits and runs a plan. Returns the device that it ran on, and its results."""
        self.limits.check(plan)
        device, keep = terms.device, terms.keep
        sent = 0 if keep else plan.result_bytes
        self.memory.require_sendable(sent, plan)
        worker = place(candidates(self.workers, device), self.cpu, plan, inputs, keep)
        if worker is not self.cpu and plan.cpu_only:
            worker.count_fallback()
        elif worker is not self.cpu:
            try:
                return worker.device, self._run_on(worker, plan, inputs, sent, terms)
            except WorkerFailure as failure:
                if device:
                    raise error(failure.reason, str(failure)) from None
                log.warning("%s; running the work on the CPU instead", str(failure))
                worker.count_fallback()
        return "cpu", self._run_on(self.cpu, plan, inputs, plan.peak_bytes, terms)

    def _run_on(
        self, worker: Worker, plan: Plan, inputs: Tensors, host_bytes: int, terms: Terms
    ) -> Tensors:
        inputs = {
            value: tensor if tensor.home in (None, worker) else Tensor(self.to_host(tensor, terms))
            for value, tensor in inputs.items()
        }
        on_host = [tensor.array for tensor in inputs.values() if not tensor.home]
        # Inputs that came in the request are not counted yet, and a result may be a view of one.
        host_bytes += self.memory.uncharged_bytes(on_host)
        elsewhere = plan.result_bytes if terms.keep and worker is not self.cpu else 0
        with (
            self.memory.reserve(host_bytes, plan, terms, on_host, elsewhere),
            worker.busy(worker.speed.seconds(plan.cost)),
        ):
            results = worker.run(plan, inputs, terms)
            for tensor in results.values():
                self.memory.charge(tensor.array, terms.owner)
        return results


def strided(inputs: Tensors) -> frozenset[Spec]:
    """The values whose arrays are not row-major."""
    return frozenset(v for v, tensor in inputs.items() if not tensor.array.flags.c_contiguous)


def _require_elements(request: Request, missing: set[Spec]) -> None:
    if missing:
        names = [name for name, value in request.inputs.items() if value in missing]
        what = f"the input {quote(names[0])}" if names else "a cotangent"
        raise invalid(f"{what} is only a spec, but its elements are needed")
