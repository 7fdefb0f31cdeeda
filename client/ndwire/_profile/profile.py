"""`Profile`: measures a block of a program on both sides, and reports on it."""

import asyncio
import os
import threading
from contextlib import suppress
from contextvars import ContextVar
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from typing import Self

from ndwire._arrays.connection import Connection, any_connection
from ndwire._arrays.labels import caller
from ndwire._deadline import Deadline
from ndwire._profile.measurements import Measurements
from ndwire._profile.reader import Reader
from ndwire._profile.rows import Key, ProfileRow, grouped, joined
from ndwire._profile.table import format_seconds, table_by_line, table_by_op
from ndwire._profile.trace import CLIENT, SERVER, Slice, write_trace
from ndwire._transport.probe import Probe
from ndwire.errors import Error, InvalidArgument, format_size, quote

ASKING_LINE: ContextVar[str] = ContextVar("ndwire.asking_line", default="")
"""The line of the program that one of the SDK's own threads is working for."""

# The server keeps a bounded number of intervals between two reads.
_READ_SECONDS = 0.25
_BEGINNING = threading.Lock()


def _locate() -> str:
    if line := ASKING_LINE.get():
        return line
    return "" if threading.current_thread().name.startswith("ndwire") else caller()


class Profile:
    """Where the time of a `with` block went. `Client.profile` and `ndwire.profile` make one.

    Print it after the block for tables by line and by op. It covers all of the client's threads.
    Work from before the block is finished first, and the block's own is finished at its end. Under
    asyncio, use `async with`.
    """

    def __init__(self, connection: Connection) -> None:
        self.seconds = 0.0
        """The length of the block."""
        self.wait_seconds = 0.0
        """How much of that any thread spent waiting for the server."""
        self.rows: list[ProfileRow] = []
        """A `ProfileRow` for each name, set of lines and device, with the longest first."""
        self.notes: list[str] = []
        """Sentences on whatever is missing from it."""
        self._connection = connection
        self._measured = Measurements()
        self._probe: Probe | None = None
        self._reader: Reader | None = None
        self._zeros: dict[str, float] = {}
        """The start of the block by each side's clock, once the block has ended."""
        self._began = 0.0
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="ndwire-profile", daemon=True)

    @property
    def by_line(self) -> list[ProfileRow]:
        """The rows added up for each line. Lines whose ops ran as one step share a row."""
        return grouped(self.rows, attrgetter("lines"))

    @property
    def by_op(self) -> list[ProfileRow]:
        """The rows added up for each name and device."""
        rows = [row for row in self.rows if row.names != ("recorded ops",)]
        return grouped(rows, lambda row: (row.names, *(x.partition("@")[0] for x in row.devices)))

    @property
    def total(self) -> ProfileRow:
        """All of the rows added up."""
        return joined(self.rows)

    def table(self, limit: int = 15) -> str:
        """Returns the text that `print` shows. Each table adds up its rows past `limit` in one."""
        self._require_ended()
        if not isinstance(limit, int) or limit < 0:
            raise InvalidArgument(f"limit must be a number of rows, not {quote(limit)}")
        total, time = self.total, format_seconds
        summary = (
            f"{time(self.seconds)} in all: {time(self.wait_seconds)} waiting for the server, "
            f"{time(self.seconds - self.wait_seconds)} in this process\n"
            f"compute {time(total.compute_seconds)}, compiling {time(total.compile_seconds)}, "
            f"round trips {total.round_trips}, sent {format_size(total.bytes_sent)}, "
            f"received {format_size(total.bytes_received)}, fallbacks {total.fallbacks}"
        )
        tables = table_by_line(self.by_line, limit), table_by_op(self.by_op, limit)
        return "\n\n".join(filter(None, [summary, *tables, "\n".join(self.notes)]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace in Chrome's JSON format, which Perfetto opens."""
        self._require_ended()
        with Path(path).open("w", encoding="utf-8") as file:
            write_trace(file, self._measured.slices, self._zeros, self.notes)

    def __enter__(self) -> Self:
        transport = self._connection.transport
        transport.check_process()
        self._require_unused()
        self._connection.flush(Deadline())
        try:
            self._reader = Reader(transport)
        except Error as cause:
            # The base class is for a server that lacks the RPC.
            if type(cause) is not Error:
                raise
            self.notes.append(
                "This has only what the client can measure, and not the server's steps, devices, "
                f"queues or compiling, since {cause}."
            )
        profile_id = self._reader.id if self._reader else 0
        with _BEGINNING:
            # Another thread may have begun one meanwhile. The server drops the unread one in time.
            self._require_unused()
            transport.probe = self._probe = Probe(profile_id, _locate, self._measured.add_event)
        if self._reader:
            self._thread.start()
        self._began = perf_counter()
        return self

    def __exit__(self, kind: type[BaseException] | None, *failure: object) -> None:
        assert self._probe
        try:
            # After Ctrl-C or a cancel, nobody wants to wait for the work.
            self._finish_work(self._probe, waits=kind is None or issubclass(kind, Exception))
        finally:
            self._connection.transport.probe = None
            self.seconds, self.wait_seconds = perf_counter() - self._began, self._probe.waited
            self._ending.set()
        if self._reader:
            self._thread.join()
        self._conclude()

    async def __aenter__(self) -> Self:
        entering = asyncio.ensure_future(asyncio.to_thread(self.__enter__))
        try:
            return await asyncio.shield(entering)
        except asyncio.CancelledError:
            # The thread goes on, and would leave the client with a profile that nothing ends.
            with suppress(Error):
                await entering
                await self.__aexit__(asyncio.CancelledError)
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *failure: object) -> None:
        token = ASKING_LINE.set(caller())
        try:
            await asyncio.to_thread(self.__exit__, kind)
        finally:
            ASKING_LINE.reset(token)

    def __str__(self) -> str:
        return self.table() if self._zeros else repr(self)

    def __repr__(self) -> str:
        state = f"of {format_seconds(self.seconds)}" if self._zeros else "that has not ended"
        return f"<ndwire.Profile {state}>"

    def _finish_work(self, probe: Probe, waits: bool) -> None:
        """Sends the ops that the block has recorded, and waits for all of its work."""
        if not waits:
            self.notes.append("The block was interrupted, so unfinished work is missing.")
            return
        try:
            self._connection.flush()
            self._connection.transport.probe = None
            with probe.span("wait", "end of the block"):
                self._connection.flush(Deadline())
        except Error as cause:
            self.notes.append(f"Unfinished work is missing, since {cause}.")

    def _poll(self) -> None:
        """The thread that reads the server's measurements, for the last time as the block ends."""
        assert self._reader
        while True:
            is_last = self._ending.wait(_READ_SECONDS)
            try:
                self._measured.add_reply(self._reader.read(self._measured.is_full))
            except Error as cause:
                # The same read is made again, so nothing is lost if the server comes back.
                if is_last:
                    self.notes.append(f"The server's last measurements are missing: {cause}.")
                    return
            if is_last:
                with suppress(Error):
                    self._reader.close()
                return

    def _conclude(self) -> None:
        measured, began = self._measured, self._began
        with measured.lock:
            self.rows = measured.totals.rows()
            whole = began, began + self.seconds, "profile", Key("profile", (), "")
            measured.slices.append(Slice(CLIENT, "block", 0, *whole))
        if measured.dropped_slices:
            self.notes.append(
                f"The trace lacks {measured.dropped_slices} intervals, to bound its memory. "
                "The tables include them."
            )
        if measured.totals.has_overflowed or measured.server_overflowed:
            self.notes.append('There were too many different rows, so some are under "other".')
        self._zeros = {CLIENT: began, SERVER: began - (self._reader.offset if self._reader else 0)}

    def _require_unused(self) -> None:
        if self._probe or self._connection.transport.probe:
            raise InvalidArgument(
                "a client takes one profile at a time, and a profile measures one block"
            )

    def _require_ended(self) -> None:
        if not self._zeros:
            raise InvalidArgument("this profile has not ended; use it after its `with` block")


def profile() -> Profile:
    """Returns a `Profile` of the client that `ndwire.numpy` uses, for a program that has none.

    That is the client of the innermost `with` block, or else the one for `NDWIRE_ADDRESS`.

    Example:
        import ndwire.numpy

        with ndwire.profile() as profile:
            ndwire.numpy.linalg.inv(ndwire.numpy.eye(100))
        print(profile)
    """
    return Profile(any_connection())
