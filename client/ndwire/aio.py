"""The client, for asyncio.

Each method runs the blocking client's own code on a thread, so the two cannot drift apart.
Cancelling the task cancels the work on the server, as Ctrl-C does for the blocking client.
"""

import asyncio
import builtins
import contextvars
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from ndwire import _client
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import pop_default, push_default
from ndwire._arrays.labels import caller
from ndwire._deadline import ABORT, AbortSignal
from ndwire._functions import functions, published
from ndwire._functions.info import FunctionInfo
from ndwire._info import ServerInfo, Stats
from ndwire._jobs import job, jobs
from ndwire._jobs.info import JobInfo
from ndwire._jobs.results import ItemResult
from ndwire._profile.profile import ASKING_LINE, Profile
from ndwire._store import files, tensors
from ndwire._transport.credentials import TLS
from ndwire._transport.transport import DEFAULT_TIMEOUT
from ndwire.errors import Cancelled
from ndwire.wire.tensors import Array

__all__ = ["Client", "Function", "Job", "connect"]

_Result = TypeVar("_Result")

# Calls beyond this many wait their turn.
_MAX_CONCURRENT_CALLS = 64


def _new_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "ndwire-aio")


class _Run(Protocol):
    """Runs a blocking function on one of a client's threads, and awaits its result."""

    async def __call__(self, task: Callable[[], _Result]) -> _Result: ...


class _Tensors:
    """`Tensors` for asyncio. It is the `tensors` of an `aio.Client`."""

    def __init__(self, blocking: tensors.Tensors, run: _Run) -> None:
        self._blocking, self._run = blocking, run

    async def put(self, name: str, array: Any) -> tensors.TensorInfo:
        """Saves an array under a name, like `Tensors.put`."""
        return await self._run(partial(self._blocking.put, name, array))

    async def append(self, name: str, rows: Any) -> tensors.TensorInfo:
        """Adds rows to a named tensor, like `Tensors.append`."""
        return await self._run(partial(self._blocking.append, name, rows))

    async def get(self, name: str) -> RemoteArray:
        """Returns a named tensor as a remote array, like `Tensors.get`."""
        return await self._run(partial(self._blocking.get, name))

    async def list(
        self, prefix: str = "", *, shared: bool = False
    ) -> builtins.list[tensors.TensorInfo]:
        """Describes the named tensors, like `Tensors.list`."""
        return await self._run(partial(self._blocking.list, prefix, shared=shared))

    async def share(self, name: str, to: str | Iterable[str] | None) -> None:
        """Says who else may read a tensor, like `Tensors.share`."""
        await self._run(partial(self._blocking.share, name, to))

    async def delete(self, name: str) -> None:
        """Removes a named tensor, like `Tensors.delete`."""
        await self._run(partial(self._blocking.delete, name))


class _Files:
    """`MountedFiles` for asyncio. It is the `files` of an `aio.Client`."""

    def __init__(self, blocking: files.MountedFiles, run: _Run) -> None:
        self._blocking, self._run = blocking, run

    async def mounts(self) -> builtins.list[files.MountInfo]:
        """Describes the mounts, like `MountedFiles.mounts`."""
        return await self._run(self._blocking.mounts)

    async def list(self, glob: Any = "**", **filters: Any) -> builtins.list[files.FileInfo]:
        """Describes the tensors in some files, like `MountedFiles.list`."""
        return await self._run(partial(self._blocking.list, glob, **filters))

    async def open(self, key: str | os.PathLike[str]) -> RemoteArray:
        """Returns a file's tensor as a remote array, like `MountedFiles.open`."""
        return await self._run(partial(self._blocking.open, key))


class Function:
    """A published function for asyncio, from the `functions` of an `aio.Client`.

    It is called like a `Function`, and the call is awaited.
    """

    def __init__(self, blocking: published.Function, run: _Run) -> None:
        self._blocking, self._run = blocking, run
        self.name = blocking.name
        """The name that it was found by."""

    @property
    def version(self) -> int:
        """The number of the version that it last found or called."""
        return self._blocking.version

    @property
    def info(self) -> FunctionInfo:
        """That version's `FunctionInfo`."""
        return self._blocking.info

    @property
    def blocking(self) -> published.Function:
        """The same function without `await`, to call in one that is traced, as by `grad`."""
        return self._blocking

    async def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return await self._run(partial(self._blocking, *inputs, **named))

    def __repr__(self) -> str:
        return repr(self._blocking).replace("ndwire.", "ndwire.aio.", 1)


def _unwrapped(source: Any) -> Any:
    return source.blocking if isinstance(source, Function) else source


class _Functions:
    """`Functions` for asyncio. It is the `functions` of an `aio.Client`."""

    def __init__(self, blocking: functions.Functions, run: _Run) -> None:
        self._blocking, self._run = blocking, run

    async def publish(
        self, name: str, source: Any, example: Any = None, batched: bool = False
    ) -> Function:
        """Stores a function or a model, like `Functions.publish`. It is traced on a thread."""
        publish = partial(self._blocking.publish, name, _unwrapped(source), example, batched)
        return Function(await self._run(publish), self._run)

    async def get(self, name: str, version: int | None = None) -> Function:
        """Returns a published function as an `aio.Function`, like `Functions.get`."""
        return Function(await self._run(partial(self._blocking.get, name, version)), self._run)

    async def list(self) -> builtins.list[FunctionInfo]:
        """Describes the functions that you may call, like `Functions.list`."""
        return await self._run(self._blocking.list)

    async def delete(self, name: str, version: int | None = None) -> None:
        """Removes a function or one version, like `Functions.delete`."""
        await self._run(partial(self._blocking.delete, name, version))

    async def share(self, name: str, to: str | Iterable[str] | None) -> None:
        """Says who else may call a function, like `Functions.share`."""
        await self._run(partial(self._blocking.share, name, to))


class Job:
    """A batch job for asyncio, from the `jobs` of an `aio.Client`."""

    def __init__(self, blocking: job.Job, run: _Run) -> None:
        self._blocking, self._run = blocking, run
        self.id = blocking.id
        """The id by which the job is found again."""
        self.name = blocking.name
        """The label that the job was submitted with."""

    @property
    def info(self) -> JobInfo:
        """The `JobInfo` from the server's latest reply about this job."""
        return self._blocking.info

    @property
    def state(self) -> str:
        """The state in `info`. Unlike `Job.state` it never asks the server, so `refresh` first."""
        return self.info.state

    async def refresh(self) -> JobInfo:
        """Asks the server for the job's state and progress, and returns the new `info`."""
        return await self._run(self._blocking.refresh)

    async def wait(self, timeout: float | None = None, progress: bool = True) -> Self:
        """Waits until the job reaches a final state, like `Job.wait`."""
        await self._run(partial(self._blocking.wait, timeout, progress))
        return self

    async def results(self, start: int = 0, *, failed: bool = False) -> AsyncIterator[ItemResult]:
        """Yields each item's result to `async for`, like `Job.results`."""
        while page := await self._run(partial(self._blocking._next_results, start, failed)):
            items, start = page
            for item in items:
                yield item

    async def retry(self) -> "Job":
        """Starts a new job of this one's failed items, like `Job.retry`."""
        return Job(await self._run(self._blocking.retry), self._run)

    async def cancel(self) -> Self:
        """Stops the job, keeps the results that it has, and returns the job."""
        await self._run(self._blocking.cancel)
        return self

    async def delete(self) -> None:
        """Stops the job, and removes it with its results."""
        await self._run(self._blocking.delete)


class _Jobs:
    """`Jobs` for asyncio. It is the `jobs` of an `aio.Client`."""

    def __init__(self, blocking: jobs.Jobs, run: _Run) -> None:
        self._blocking, self._run = blocking, run

    async def submit(self, op_or_program: Any, items: Any, **options: Any) -> Job:
        """Starts a job, like `Jobs.submit`. The items are read on another thread."""
        submit = partial(self._blocking.submit, _unwrapped(op_or_program), items, **options)
        return Job(await self._run(submit), self._run)

    async def get(self, id: str) -> Job:
        """Returns the job with that id, like `Jobs.get`."""
        return Job(await self._run(partial(self._blocking.get, id)), self._run)

    async def list(self, state: str | Sequence[str] | None = None) -> builtins.list[Job]:
        """Lists your jobs, like `Jobs.list`."""
        return [Job(job, self._run) for job in await self._run(partial(self._blocking.list, state))]


class Client:
    """A connection to a server for asyncio, made by `aio.connect`.

    Its coroutines take the arguments of the blocking `Client`'s methods, and up to 64 run at once.
    Cancelling a task cancels its work on the server. `async with` closes the client at the end.

    Ops on remote arrays need no `await`. Read their elements with `get`, since `.numpy()` would
    block the event loop.
    """

    def __init__(self, blocking: _client.Client) -> None:
        self._blocking = blocking
        self._threads: ThreadPoolExecutor | None = _new_threads()
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._blocking,)

    @property
    def tensors(self) -> _Tensors:
        """The server's named tensors, with coroutines for methods."""
        return _Tensors(self._blocking.tensors, self._run)

    @property
    def files(self) -> _Files:
        """The files of the server's mounts, with coroutines for methods."""
        return _Files(self._blocking.files, self._run)

    @property
    def functions(self) -> _Functions:
        """The server's published functions, with coroutines for methods."""
        return _Functions(self._blocking.functions, self._run)

    @property
    def jobs(self) -> _Jobs:
        """The server's batch jobs, with coroutines for methods."""
        return _Jobs(self._blocking.jobs, self._run)

    @property
    def address(self) -> str:
        """The server's address."""
        return self._blocking.address

    async def call(self, op: str, /, *inputs: Any, **named: Any) -> Any:
        """Runs one op, like `Client.call`."""
        return await self._run(partial(self._blocking.call, op, *inputs, **named))

    async def vjp(self, op: str, /, *inputs: Any, **named: Any) -> tuple[Array | None, ...]:
        """Computes one op's gradients, like `Client.vjp`."""
        return await self._run(partial(self._blocking.vjp, op, *inputs, **named))

    async def put(self, array: Any, device: str | None = None) -> RemoteArray:
        """Copies an array to the server, like `Client.put`."""
        return await self._run(partial(self._blocking.put, array, device))

    async def get(self, *arrays: RemoteArray, timeout: float | None = None) -> Any:
        """Waits for remote arrays, and returns them as NumPy arrays, like `Client.get`."""
        return await self._run(partial(self._blocking.get, *arrays, timeout=timeout))

    async def info(self) -> ServerInfo:
        """Asks for the server's versions, workers and limits, like `Client.info`."""
        return await self._run(self._blocking.info)

    def stats(self) -> Stats:
        """Returns this client's round trips and bytes so far, like `Client.stats`."""
        return self._blocking.stats()

    def profile(self) -> Profile:
        """Returns a `Profile` for an `async with` block, like `Client.profile`."""
        return self._blocking.profile()

    async def close(self) -> None:
        """Disconnects and cancels the calls under way, like `Client.close`."""
        threads, self._threads = self._threads, None
        if threads:
            await asyncio.to_thread(self._blocking.close)
            threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        push_default(self._blocking._connection)
        return self

    async def __aexit__(self, *failure: object) -> None:
        pop_default(self._blocking._connection)
        await self.close()

    async def _run(self, task: Callable[[], _Result]) -> _Result:
        """Runs a blocking function on a thread, and aborts it if the awaiting task is cancelled."""
        if self._threads is None:
            raise Cancelled("the client is closed")
        if self._pid != os.getpid():
            # A forked child would wait for ever for threads that it does not have.
            self._threads, self._pid = _new_threads(), os.getpid()
        abort, context = AbortSignal(), contextvars.copy_context()
        context.run(ABORT.set, abort)
        if self._blocking._transport.probe:
            context.run(ASKING_LINE.set, caller())
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, task))
        except asyncio.CancelledError:
            abort.fire()
            raise


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: bool | TLS | None = None,
    insecure: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    shared_memory: bool = True,
) -> Client:
    """Returns an `aio.Client` of a running server.

    It takes the arguments of `ndwire.connect`. It sends nothing, so it is not awaited.

    Example:
        async def main():
            async with ndwire.aio.connect() as other:
                calls = [other.call("add", n, 1) for n in range(3)]
                return await asyncio.gather(*calls)


        assert asyncio.run(main()) == [1, 2, 3]
    """
    return Client(
        _client.connect(
            address,
            token=token,
            tls=tls,
            insecure=insecure,
            timeout=timeout,
            shared_memory=shared_memory,
        )
    )
