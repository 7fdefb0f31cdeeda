"""The backend of a server with `--cluster`. It claims all but small work, and all large tensors."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ndwire.errors import received, within
from ndwire.graph.prune import operands, prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.backend import one_core_seconds
from ndwire_server.backends.dask import items
from ndwire_server.backends.dask.attempt import NETWORK_BYTES, eligible
from ndwire_server.backends.dask.branches import Subgraph, split
from ndwire_server.backends.dask.dispatch import Cluster
from ndwire_server.backends.dask.lineage import ClusterArray, Submission, source_blobs
from ndwire_server.backends.dask.members import Members
from ndwire_server.backends.dask.task import Invocation, Task
from ndwire_server.backends.interface import Backend, Outcome, Portion, ReadHere, Status, Turn
from ndwire_server.base import logs
from ndwire_server.base.context import Failures, RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.settings import Settings
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.function import function_of_steps
from ndwire_server.compiler.plan import Plan, costs_of, pass_on, total_cost
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.storage.blobs import Blob, Blobs

# A tensor up to this size is held by the server, where small work can use it at once.
_SMALL_BYTES = 256 << 10


class DaskBackend(Backend):
    """Runs plans and jobs' units as tasks on a Dask cluster."""

    device = "the cluster"
    transfer_bytes = NETWORK_BYTES
    # A task costs the server, Dask's scheduler and a worker some milliseconds each.
    unit_seconds = 0.5

    def __init__(
        self,
        members: Members,
        blobs: Blobs,
        memory: HostMemory,
        limits: WorkLimits,
        weight_of: Callable[[str], float],
        settings: Settings,
    ) -> None:
        self._members, self._memory = members, memory
        self._limits, self._weight_of = limits, weight_of
        self._cluster = Cluster(members, blobs, memory, self, settings.worker_timeout_seconds)
        self._local_seconds = settings.local_work_seconds
        """The most work that stays in the server. With 0, nothing does."""

    @property
    def devices(self) -> Sequence[str]:
        return sorted({member.status.device for member in self._members.ready.values()})

    @property
    def outage(self) -> str:
        return self._members.outage

    @property
    def lost_gpus(self) -> int:
        return self._members.lost_gpus

    @property
    def concurrency(self) -> int:
        # A second unit waits at each thread, so that none idles while results travel.
        return 2 * sum(member.concurrency for member in self._members.ready.values())

    def offers(self, device: str) -> bool:
        """Whether it takes work for a device.

        That includes a GPU that has left or may be yet to join, whose work then waits.
        """
        members = self._members
        if device in ("", "cpu") or device in members.ever_offered:
            return True
        return not members.ready and bool(re.fullmatch(r"cuda(:[0-9]+)?", device))

    def statuses(self) -> list[Status]:
        return self._members.statuses()

    def claims(self, plan: Plan, inputs: Tensors, context: RunContext) -> bool:
        if not self._local_seconds or context.device not in ("", "cpu"):
            return True
        remote = [tensor.array for tensor in inputs.values() if tensor.location]
        if any(not array.blob for array in remote):
            return True
        if context.keep and not self._stays_on_host(plan.result_bytes):
            return True
        if plan.peak_bytes + sum(array.nbytes for array in remote) > self._memory.limit // 4:
            return True
        trip = self._local_seconds + plan.result_bytes / NETWORK_BYTES
        return one_core_seconds(plan.cost) >= trip or plan.is_open_ended

    def adopt(self, value: Array | Blob, tenant: str) -> Tensor | None:
        if isinstance(value, Blob):
            return None if self._stays_on_host(value.spec.nbytes) else self._cluster.adopt(value)
        return None if self._stays_on_host(value.nbytes) else self._cluster.spool(value, tenant)

    def blob_of(self, array: ClusterArray) -> Blob | None:
        return array.blob

    def blobs_kept_by(self, arrays: Iterable[ClusterArray]) -> set[Blob]:
        return source_blobs(array.lineage for array in arrays)

    def to_host(self, array: ClusterArray, context: RunContext) -> Array:
        return self._cluster.fetch(array.lineage, context)

    def run_portions(self, portions: Sequence[Portion], context: RunContext) -> list[list[Outcome]]:
        return items.run(self._cluster, portions, self._task(context), context)[0]

    def run_files(
        self, portions: Sequence[Portion], context: RunContext, read_here: ReadHere
    ) -> list[list[Outcome]]:
        return items.run_files(self._cluster, portions, self._task(context), context, read_here)

    def run(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> tuple[str, Tensors]:
        """Sends the plan as one task, or as waves of tasks if its heavy parts are independent."""
        failures = {} if context.failures is None else context.failures
        known = dict(inputs)
        # Every failure is recorded, and the first that matters is raised here if none may be.
        tolerant = context._replace(failures=failures)
        *waves, (last,) = self._split(plan, context) or [[Subgraph(plan.steps, plan.targets)]]
        device = "cpu"
        for index, wave in enumerate(waves):
            branch = partial(self._send, known, tolerant._replace(keep=True), plan, len(wave) > 1)
            send = logs.for_this_request(branch)
            with ThreadPoolExecutor(len(wave), "ndwire-branch") as threads:
                for device, results in list(threads.map(send, wave)):  # noqa: B007
                    known |= results
            later = [part for each in (*waves[index + 1 :], [last]) for part in each]
            read = {v for part in later for step in part.steps for v in step.inputs}
            known = {v: tensor for v, tensor in known.items() if v in read or v in plan.targets}
        if last.steps or not waves:
            device, results = self._send(known, tolerant, plan, False, last)
        else:
            results = {v: known[v] for v in plan.targets if v in known}
            for value, tensor in results.items():
                if tensor.location and not context.keep:
                    holding = context.also_holding(results.values())
                    results[value] = Tensor(self.to_host(tensor.array, holding))
        if context.failures is None and failures:
            made = (value for step in plan.steps for value in step.outputs)
            raise within("", next(failures[value] for value in made if value in failures))
        return device, results

    def _stays_on_host(self, size: int) -> bool:
        """Whether the server itself keeps a tensor of this size."""
        return bool(self._local_seconds) and size <= _SMALL_BYTES and self._cluster.has_room()

    def _task(self, context: RunContext) -> Task:
        """Makes a task with the context's tenant, device and limits, and no invocations yet."""
        return Task(
            invocations=(),
            limits=self._limits,
            tenant=context.tenant,
            weight=self._weight_of(context.tenant),
            device=context.device,
            is_job=context.is_job,
            server=self._cluster.members.tally.server,
            is_stack=context.is_stack,
            keeps_intervals=context.timing.intervals is not None,
            keeps_tally=context.timing.tally is not None,
        )

    def _split(self, plan: Plan, context: RunContext) -> list[list[Subgraph]]:
        members = eligible(self._members, context.device)
        if len(members) < 2 or len(plan.steps) < 2:
            return []
        best = min(members, key=lambda member: member.speed.seconds(plan.cost))
        speed = best.speed._replace(start_seconds=0)
        count = sum(member.kind == best.kind for member in members)
        seconds = list(map(speed.seconds, plan.costs))
        return split(plan.steps, seconds, plan.targets, count, NETWORK_BYTES)

    def _send(
        self, known: Tensors, context: RunContext, plan: Plan, spread: bool, part: Subgraph
    ) -> tuple[str, dict[Spec, Tensor]]:
        """Runs a part of the plan as one task."""
        failures = context.failures
        assert failures is not None
        steps, targets = _prune_failed(part.steps, part.targets, failures)
        # A target that is an input stays as it is, unless moving it is the point.
        stays = context.keep and not context.device
        results = {value: known[value] for value in targets if value in known and stays}
        if not (targets := [value for value in targets if value not in results]):
            return "cpu", results
        may_return = not context.device.startswith("cuda")
        kept = [
            value
            for value in targets
            if context.keep and not (may_return and self._stays_on_host(value.nbytes))
        ]
        staying = set(kept)
        returned = [value for value in targets if value not in staying]
        function, parameters = function_of_steps(steps, [*kept, *returned], plan.sizes)
        read = {value for step in steps for value in operands(step)}.union(targets)
        sources = [value for value in parameters if value in read and value in known]
        positions = {value: index for index, value in enumerate(sources)}
        invocation = Invocation(
            function=function,
            forms=tuple(value.form for value in parameters),
            operands=tuple(map(positions.get, parameters)),
        )
        tensors = [known[value] for value in sources]
        inputs, held = self._cluster.operands(tensors, context.tenant, lasting=bool(kept))
        submission = Submission(
            task=self._task(context)._replace(invocations=(invocation,), kept=len(kept)),
            inputs=inputs,
            cost=total_cost(plan.costs if steps is plan.steps else costs_of(steps)),
            kept=kept,
            memory_bytes=plan.peak_bytes + sum(value.nbytes for value in sources),
            spread=spread,
        )
        size = sum(value.nbytes for value in returned)
        reply = self._cluster.perform(submission, size, plan, context.also_holding(known.values()))
        del held
        for value, tensor, failure in zip(
            [*kept, *returned], reply.tensors, reply.notes, strict=False
        ):
            if failure:
                failures[value] = received(*failure)
            elif tensor:
                results[value] = tensor
        return reply.device, results


def _prune_failed(
    steps: Sequence[Step], targets: Collection[Spec], failures: Failures
) -> tuple[Sequence[Step], list[Spec]]:
    """Passes failures on to what depends on them. Returns the steps and targets that are left."""
    if failures:
        runnable = pass_on(steps, failures)
        targets = {value for value in targets if value not in failures}
        steps, _ = prune(runnable, targets, failures)
    made = [value for step in steps for value in step.outputs if value in targets]
    return steps, list(dict.fromkeys([*made, *targets]))
