"""The client, for asyncio.

Each method runs the blocking client's own code on a thread, so the two cannot drift apart.
Cancelling the task cancels the work on the server, as Ctrl-C does for the blocking client.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from ndwire import _client
from ndwire._deadline import ABORT, Abort
from ndwire._info import ServerInfo, Stats
from ndwire._remote.array import RemoteArray
from ndwire._remote.link import enter, leave
from ndwire._transport import DEFAULT_TIMEOUT
from ndwire.errors import Cancelled
from ndwire.wire.tensors import Array

__all__ = ["Client", "connect"]

_Result = TypeVar("_Result")

# Calls beyond this many wait their turn.
_CALLS_AT_ONCE = 64


class Client:
    """From `connect`. Its methods take the arguments of those of `ndwire.Client`."""

    def __init__(self, blocking: _client.Client) -> None:
        self._blocking = blocking
        self._threads: ThreadPoolExecutor | None = ThreadPoolExecutor(_CALLS_AT_ONCE, "ndwire-aio")

    @property
    def address(self) -> str:
        return self._blocking.address

    async def call(self, op: str, /, *inputs: Any, **named: Any) -> Any:
        return await self._run(partial(self._blocking.call, op, *inputs, **named))

    async def vjp(self, op: str, /, *inputs: Any, **named: Any) -> tuple[Array | None, ...]:
        return await self._run(partial(self._blocking.vjp, op, *inputs, **named))

    async def put(self, array: Any, device: str | None = None) -> RemoteArray:
        return await self._run(partial(self._blocking.put, array, device))

    async def get(self, *arrays: RemoteArray, timeout: float | None = None) -> Any:
        return await self._run(partial(self._blocking.get, *arrays, timeout=timeout))

    async def info(self) -> ServerInfo:
        return await self._run(self._blocking.info)

    def stats(self) -> Stats:
        return self._blocking.stats()

    async def close(self) -> None:
        threads, self._threads = self._threads, None
        if threads:
            await asyncio.to_thread(self._blocking.close)
            threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        enter(self._blocking._link)
        return self

    async def __aexit__(self, *failure: object) -> None:
        leave(self._blocking._link)
        await self.close()

    async def _run(self, task: Callable[[], _Result]) -> _Result:
        if self._threads is None:
            raise Cancelled("the client is closed")
        abort, context = Abort(), contextvars.copy_context()
        context.run(ABORT.set, abort)
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, task))
        except asyncio.CancelledError:
            abort.fire()
            raise


def connect(
    address: str | None = None, *, timeout: float = DEFAULT_TIMEOUT, shared_memory: bool = True
) -> Client:
    """As `ndwire.connect`. It does no I/O, so it is not awaited."""
    return Client(_client.connect(address, timeout=timeout, shared_memory=shared_memory))
