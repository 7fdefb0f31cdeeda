"""How each tensor on the cluster can be had again, if Dask cannot bring it back by itself.

Dask recomputes a task's result, but not data that was scattered, nor anything after its scheduler
restarts. So the server remembers the spooled tensors and the tasks that each value came from.
"""

import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndwire.ops.record import Cost
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.backends.dask.task import Task
from ndwire_server.storage.blobs import Blob


class FutureRef(NamedTuple):
    """A `TaskPayload` on the cluster, whose first tensor is the value."""

    future: Any
    address: str
    """Where it was put or made. Dask may have moved it since."""
    needs: frozenset[str] = frozenset()
    """The devices and workers without which Dask could not compute it again."""


class Replica:
    """Holds a value's copy on the cluster, if it has one. Dask frees the copy when this goes."""

    def __init__(self) -> None:
        self.copy: FutureRef | None = None
        self.lock = threading.Lock()


@dataclass(eq=False)
class Submission:
    """A task with its inputs, as the server keeps it so that it can be run again."""

    task: Task
    inputs: Sequence["Lineage | bytes"]
    """An input that is bytes is a `Tensor` message."""
    cost: Cost
    kept: Sequence[Spec] = ()
    """The first of its results, which stay on the cluster."""
    memory_bytes: int = 0
    """About what it needs of a worker."""
    spread: bool = False
    """It goes to the least busy worker. Dask would consider only those that hold its inputs, and
    does not count jobs' tasks as load."""
    mounts: frozenset[str] = frozenset()
    """Those that its worker should have."""
    replicas: Sequence[weakref.ref[Replica]] = ()

    @property
    def lineages(self) -> list["Lineage"]:
        return [each for each in self.inputs if isinstance(each, Lineage)]

    @property
    def parents(self) -> set["Submission"]:
        return {
            each.origin.submission for each in self.lineages if isinstance(each.origin, TaskOutput)
        }

    def ancestry(self) -> set["Submission"]:
        """The tasks that losing everything would run again, and that the scheduler remembers."""
        found, stack = {self}, [self]
        while stack:
            new = stack.pop().parents - found
            found |= new
            stack += new
        return found


def retained_bytes(submissions: Collection[Submission]) -> int:
    """The bytes that are kept only for the sake of running these again."""
    inputs = [each for submission in submissions for each in submission.inputs]
    spooled = {x for x in inputs if isinstance(x, Lineage) and isinstance(x.origin, Blob)}
    inline = sum(len(each) for each in inputs if isinstance(each, bytes))
    return inline + sum(lineage.spec.nbytes for lineage in spooled if not lineage.replica())


class TaskOutput(NamedTuple):
    """The origin of a computed value: a task, and a position among its kept results."""

    submission: Submission
    position: int


class Lineage:
    """A value's origin, which outlives the value while others descend from it."""

    def __init__(self, spec: Spec, origin: Blob | Array | TaskOutput, replica: Replica) -> None:
        self.spec = spec
        self.origin = origin
        self.replica = weakref.ref(replica)
        self.on_gpu = False


def source_blobs(lineages: Iterable[Lineage]) -> set[Blob]:
    """The blobs from which these values would be made again."""
    stack, found, seen = list(lineages), set[Blob](), set[Submission]()
    while stack:
        origin = stack.pop().origin
        if isinstance(origin, Blob):
            found.add(origin)
        elif isinstance(origin, TaskOutput) and origin.submission not in seen:
            seen.add(origin.submission)
            stack += origin.submission.lineages
    return found


class ClusterArray:
    """What stands for the array in a `Tensor` whose location is the cluster."""

    flags = np.empty(0).flags
    """A node plans for the real layout."""

    def __init__(
        self, spec: Spec, origin: Blob | Array | TaskOutput, replica: Replica | None = None
    ) -> None:
        self.dtype, self.shape, self.nbytes = spec.dtype, spec.shape, spec.nbytes
        self.replica = replica or Replica()
        self.lineage = Lineage(spec, origin, self.replica)

    @property
    def blob(self) -> Blob | None:
        origin = self.lineage.origin
        return origin if isinstance(origin, Blob) else None
