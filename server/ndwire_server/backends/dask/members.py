"""The connection to the scheduler, and the workers that are there now."""

import asyncio
import logging
import math
import operator
import pkgutil
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed import Client

from ndwire._version import __version__
from ndwire.errors import quote
from ndwire_server.backends.dask import internals, node
from ndwire_server.backends.dask.tally import Tally
from ndwire_server.backends.dask.task import STATUS, TIME_SPENT
from ndwire_server.backends.interface import Status
from ndwire_server.backends.speeds import Speed
from ndwire_server.base.ledger import LEDGER

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# A scheduler that is silent for this long is taken to be gone.
_SILENCE_SECONDS = 30.0
_CONNECT_SECONDS = 5.0
_STATUS_SECONDS = 0.5
_TALLY_SECONDS = 0.2
_SUBMISSIONS_PER_CLEANUP = 100


@dataclass(eq=False)
class Member:
    """A worker of this version, ready for work."""

    status: Status
    speed: Speed
    concurrency: int
    stored_bytes: int = 0
    backlog_seconds: float = 0
    """Of the work that this server expects to run there."""
    mounts: dict[str, float] = field(default_factory=dict)
    """For each of its mounts, when it may next be asked to read it, by `time.monotonic`."""

    def reads(self, mounts: Iterable[str]) -> bool:
        now = time.monotonic()
        return all(self.mounts.get(name, math.inf) <= now for name in mounts)

    @property
    def address(self) -> str:
        return self.status.name

    @property
    def kind(self) -> str:
        return self.status.device.partition(":")[0]

    @property
    def names(self) -> tuple[str, ...]:
        """What a task may ask for to get it."""
        return self.address, self.status.device, self.kind


class Members:
    """Follows the cluster's workers, and enrols each new one.

    All of Dask's client runs on this object's thread. `locate` gives the scheduler's address.
    """

    def __init__(self, locate: Callable[[], str], security: Any) -> None:
        self.client: Any = None
        self.ready: dict[str, Member] = {}
        """It is replaced and never changed, so any thread may read it."""
        self.offered: frozenset[str] = frozenset()
        self.ever_offered: frozenset[str] = frozenset()
        self.outage = ""
        """Why the scheduler cannot be reached, while it cannot."""
        self.deaths = 0
        self.lost_gpus = 0
        """Workers with a GPU that died, less those that have joined since."""
        self.retirements = 0
        """Workers that were retired, and losses of the scheduler."""
        self.submitted = 0
        """Graphs and scatters, since the scheduler was last made to forget them."""
        self.polled = threading.Event()
        self.tally = Tally()
        self._locate = locate
        self._security = security
        self.refused: dict[str, Status] = {}
        self._known: dict[str, tuple[object, asyncio.Task[None]]] = {}
        self._asking: asyncio.Task[None] | None = None
        self._tallying: asyncio.Task[None] | None = None
        dask.config.set({"distributed.comm.timeouts.connect": _CONNECT_SECONDS})
        # It would repeat, with tracebacks, what is logged here.
        for name in ("asyncio", "distributed", "tornado"):
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="ndwire-dask", daemon=True).start()
        self._watching = self.start(self._watch())

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def statuses(self) -> list[Status]:
        """Asks each worker for its status. One that is slow to answer is shown as it last was."""
        with suppress(TimeoutError):
            self.start(self._refresh()).result(_STATUS_SECONDS)
        known = [member.status for member in self.ready.values()]
        return sorted([*known, *self.refused.values()], key=operator.attrgetter("name"))

    def close(self) -> None:
        self._watching.cancel()

    async def _refresh(self) -> None:
        async def ask(client: Any, members: dict[str, Member]) -> None:
            with suppress(OSError):
                answers = await internals.ask_workers(client, STATUS, list(members))
                for address, answer in answers.items():
                    members[address].status = Status(**answer)

        if self.ready and not (self._asking and not self._asking.done()):
            self._asking = asyncio.create_task(ask(self.client, self.ready))
        if self._asking:
            await asyncio.shield(self._asking)

    async def _watch(self) -> None:
        while True:
            address, client = "the local cluster", None
            try:
                address = await asyncio.to_thread(self._locate)
                client = Client(
                    address, asynchronous=True, set_as_default=False, security=self._security
                )
                await client
                await self._follow(client, address)
            except Exception as cause:
                why = str(cause.__cause__ or cause).strip().partition("\n")[0] or "no answer"
                if not self.outage:
                    log.warning("cannot reach the scheduler at %s (%s); trying on", address, why)
                self.outage = f"the scheduler at {address} cannot be reached ({why})"
            self.retirements += bool(self.client)
            self.client = None
            self._update({})
            self.polled.set()
            with suppress(Exception):
                await asyncio.wait_for(client.close(), 1) if client else None
            await asyncio.sleep(_POLL_SECONDS)

    async def _follow(self, client: Any, address: str) -> None:
        """Polls the scheduler for its workers, until the connection is lost."""
        log.info("connected to the scheduler at %s", address)
        self.client, self.outage = client, ""
        connection = internals.connection_of(client)
        while internals.connection_of(client) is connection:
            found = await asyncio.wait_for(internals.list_workers(client), _SILENCE_SECONDS)
            for gone in self._known.keys() - found.keys():
                if await asyncio.wait_for(internals.was_retired(client, gone), _SILENCE_SECONDS):
                    self.retirements += 1
                else:
                    self.deaths += 1
                    self.lost_gpus += gone in self.ready and self.ready[gone].kind == "cuda"
            self._update(found)
            if self.ready and not (self._tallying and not self._tallying.done()):
                self._tallying = asyncio.create_task(self._count_time(client))
            if all(task.done() for _, task in self._known.values()):
                self.polled.set()
            if self.submitted > _SUBMISSIONS_PER_CLEANUP:
                self.submitted = 0
                # A scheduler may block this, and then only grows.
                with suppress(Exception):
                    await asyncio.wait_for(internals.empty_our_span(client), _SILENCE_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)
        raise ConnectionError("the connection was lost")

    async def _count_time(self, client: Any) -> None:
        """Counts the time that the workers spend, for as long as they are busy."""
        is_busy, then = True, time.monotonic()
        # Whatever goes wrong here, the next poll asks again and nothing is lost.
        with suppress(Exception):
            while is_busy and client is self.client and self.ready:
                asking = internals.ask_workers(
                    client, TIME_SPENT, list(self.ready), server=self.tally.server
                )
                is_busy, queued = False, 0
                for address, each in (await asyncio.wait_for(asking, _SILENCE_SECONDS)).items():
                    is_busy |= self.tally.count(each["reading"])
                    self.tally.hear(address, each["device"], each["progress"])
                    queued += each["queued"]
                # No clock runs for a task that Dask has not started, so those are sampled.
                now = time.monotonic()
                LEDGER.add("queue", queued * min(now - then, _POLL_SECONDS))
                then = now
                await asyncio.sleep(_TALLY_SECONDS)

    def _update(self, workers: dict[str, internals.ListedWorker]) -> None:
        # A worker that restarts on a fixed port has the same address, but a new folder.
        present = {address: each.folder for address, each in workers.items()}
        for address, (folder, task) in list(self._known.items()):
            if present.get(address) != folder:
                log.warning("worker %s has left", address)
                task.cancel()
                del self._known[address]
                self.refused = {a: s for a, s in self.refused.items() if a != address}
                self._publish({a: m for a, m in self.ready.items() if a != address})
        for address, each in workers.items():
            if address not in self._known:
                task = asyncio.create_task(self._enrol(self.client, address))
                self._known[address] = present[address], task
            elif member := self.ready.get(address):
                member.stored_bytes = each.stored_bytes

    def _publish(self, ready: dict[str, Member]) -> None:
        self.offered = frozenset(name for member in ready.values() for name in member.names)
        self.ever_offered |= {name for member in ready.values() for name in member.names[1:]}
        self.ready = ready

    async def _enrol(self, client: Any, address: str) -> None:
        """Checks a new worker's version and starts its node, or records why it gets no work."""

        async def run(function: Callable[..., Any], *arguments: object) -> Any:
            return (await client.run(function, *arguments, workers=[address]))[address]

        try:
            # Only the standard library is asked for, until the version is known.
            version = await run(pkgutil.resolve_name, "ndwire._version:__version__")
            if version == __version__:
                found = await run(node.enrol)
                member = Member(
                    status=Status(**found["status"]),
                    speed=Speed(*found["speed"]),
                    concurrency=found["concurrency"],
                    mounts=dict.fromkeys(found["mounts"], -math.inf),
                )
                self._publish(self.ready | {address: member})
                self.lost_gpus = max(self.lost_gpus - (member.kind == "cuda"), 0)
                status = member.status
                log.info("worker %s: %s, %s", address, status.device, status.description)
                return
            fault = f"it has ndwire {quote(version)}, and the server has {quote(__version__)}"
        except ImportError as cause:
            fault = f"it lacks ndwire {__version__} or one of its dependencies ({cause})"
        except OSError:
            # It is leaving, or slow to answer. If it stays, the next poll tries again.
            self._known.pop(address, None)
            return
        except Exception as cause:
            fault = f"it does not start ({cause})"
        log.warning("worker %s gets no work: %s", address, fault)
        refused = Status(name=address, device="", description="", fault=fault)
        self.refused = self.refused | {address: refused}
        with suppress(Exception):
            await run(logging.warning, f"this worker gets no work from ndwire: {fault}")
