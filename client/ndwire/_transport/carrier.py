"""The interface that each way of carrying an RPC has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias

from ndwire._deadline import Deadline
from ndwire.wire.pipes import Broken
from ndwire.wire.tensors import Array

Progress: TypeAlias = Callable[[int], None]
"""Is told the size of each piece of a tensor that has been moved."""


class Refused(Broken):
    """The server never saw the request, since it does not take this kind of carrier."""


@dataclass(slots=True)
class Rpc:
    method: str
    request: bytes
    """Its first message."""
    deadline: Deadline
    is_repeat: bool = False
    """Whether the server may have seen an earlier try."""


class Duplex(ABC):
    """An RPC that stays open, with messages going both ways."""

    @abstractmethod
    def send(self, message: bytes) -> None:
        """Sends a request without waiting. One thread may call it at a time."""

    @abstractmethod
    def responses(self) -> Generator[bytes | None, None, None]:
        """Yields the responses until the RPC ends, and raises its failure.

        None says that it has paused for `read_directly`, so that waiters can `resume_reading`.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Ends the RPC. It takes no lock of ours, so a finalizer may call it."""

    def read_directly(self, on_response: Callable[[bytes], None]) -> bool:
        """Hands `on_response` a response on this thread, if one comes soon, which saves a hand-off.

        The thread in `responses` then stands aside for a while. After False, it is reading.
        """
        return False

    def resume_reading(self) -> None:
        """Has the thread in `responses` go on reading."""
        return


class Carrier(ABC):
    """A way to the server for one RPC. Its methods raise `Broken` to ask for the next carrier."""

    @abstractmethod
    def unary(self, rpc: Rpc) -> bytes:
        """Returns the only response."""

    @abstractmethod
    def upload(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        """Sends the array's elements after the first request, and returns the only response."""

    @abstractmethod
    def download(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        """Fills the array, and returns the response that came before its elements."""

    @abstractmethod
    def open_duplex(self, rpc: Rpc) -> Duplex: ...


class CarrierProvider(ABC):
    @abstractmethod
    def acquire(self, rpc: Rpc) -> Carrier | None:
        """A carrier that suits the RPC, if there is one to be had."""

    @abstractmethod
    def close(self) -> None:
        """Cancels the RPCs on its carriers, and gives out no more."""
