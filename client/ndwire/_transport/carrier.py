"""The interface of a carrier, which is one way of getting an RPC to the server.

There are three: a lane on a socket, a lane in a tunnel, and plain gRPC.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ndwire._deadline import Deadline
from ndwire.wire.headers import Headers
from ndwire.wire.pipes import Broken
from ndwire.wire.tensors import Array

Progress: TypeAlias = Callable[[int], None]
"""A callback that gets the size in bytes of each piece of a tensor as it is transferred."""


class Refused(Broken):
    """The server does not take this kind of carrier, so it never saw the request."""


@dataclass(slots=True)
class Rpc:
    """One RPC to make: its method's name, its serialised request and its deadline."""

    method: str
    request: bytes
    """The request, or the first message of a streaming one."""
    deadline: Deadline
    is_repeat: bool = False
    """Whether the server may have seen an earlier try."""
    headers: Headers | None = None


class Duplex(ABC):
    """An RPC that stays open, with messages going both ways."""

    @abstractmethod
    def send(self, message: bytes) -> None:
        """Sends a request without waiting. One thread may call it at a time."""

    @abstractmethod
    def responses(self) -> Generator[bytes | None, None, None]:
        """Yields the responses until the RPC ends, and raises its failure.

        It yields None while it is paused for `read_directly`. The caller should then wake any
        waiting threads, so that they can call `resume_reading`.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Ends the RPC. It takes no lock of ours, so a finalizer may call it."""

    def read_directly(self, on_response: Callable[[bytes], None]) -> bool:
        """Tries to read one response on the calling thread, which saves a thread switch.

        If one comes soon, it goes to `on_response`, the thread in `responses` pauses for a while,
        and the result is True. After False, that thread is the one that reads.
        """
        return False

    def resume_reading(self) -> None:
        """Ends the pause of the thread in `responses`."""
        return


class Carrier(ABC):
    """Carries one RPC at a time. A method raises `Broken` to have the next carrier tried."""

    @abstractmethod
    def unary(self, rpc: Rpc) -> bytes:
        """Sends the request, and returns the only response."""

    @abstractmethod
    def upload(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        """Sends the array's elements after the first request, and returns the only response."""

    @abstractmethod
    def download(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        """Receives elements into the array, and returns the response that came before them."""

    @abstractmethod
    def stream(self, rpc: Rpc, read: Callable[[Iterator[bytes]], object]) -> None:
        """Sends the request, and has `read` take the responses as they come."""

    @abstractmethod
    def open_duplex(self, rpc: Rpc) -> Duplex:
        """Starts an RPC that stays open."""


class CarrierProvider(ABC):
    """Opens, pools and hands out carriers of one kind."""

    @abstractmethod
    def acquire(self, rpc: Rpc) -> Carrier | None:
        """Returns a carrier for the RPC, or None if the next provider should be asked."""

    @abstractmethod
    def close(self) -> None:
        """Cancels the RPCs on its carriers, and gives out no more."""
