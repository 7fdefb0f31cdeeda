"""The one path that all work takes: check, prune, plan, place, admit, run."""

import logging
from collections.abc import Sequence
from threading import Event
from typing import NamedTuple

from ndwire.errors import error, quote
from ndwire.graph.builder import Graph
from ndwire.graph.prune import prune
from ndwire.graph.request import Request, build
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire.wire.tensors import Array
from ndwire_server.runtime.placement import candidates, place
from ndwire_server.workers.host_memory import HostMemory
from ndwire_server.workers.interface import Tensor, Tensors, Terms, Worker, WorkerFailure
from ndwire_server.workers.plan import Plan

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    device: str


class Executor:
    def __init__(self, cpu: Worker, gpus: Sequence[Worker], memory: HostMemory) -> None:
        self.cpu = cpu
        self.workers = [cpu, *gpus]
        self.memory = memory

    def execute(self, request: Request, tensors: Tensors, terms: Terms) -> Outcome:
        """Runs a request on its inputs."""
        candidates(self.workers, terms.device)
        known = dict(tensors)

        def compute(steps: Sequence[Step], targets: set[Spec], keep: bool) -> Worker:
            steps, sources = prune(steps, targets, known)
            _require_elements(request, sources - known.keys())
            inputs = {value: known[value] for value in sources}
            plan = Plan(steps, targets, strided(inputs))
            worker, results = self.run(plan, inputs, terms._replace(keep=keep))
            known.update(results)
            return worker

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            if value not in known:
                compute(steps, {value}, keep=False)
            return tuple(self.to_host(known[value], terms.cancelled).tolist())

        graph = Graph(read_sizes)
        outputs, gradients = build(graph, request)
        worker = compute(graph.steps, {*outputs.values(), *gradients.values()}, terms.keep)
        return Outcome(
            {name: known[value] for name, value in outputs.items()},
            {name: known[value] for name, value in gradients.items()},
            worker.device,
        )

    def to_host(self, tensor: Tensor, cancelled: Event) -> Array:
        array: Array = tensor.array
        self.memory.require_sendable(array.nbytes, "sending the tensor")
        if tensor.home:
            what = f"a copy of a tensor on {tensor.home.device}"
            with self.memory.reserve(array.nbytes, what, cancelled):
                try:
                    array = tensor.home.to_host(array, cancelled)
                except WorkerFailure as failure:
                    raise error(failure.reason, str(failure)) from None
                self.memory.charge(array)
        return array

    def run(self, plan: Plan, inputs: Tensors, terms: Terms) -> tuple[Worker, Tensors]:
        """Places, admits and runs a plan."""
        device, keep = terms.device, terms.keep
        sent = 0 if keep else sum(value.nbytes for value in plan.targets)
        self.memory.require_sendable(sent, plan)
        worker = place(candidates(self.workers, device), self.cpu, plan, inputs, keep)
        if worker is not self.cpu and plan.cpu_only:
            worker.count_fallback()
        elif worker is not self.cpu:
            try:
                return worker, self._run_on(worker, plan, inputs, sent, terms)
            except WorkerFailure as failure:
                if device:
                    raise error(failure.reason, str(failure)) from None
                log.warning("%s; running the work on the CPU instead", str(failure))
                worker.count_fallback()
        return self.cpu, self._run_on(self.cpu, plan, inputs, plan.peak_bytes, terms)

    def _run_on(
        self, worker: Worker, plan: Plan, inputs: Tensors, host_bytes: int, terms: Terms
    ) -> Tensors:
        cancelled = terms.cancelled
        inputs = {
            value: tensor
            if tensor.home in (None, worker)
            else Tensor(self.to_host(tensor, cancelled))
            for value, tensor in inputs.items()
        }
        on_host = [tensor.array for tensor in inputs.values() if not tensor.home]
        # Inputs that came in the request are not counted yet, and a result may be a view of one.
        host_bytes += self.memory.uncharged_bytes(on_host)
        with (
            self.memory.reserve(host_bytes, plan, cancelled, on_host),
            worker.busy(worker.speed.seconds(plan.cost)),
        ):
            results = worker.run(plan, inputs, terms)
            for tensor in results.values():
                if not tensor.home:
                    self.memory.charge(tensor.array)
        return results


def strided(inputs: Tensors) -> frozenset[Spec]:
    """The values whose arrays are not row-major."""
    return frozenset(v for v, tensor in inputs.items() if not tensor.array.flags.c_contiguous)


def _require_elements(request: Request, missing: set[Spec]) -> None:
    if missing:
        names = [name for name, value in request.inputs.items() if value in missing]
        what = f"the input {quote(names[0])}" if names else "a cotangent"
        raise invalid(f"{what} is only a spec, but its elements are needed")
