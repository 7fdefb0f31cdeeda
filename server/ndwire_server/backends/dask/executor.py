"""The executor of a server with `--cluster`: small work runs here, and the rest on the workers."""

import re
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ndwire.errors import error, quote, received, within
from ndwire.graph.prune import operands, prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.backend import one_core_seconds
from ndwire_server.backends.dask import segments
from ndwire_server.backends.dask.attempt import NETWORK_BYTES, eligible
from ndwire_server.backends.dask.branches import Segment, split
from ndwire_server.backends.dask.dispatch import Cluster
from ndwire_server.backends.dask.lineage import Order
from ndwire_server.backends.interface import Status, Worker
from ndwire_server.base.context import Failures, RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.tensor import Location, Tensor, Tensors
from ndwire_server.compiler.plan import Plan, costs_of, pass_on, total_cost
from ndwire_server.scheduler.executor import Executor
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.storage.blobs import Blob

# A tensor up to this size is held by the server, where small work can use it at once.
_SMALL_BYTES = 256 << 10
_KEPT = RunContext(threading.Event(), keep=True)


class ClusterExecutor(Executor):
    """`local_seconds` is the most work that stays in the server. With 0, nothing does."""

    def __init__(
        self,
        cpu: Worker,
        memory: HostMemory,
        limits: WorkLimits,
        cluster: Cluster,
        local_seconds: float,
    ) -> None:
        super().__init__(cpu, (), memory, limits)
        self.cluster = cluster
        self._members = cluster.members
        self._local_seconds = local_seconds

    @property
    def has_gpu(self) -> bool:
        return "cuda" in self._members.offered

    @property
    def concurrency(self) -> int:
        # A second unit waits at each thread, so that none idles while results travel.
        return 2 * sum(member.concurrency for member in self._members.ready.values())

    def statuses(self) -> list[Status]:
        return [*super().statuses(), *self._members.statuses()]

    def check_device(self, device: str) -> None:
        """Work for a GPU that has been there, or may be yet to come, waits for it."""
        members = self._members
        if device in ("", "cpu") or device in members.ever_offered:
            return
        if members.ready or not re.fullmatch(r"cuda(:[0-9]+)?", device):
            there = sorted({"cpu", *(member.status.device for member in members.ready.values())})
            raise error(
                "NO_SUCH_DEVICE",
                f"this cluster has no device {quote(device)}, only {', '.join(there)}",
            )

    def is_inline(self, plan: Plan, tenant: str) -> bool:
        return super().is_inline(plan, tenant) and self._stays_here(plan, {}, _KEPT)

    def is_near(self, blob: Blob) -> bool:
        return self._holds(blob.spec.nbytes) and super().is_near(blob)

    def hold(self, array: Array) -> Tensor:
        return Tensor(array) if self._holds(array.nbytes) else self.cluster.spool(array, "")

    def open(self, value: Tensor | Blob, context: RunContext) -> Tensor:
        if isinstance(value, Blob) and not self._holds(value.spec.nbytes):
            return self.cluster.adopt(value)
        return super().open(value, context)

    def on_disk(self, tensor: Tensor) -> Blob | None:
        return tensor.array.blob if tensor.location else None

    def _bring(self, location: Location, array: Any, context: RunContext) -> Array:
        return self.cluster.fetch(array.source, context)

    def run(self, plan: Plan, inputs: Tensors, context: RunContext) -> tuple[str, Tensors]:
        if self._stays_here(plan, inputs, context):
            return super().run(plan, inputs, context)
        self.limits.check(plan)
        self.check_device(context.device)
        if not context.keep:
            self.memory.require_sendable(plan.result_bytes, plan)
        failures = {} if context.failures is None else context.failures
        known = dict(inputs)
        # Every failure is recorded, and the first that matters is raised here if none may be.
        tolerant = context._replace(failures=failures)
        *waves, (last,) = self._split(plan, context) or [[Segment(plan.steps, plan.targets)]]
        device = "cpu"
        for index, wave in enumerate(waves):
            branch = partial(self._send, known, tolerant._replace(keep=True), plan, len(wave) > 1)
            with ThreadPoolExecutor(len(wave), "ndwire-branch") as threads:
                for device, results in list(threads.map(branch, wave)):  # noqa: B007
                    known |= results
            later = [segment for each in (*waves[index + 1 :], [last]) for segment in each]
            read = {v for segment in later for step in segment.steps for v in step.inputs}
            known = {v: tensor for v, tensor in known.items() if v in read or v in plan.targets}
        if last.steps or not waves:
            device, results = self._send(known, tolerant, plan, False, last)
        else:
            results = {v: known[v] for v in plan.targets if v in known}
            if not context.keep:
                for value, tensor in results.items():
                    array = self.to_host(tensor, context.also_holding(results.values()))
                    results[value] = Tensor(array)
        if context.failures is None and failures:
            made = (value for step in plan.steps for value in step.outputs)
            raise within("", next(failures[value] for value in made if value in failures))
        return device, results

    def _holds(self, size: int) -> bool:
        """Whether the server itself keeps a tensor of this size."""
        return bool(self._local_seconds) and size <= _SMALL_BYTES and self.cluster.has_room()

    def _stays_here(self, plan: Plan, inputs: Tensors, context: RunContext) -> bool:
        if not self._local_seconds or context.device not in ("", "cpu"):
            return False
        far = [tensor.array for tensor in inputs.values() if tensor.location]
        if any(not resident.blob for resident in far):
            return False
        if context.keep and not self._holds(plan.result_bytes):
            return False
        if plan.peak_bytes + sum(resident.nbytes for resident in far) > self.memory.limit // 4:
            return False
        trip = self._local_seconds + plan.result_bytes / NETWORK_BYTES
        return one_core_seconds(plan.cost) < trip

    def _split(self, plan: Plan, context: RunContext) -> list[list[Segment]]:
        members = eligible(self._members, context.device)
        if len(members) < 2 or len(plan.steps) < 2:
            return []
        best = min(members, key=lambda member: member.speed.seconds(plan.cost))
        speed = best.speed._replace(start_seconds=0)
        count = sum(member.kind == best.kind for member in members)
        seconds = list(map(speed.seconds, plan.costs))
        return split(plan.steps, seconds, plan.targets, count, NETWORK_BYTES)

    def _send(
        self, known: Tensors, context: RunContext, what: Plan, spread: bool, segment: Segment
    ) -> tuple[str, dict[Spec, Tensor]]:
        failures = context.failures
        assert failures is not None
        steps, targets = _spare_failed(segment.steps, segment.targets, failures)
        # A target that is an input stays as it is, unless moving it is the point.
        passed = {
            v: known[v] for v in targets if v in known and context.keep and not context.device
        }
        targets = [value for value in targets if value not in passed]
        if not targets:
            return "cpu", passed
        sources = [v for v in _in_order(steps, targets) if v in known]
        on_gpu = context.device.startswith("cuda")
        returned = [
            v for v in targets if not context.keep or (self._holds(v.nbytes) and not on_gpu)
        ]
        leaving = set(returned)
        kept = [value for value in targets if value not in leaving]
        inputs, held = self.cluster.operands(
            [known[value] for value in sources], bool(kept), context.tenant
        )
        order = Order(
            segments.RUN,
            segments.describe(steps, sources, kept, returned),
            inputs,
            what.cost if steps is what.steps else total_cost(costs_of(steps)),
            context.device,
            kept,
            what.peak_bytes + sum(value.nbytes for value in sources),
            spread=spread,
        )
        size = sum(value.nbytes for value in returned)
        context = context.also_holding(known.values())
        tensors, notes, device = self.cluster.perform(order, size, what, context)
        del held
        results = passed
        for value, tensor, failure in zip([*kept, *returned], tensors, notes, strict=False):
            if failure:
                failures[value] = received(*failure)
            elif tensor:
                results[value] = tensor
        return device, results


def _in_order(steps: Sequence[Step], targets: Sequence[Spec]) -> list[Spec]:
    """What the steps read, in an order that is the same for graphs of the same structure."""
    read = (value for step in steps for value in operands(step) if value)
    return list(dict.fromkeys([*read, *targets]))


def _spare_failed(
    steps: Sequence[Step], targets: Collection[Spec], failures: Failures
) -> tuple[Sequence[Step], list[Spec]]:
    """Passes failures on to what depends on them. The steps and targets that are left, in order."""
    if failures:
        spared = pass_on(steps, failures)
        targets = {value for value in targets if value not in failures}
        steps, _ = prune(spared, targets, failures)
    made = [value for step in steps for value in step.outputs if value in targets]
    return steps, list(dict.fromkeys([*made, *targets]))
