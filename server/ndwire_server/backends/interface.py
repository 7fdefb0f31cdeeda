"""What the scheduler knows of a backend: the CPU, a GPU or a cluster."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from ndwire.errors import Error
from ndwire.wire.tensors import Array
from ndwire_server.backends.speeds import Estimator, Speed
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Location, Tensor, Tensors
from ndwire_server.compiler.executable import Executable
from ndwire_server.compiler.plan import Plan
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.file_input import FileInput


class BackendFailure(Exception):
    """The backend could not finish, for a reason of its own. Another one might."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Status(NamedTuple):
    """A worker's state, as the fields of a `WorkerInfo` message."""

    name: str
    device: str
    description: str
    fault: str = ""
    memory_limit_bytes: int = 0
    memory_used_bytes: int = 0
    active: int = 0
    completed: int = 0
    cpu_fallbacks: int = 0
    memory_cached_bytes: int = 0


class Portion(NamedTuple):
    """Some of a job's items that share an executable."""

    executable: Executable
    """It is for one item."""
    inputs: Sequence[Array | Blob | FileInput]
    """Those in files are read by `scheduler/reading.py`, on the server or on a worker."""
    stacked: tuple[int, ...]
    """The positions of the inputs that have a row for each item. All items share the others."""
    rows: range

    def only(self, rows: range) -> "Portion":
        """Gives a portion whose inputs have only those rows, which then count from 0."""
        inputs = list(self.inputs)
        for position in self.stacked:
            if isinstance(value := inputs[position], FileInput):
                inputs[position] = value.take(rows)
            else:
                inputs[position] = cast(Array, value)[rows.start : rows.stop]
        return self._replace(inputs=inputs, rows=range(len(rows)))


class Outcome(NamedTuple):
    """What came of some of a portion's rows."""

    rows: range
    result: Sequence[Array] | Error
    """Each output with a first axis for the rows, or their failure."""


ReadHere: TypeAlias = Callable[[Sequence[Portion], int], list[list[Outcome]]]
"""Has the server read portions' files, in loads of up to so many bytes, and run each load."""


class Turn(ABC):
    """One thread's right to use a core or a GPU, which the scheduler may want back."""

    must_yield = False
    """Other work is waiting for this one to call `give_way`."""
    has_ended = False
    check_work: Callable[[], None] | None = None
    """For work that may never end, this raises once it has had its turn for too long."""

    @abstractmethod
    def held_seconds(self) -> float:
        """How long it has had its slot, without the time that it has waited."""

    @abstractmethod
    def give_way(self) -> None:
        """Lets that work go first, and returns when it is this thread's turn again."""

    @abstractmethod
    def borrow(self, most: int) -> list["Turn"]:
        """Takes up to that many more turns for the same work, without waiting."""

    @abstractmethod
    def end(self) -> None:
        """Gives the turn back. A second call does nothing."""


class Backend(Location, ABC):
    """A place where plans run, and where their results may stay."""

    slots = 0
    """How many turns it has at once. With 0 it queues its own work, and reserves its own memory."""
    may_overcommit = False
    """Whether work may start while the work that it displaces has yet to give way."""
    fault = ""
    """Why it takes no work, once it has failed."""
    unit_seconds = 0.05
    """About how much of a job's work should be handed over at a time."""

    @property
    @abstractmethod
    def devices(self) -> Sequence[str]:
        """The names of the devices that it has now."""

    @property
    def outage(self) -> str:
        """Why whatever hands out its work cannot be reached, while it cannot."""
        return ""

    @property
    def lost_gpus(self) -> int:
        """How many of its GPUs have gone with a worker that died, and are not replaced."""
        return 0

    @property
    def concurrency(self) -> int:
        """How many of a job's units it takes to keep it busy."""
        return self.slots

    def offers(self, device: str) -> bool:
        """Whether work that is pinned to that device, or to none, may run on it."""
        return any(device in ("", name, name.partition(":")[0]) for name in self.devices)

    @abstractmethod
    def statuses(self) -> list[Status]:
        """One for each of its workers."""

    @abstractmethod
    def run(
        self, plan: Plan, inputs: Tensors, context: RunContext, turn: Turn | None
    ) -> tuple[str, Tensors]:
        """Computes the plan's targets. Returns the device that did so, and the tensors.

        It has no turn if it has no slots, or if the plan is too short to need one.
        """

    @abstractmethod
    def to_host(self, array: Any, context: RunContext) -> Array:
        """Brings one of its arrays into host memory."""

    def claims(self, plan: Plan, inputs: Tensors, context: RunContext) -> bool:
        """Whether the plan must run on it, whatever the server's own devices could do."""
        return False

    def adopt(self, value: Array | Blob, tenant: str) -> Tensor | None:
        """Takes a tensor that a session is to hold, or returns None to leave it on the host."""
        return None

    def blob_of(self, array: Any) -> Blob | None:
        """A blob that already has the elements of one of its arrays."""
        return None

    def blobs_kept_by(self, arrays: Iterable[Any]) -> set[Blob]:
        """The blobs that stay on the disk for as long as these arrays of its own do."""
        return set()

    def run_portions(
        self, portions: Sequence[Portion], context: RunContext
    ) -> list[list[Outcome]] | None:
        """Runs a job's unit as a whole, or returns None to have its plans placed one by one."""
        return None

    def run_files(
        self, portions: Sequence[Portion], context: RunContext, read_here: ReadHere
    ) -> list[list[Outcome]] | None:
        """Runs a unit that has inputs in files, or returns None to have the server read them."""
        return None

    def close(self) -> None:
        """Lets go of its hardware or its connections."""
        return


class LocalBackend(Backend):
    """One of this machine's devices, which the scheduler queues for and places work on."""

    def __init__(self, device: str, description: str, speed: Speed, memory_limit: int) -> None:
        self.device = device
        self.description = description
        self.estimator = Estimator(speed)
        self.transfer_bytes = speed.transfer_bytes
        self.memory_limit = memory_limit
        self.active = 0
        """The plans that are queued or running."""
        self.backlog_seconds = 0.0
        """Their estimated time."""
        self._completed = self._cpu_fallbacks = 0
        self._counters = threading.Lock()

    @property
    def devices(self) -> Sequence[str]:
        return (self.device,)

    @abstractmethod
    def memory_used(self) -> int:
        """The bytes that it could not free for other work."""

    def memory_cached(self) -> int:
        """The bytes of the device copies that it would evict for other work."""
        return 0

    def set_speed(self, measured: Speed) -> None:
        self.estimator.measured = measured
        self.transfer_bytes = measured.transfer_bytes

    def has_room(self, plan: Plan, arriving: Iterable[Tensor]) -> bool:
        """Whether the plan fits just now, with those of its inputs that are elsewhere."""
        peak = plan.peak_bytes if self.estimator.nominal.widens else plan.unwidened_peak_bytes
        needed = peak + sum(tensor.array.nbytes for tensor in arriving)
        return bool(needed <= self.memory_limit - self.memory_used())

    def share_to_send(self, tensor: Tensor) -> float:
        """The part of the transfer of a tensor from elsewhere that one run is charged for."""
        return 1.0

    def statuses(self) -> list[Status]:
        status = Status(
            name=f"local/{self.device}",
            device=self.device,
            description=self.description,
            fault=self.fault,
            memory_limit_bytes=self.memory_limit,
            memory_used_bytes=self.memory_used(),
            active=self.active,
            completed=self._completed,
            cpu_fallbacks=self._cpu_fallbacks,
            memory_cached_bytes=self.memory_cached(),
        )
        return [status]

    def count_queued(self, seconds: float) -> None:
        with self._counters:
            self.active += 1
            self.backlog_seconds += seconds

    def count_ended(self, seconds: float, is_complete: bool) -> None:
        with self._counters:
            self.active -= 1
            self._completed += is_complete
            self.backlog_seconds = self.backlog_seconds - seconds if self.active else 0.0

    def count_fallback(self) -> None:
        with self._counters:
            self._cpu_fallbacks += 1
