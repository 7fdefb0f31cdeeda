"""All that ndwire uses of Dask beyond its documented interface. Check it at each upgrade."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import dask
from distributed import Status
from distributed.utils import get_ip
from distributed.worker import thread_state


def in_our_span() -> AbstractContextManager[None]:
    """Puts the tasks that are submitted meanwhile in one span, which `empty_our_span` empties.

    Dask opens a span whenever work follows a pause, and never forgets one or its groups of tasks.
    That would grow its scheduler by some kilobytes with every task.
    """
    context: AbstractContextManager[None] = dask.annotate(
        span={"name": ("ndwire",), "ids": ("ndwire",)}
    )
    return context


async def empty_our_span(client: Any) -> None:
    # A nested function travels by value, so the scheduler needs no ndwire.
    def empty(dask_scheduler):  # type: ignore[no-untyped-def]
        if not (book := dask_scheduler.extensions.get("spans")):
            return
        live = set(dask_scheduler.task_groups.values())
        if ours := book.spans.get("ndwire"):
            ours.groups = ours.groups & live or {next(iter(ours.groups))}
            ours._metadata = None
        # A scatter cannot name its span.
        for span in list(book.spans.values()):
            names = {group.name for group in span.groups}
            if span is not ours and names == {"ndwire_data"} and not span.groups & live:
                del book.spans[span.id]
        indexes = book.spans_search_by_name["default",], book.spans_search_by_tag["default"]
        for index in (book.root_spans, *indexes):
            index[:] = [span for span in index if span.id in book.spans]

    await client.run_on_scheduler(empty)


def connection_of(client: Any) -> object:
    """Something that changes when a client reconnects to its scheduler."""
    return client.scheduler_comm


def is_running(client: Any) -> bool:
    """Whether a client is connected to its scheduler."""
    return bool(client.status == "running")


def local_ip(host: str) -> str:
    """Finds the address of this machine's interface that leads to a host."""
    return str(get_ip(host))


class ListedWorker(NamedTuple):
    """What Dask's scheduler says of a worker."""

    folder: str
    stored_bytes: int


async def list_workers(client: Any) -> dict[str, ListedWorker]:
    """The scheduler's description of each worker, by address."""
    workers: dict[str, Any] = (await client.scheduler.identity())["workers"]
    return {
        address: ListedWorker(each["local_directory"], each["metrics"].get("managed_bytes", 0))
        for address, each in workers.items()
    }


async def was_retired(client: Any, address: str) -> bool:
    """Whether a worker that has left was shut down on purpose, and did not die."""
    events = await client.get_events(address)
    return any(event.get("expected") for _, event in events if isinstance(event, dict))


async def ask_workers(
    client: Any, request: str, addresses: list[str], **arguments: str
) -> dict[str, Any]:
    """The answers of those workers that give one. Unlike `Client.run`, it is not logged."""
    answers: dict[str, Any] = await client.scheduler.broadcast(
        msg={"op": request, **arguments}, workers=addresses, on_error="ignore"
    )
    return answers


class DaskWorker:
    """The Dask worker that this process is."""

    def __init__(self, worker: Any) -> None:
        self.id: str = worker.id
        self.address: str = worker.address
        self.threads: int = worker.state.nthreads
        self.memory_limit: int | None = worker.memory_manager.memory_limit
        self._worker = worker

    @property
    def queued(self) -> int:
        """How many tasks are ready, and wait for a thread or a resource."""
        return len(self._worker.state.constrained)

    @property
    def stored_bytes(self) -> int:
        """The size of the results that it has in memory."""
        spilled = getattr(self._worker.data, "spilled_total", (0,))[0]
        return int(self._worker.state.nbytes - spilled)

    def answer(self, request: str, handler: Callable[..., Any]) -> None:
        """Has `ask_workers` call the handler."""
        self._worker.handlers[request] = handler

    async def offer(self, resources: Mapping[str, float]) -> None:
        worker = self._worker
        await worker.set_resources(**resources)
        # New resources do not make the scheduler look again at tasks that had no worker. This does.
        if worker.status == Status.running:
            worker.status = Status.paused
            worker.status = Status.running

    def watch_task(self) -> Callable[[], bool]:
        """In a task, a function that says if nobody wants its result. Dask would let it run on."""
        task = self._worker.state.tasks[thread_state.key]
        return lambda: bool(task.state == "cancelled")

    def next_task(self) -> Any:
        """The key of the ready task that would start next, if there is one."""

        def peek() -> Any:
            waiting = self._worker.state.constrained
            return waiting.peek().key if waiting else None

        return self._on_loop(peek) if self.queued else None

    def spill(self) -> bool:
        """Moves one result to disk, and says whether there was any."""
        data = self._worker.data
        return bool(self._on_loop(lambda: hasattr(data, "evict") and data.evict() != -1))

    def _on_loop(self, function: Callable[[], Any]) -> Any:
        async def call() -> Any:
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._worker.loop.asyncio_loop).result()
