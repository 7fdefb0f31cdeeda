"""What one session holds: tensors, graphs, and the runs that will fill its promised ids."""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence, Set
from operator import attrgetter
from typing import NamedTuple, Protocol

from ndwire.errors import Error, error, quote, within
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import FIRST_RANDOM_ID, Array
from ndwire_server.base.memory import footprint
from ndwire_server.base.requests import command_timing
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.executable import Executable
from ndwire_server.sessions.profiles import Profiled
from ndwire_server.storage.lazy import LazyTensor

_FIRST_SERVER_ID = 2**63


class Slot:
    """What an id stands for: a tensor in memory or on disk, a failure, or the promise of one."""

    __slots__ = ("producer", "value", "waiters")

    def __init__(self, value: Tensor | LazyTensor | Error | None = None) -> None:
        self.value = value
        self.producer: Run | None = None
        self.waiters: list[Callable[[], None]] = []


def _tensors(slots: Iterable[Slot]) -> list[Tensor]:
    return [value for slot in slots if isinstance(value := slot.value, Tensor)]


class Program(NamedTuple):
    """A graph that a session has defined."""

    executable: Executable
    tensors: Sequence[Spec]
    """The inputs that each run gives by their ids."""
    scalars: Sequence[Spec]
    """Those that come inside each run's command."""
    packed_bytes: int | None
    """The size of its scalars when packed, if they can be."""
    unread: Set[Spec]
    """The inputs whose elements it does not need."""


class Run:
    """One run of a program, from when it is asked for until it ends."""

    profiled: Profiled | None = None

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Slot],
        scalars: dict[Spec, Tensor],
        outputs: Sequence[Slot],
        device: str,
    ) -> None:
        self.program = program
        self.scalars = scalars
        self.inputs = inputs
        """Emptied when it starts, so that each can be freed after its last use."""
        self.outputs = outputs
        self.device = device
        self.cancelled = threading.Event()
        self.timing = command_timing("Session.run")


class Stream(Protocol):
    """What a session needs of the RPC that reports its progress."""

    def wake(self) -> None:
        """Has it report the session's progress, or end if it is no longer the session's."""


class Session:
    """One client's tensors, programs and unfinished runs, kept for as long as its lease."""

    def __init__(self, tenant: str, lease_seconds: float) -> None:
        # Random, so that an id from an earlier run of the server matches nothing.
        self.id = secrets.token_hex(16)
        self.tenant = tenant
        self.opened = time.time()
        self.lease_seconds = lease_seconds
        self.expires = time.monotonic() + lease_seconds
        self.users = 0
        self.closed = False
        self.stream: Stream | None = None
        self.reader: threading.Thread | None = None
        """The thread that is part of the way through a message of commands, if one is."""
        self.received = 0
        """The number of the last command taken."""
        self.programs: dict[bytes, Program | Error] = {}
        self.calls: set[threading.Event] = set()
        """What cancels each `Call` or `Run` that is using it."""
        self.runs: set[Run] = set()
        self.lock = threading.RLock()
        """Guards commands, runs and promised slots. No kernel runs under it."""
        self._slots: dict[int, Slot] = {}
        self._loans: dict[Hashable, set[int]] = {}
        """The ids that stand for each thing that another tenant shares."""
        self._loan_of: dict[int, Hashable] = {}
        self._server_ids = itertools.count(_FIRST_SERVER_ID)
        self._last_client_id = 0

    def vacate(self, key: int) -> None:
        """Drops what an earlier try of a request left under its `handle_id`, if it has one."""
        if 0 < key < FIRST_RANDOM_ID:
            raise error("BAD_MESSAGE", f"handle_id must be 0, or at least 2^63 + 2^62: {key}")
        self.free([key])

    def hold(self, tensor: Tensor | LazyTensor, key: int = 0) -> int:
        """Keeps a tensor under a vacated id, or else one that this session has never used."""
        self.require_open()
        key = key or next(self._server_ids)
        self._slots[key] = Slot(tensor)
        return key

    def borrow(self, tensor: Tensor | LazyTensor, loan: Hashable, key: int = 0) -> int:
        """Holds a part of something that another tenant shares, until `end_loan`."""
        with self.lock:
            key = self.hold(tensor, key)
            self._loans.setdefault(loan, set()).add(key)
            self._loan_of[key] = loan
        return key

    def end_loan(self, loan: Hashable) -> None:
        """Makes the ids of what is no longer shared fail. Runs that were asked for go on."""
        if loan not in self._loans:
            return
        with self.lock:
            for key in self._loans.pop(loan, ()):
                del self._loan_of[key]
                self._slots[key] = Slot(
                    error("NO_SUCH_HANDLE", "the tensor's owner no longer shares it with you")
                )

    def promise(self, keys: Sequence[int]) -> list[Slot]:
        """Makes empty slots under ids that the client picked, which must keep rising."""
        for before, key in itertools.pairwise([self._last_client_id, *keys]):
            if not before < key < _FIRST_SERVER_ID:
                raise error("BAD_MESSAGE", f"a new id must be above {before} and below 2^63: {key}")
        slots = [Slot() for _ in keys]
        self._slots.update(zip(keys, slots, strict=True))
        self._last_client_id = keys[-1] if keys else self._last_client_id
        return slots

    def slot(self, key: int) -> Slot:
        """Returns an id's slot, or one that holds a failure if the id is unknown."""
        return self._slots.get(key) or Slot(
            error("NO_SUCH_HANDLE", f"the session holds no tensor {key}; was it freed?")
        )

    def get(self, key: int) -> Tensor | LazyTensor:
        value = self.slot(key).value
        if value is None:
            raise error("NO_SUCH_HANDLE", f"the tensor {key} is not computed yet; fetch it first")
        if isinstance(value, Error):
            raise within("", value)
        return value

    def values(self) -> list[Tensor | LazyTensor | Error | None]:
        return [slot.value for slot in list(self._slots.values())]

    def host_arrays(self) -> Iterator[Array]:
        for slot in list(self._slots.values()):
            if isinstance(slot.value, Tensor) and not slot.value.location:
                yield slot.value.array

    @property
    def tensor_count(self) -> int:
        return len(self._slots)

    def footprint(self) -> int:
        """The bytes of its tensors."""
        return footprint(_tensors(list(self._slots.values())))

    def pinned(self, waiting: Container[threading.Event]) -> list[Tensor]:
        """The tensors that stay for as long as the runs with these `cancelled` events wait.

        They are those that have an id, and the inputs of the runs that depend on the waiting ones.
        It takes no lock, since the caller holds the memory's.
        """
        # The rest of a message may be about to free any id.
        is_settled = self.reader in (None, threading.current_thread())
        slots = list(self._slots.values()) if is_settled else []
        stuck: set[Run] = set()
        for run in sorted(self.runs, key=attrgetter("timing.began")):
            inputs = run.inputs
            if run.cancelled in waiting or any(slot.producer in stuck for slot in inputs):
                stuck.add(run)
                slots += inputs
        return _tensors(slots)

    def free(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._slots.pop(key, None)
            if key in self._loan_of:
                self._return_loan(key)

    def _return_loan(self, key: int) -> None:
        with self.lock:
            if (loan := self._loan_of.pop(key, None)) is not None:
                self._loans[loan].remove(key)
                if not self._loans[loan]:
                    del self._loans[loan]

    def attach(self, stream: Stream | None) -> None:
        """Makes a stream the session's own, and wakes the previous one so that it ends."""
        before, self.stream = self.stream, stream
        if before:
            before.wake()

    def require_open(self) -> None:
        if self.closed:
            raise error("SESSION_LOST", f"the session {quote(self.id)} was closed meanwhile")

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._slots.clear()
            self.programs.clear()
            for run in self.runs:
                run.cancelled.set()
        self.attach(None)
