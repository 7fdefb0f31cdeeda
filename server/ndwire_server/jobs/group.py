"""A job's graph as a function, and a group of items that run it on inputs of one form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ndwire.errors import error
from ndwire.graph.function import Signature
from ndwire.ops.itemwise import runs_by_item
from ndwire.v1 import job_pb2
from ndwire_server.backends.cpu.backend import one_core_seconds
from ndwire_server.backends.interface import Portion
from ndwire_server.compiler.executable import compile
from ndwire_server.compiler.function import Function
from ndwire_server.jobs.batch import Input, description_bytes
from ndwire_server.scheduler.batching import UNIT_RESULT_BYTES
from ndwire_server.storage.file_input import FileInput

# A unit ends once it has this much memory, or its time or its results' size. So a cancel is soon
# obeyed, other jobs soon run, and the results fit in one reply.
_UNIT_PEAK_BYTES = 64 << 20
# The most items in a unit if they have loops of unknown length, whose estimates say little.
_OPEN_ENDED_ITEMS = 32
# What the server spends on each run of a plan, and on each group.
_RUN_SECONDS = 1e-4
# What it spends on each size that elements decide, after which it checks and plans anew.
_STAGE_SECONDS = 5e-4
GROUP_SECONDS = 2e-4


class JobFunction(NamedTuple):
    """A `JobGraph` message, translated. It takes an item's inputs, and then the shared ones."""

    function: Function
    shared: Mapping[str, str]
    """The job's name for each shared input, by the function's."""
    description: job_pb2.JobGraph
    """The outputs and their layout, which go back with the results."""
    description_bytes: int

    @classmethod
    def of(cls, graph: job_pb2.JobGraph) -> "JobFunction":
        own = list(graph.item_inputs)
        shared = {
            name: held for name, held in sorted(graph.shared_inputs.items()) if name not in own
        }
        return cls(
            function=Function.of(graph.graph, Signature((*own, *shared), tuple(graph.outputs))),
            shared=shared,
            description=job_pb2.JobGraph(outputs=graph.outputs, layout=graph.layout),
            description_bytes=description_bytes(graph),
        )


class Group:
    """Items whose inputs are of one form. If `is_stacked`, each input has a row for each item."""

    def __init__(
        self, job: JobFunction, inputs: Sequence[Input], shared: Sequence[Input], is_stacked: bool
    ) -> None:
        if len(inputs) != (takes := len(job.function.signature.inputs) - len(shared)):
            raise error(
                "BAD_ARGUMENT", f"the item has {len(inputs)} inputs, but its graph takes {takes}"
            )
        self.job = job
        self._item_bytes = sum(each.spec.nbytes for each in inputs)
        self.files = [each.value for each in inputs if isinstance(each.value, FileInput)]
        self._values = [each.value for each in (*inputs, *shared)]
        self._stacked = tuple(range(len(inputs))) if is_stacked else ()
        forms = tuple([each.spec.form for each in (*inputs, *shared)])
        self._executable = compile(job.function, forms)

    def portion(self, rows: range) -> Portion:
        return Portion(
            executable=self._executable, inputs=self._values, stacked=self._stacked, rows=rows
        )

    def share(self, unit_seconds: float, read_seconds: float) -> float:
        """The part of a unit that one of its items takes, with that long to read its files."""
        executable = self._executable
        if not (found := (executable.plan, 0) if executable.plan else executable.largest):
            return 1.0
        plan, stages = found
        stacks = self._executable.can_stack(self._stacked)
        cost, peak_bytes = plan.cost, plan.peak_bytes
        if stacks and (pair := self._executable.stacked(self._stacked, 2).plan):
            # A stack starts each kernel once, unless that runs by item. It may need indices too.
            steps = zip(pair.steps, pair.costs, strict=True)
            launches = sum(each.launches for step, each in steps if runs_by_item(step))
            cost = cost._replace(launches=launches / 2)
            peak_bytes = max(peak_bytes, pair.peak_bytes // 2)
        seconds = one_core_seconds(cost) + read_seconds + _STAGE_SECONDS * stages
        # Items in files are read and computed a load at a time, which bounds their memory.
        held_bytes = 0 if self.files else peak_bytes + self._item_bytes
        outputs = executable.outputs or plan.targets
        result_bytes = sum(spec.nbytes + 64 * (not stacks) for spec in outputs)
        return max(
            (seconds + _RUN_SECONDS * (not stacks)) / unit_seconds,
            held_bytes / _UNIT_PEAK_BYTES,
            result_bytes / UNIT_RESULT_BYTES,
            plan.is_open_ended / _OPEN_ENDED_ITEMS,
        )
