"""RPCs on a lane, whether that runs on a socket or in a tunnel."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain
from queue import Empty, SimpleQueue

from google.rpc import status_pb2

from ndwire._deadline import LONGEST_SECONDS, Deadline
from ndwire._transport.carrier import Carrier, Duplex, Progress, Rpc
from ndwire.errors import Error, within
from ndwire.wire.lane import FAILURE, HEADERS, KINDS, MESSAGE, Lane, frame
from ndwire.wire.pipes import Broken
from ndwire.wire.services import METHODS
from ndwire.wire.status import read_status
from ndwire.wire.tensors import Array

# Twice the largest response that a server sends.
_MAX_RESPONSE_BYTES = 8 << 20
# How long `read_directly` waits for a response, and how long the background reader then stays
# paused in case it is called again.
_DIRECT_SECONDS, _PAUSE_SECONDS = 0.005, 0.02


def _as_broken(cause: Error) -> Exception:
    """Converts the error for a malformed frame to `Broken`.

    Any other error was raised by a signal handler during the read, and is passed on.
    """
    return Broken() if cause.reason == "BAD_MESSAGE" else within("", cause)


class LaneCarrier(Carrier):
    """Carries one RPC at a time on a lane.

    It calls `release` after an RPC that leaves the lane reusable, and otherwise closes the lane.
    """

    takes_headers = True

    def __init__(self, lane: Lane, release: Callable[["LaneCarrier"], None]) -> None:
        self.lane = lane
        self._release = release
        self._is_between_rpcs = True

    def close(self) -> None:
        """Ends the lane, which cancels the work on it."""
        self.lane.pipe.end()

    def unary(self, rpc: Rpc, transfer: Callable[[bytes], bytes] | None = None) -> bytes:
        """Sends the request, and returns the first response.

        If `transfer` is given, it gets that response, moves a tensor's elements, and supplies the
        result.
        """
        pipe, deadline, self._is_between_rpcs = self.lane.pipe, rpc.deadline, False
        seconds = deadline.remaining
        try:
            with deadline.on_abort(self.close):
                pipe.set_deadline(seconds if seconds <= LONGEST_SECONDS else math.inf)
                first = frame(KINDS[rpc.method], rpc.request, rpc.is_repeat, seconds)
                if rpc.headers and self.takes_headers:
                    first = frame(HEADERS, rpc.headers.message().SerializeToString()) + first
                pipe.write(first)
                reply = transfer(self.reply()) if transfer else self.reply()
            self._is_between_rpcs = True
            return reply
        except Broken:
            raise self.break_cause(deadline) from None
        finally:
            if self._is_between_rpcs:
                self._release(self)
            else:
                self.close()

    def upload(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        def send(_: bytes) -> bytes:
            for size in self.lane.send_elements(array):
                progress(size)
            return self.reply()

        return self.unary(rpc, send)

    def download(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        def receive(first: bytes) -> bytes:
            try:
                for size in self.lane.receive_elements(array):
                    progress(size)
            except Error as cause:
                raise _as_broken(cause) from None
            self.reply()
            return first

        return self.unary(rpc, receive)

    def stream(self, rpc: Rpc, read: Callable[[Iterator[bytes]], object]) -> None:
        def receive(first: bytes) -> bytes:
            read(responses := chain([first], iter(self.reply, b"")) if first else iter(()))
            deque(responses, maxlen=0)
            return b""

        self.unary(rpc, receive)

    def open_duplex(self, rpc: Rpc) -> Duplex:
        try:
            self.lane.pipe.set_deadline(math.inf)
            self.lane.pipe.write(frame(KINDS[rpc.method], rpc.request, rpc.is_repeat))
            return _LaneDuplex(self, has_requests=METHODS[rpc.method].client_streaming)
        except Broken:
            self.close()
            raise self.break_cause(rpc.deadline) from None

    def reply(self) -> bytes:
        """Reads the server's next message, or raises the failure that came in its place."""
        try:
            kind, message = self.lane.receive(_MAX_RESPONSE_BYTES)
        except Error as cause:
            raise _as_broken(cause) from None
        if kind == FAILURE:
            failure = read_status(status_pb2.Status.FromString(message))
            self._is_between_rpcs = failure is not None
            try:
                raise failure or Broken
            finally:
                # Its traceback holds this frame, and that cycle would keep callers' arrays alive.
                del failure
        return message

    def break_cause(self, deadline: Deadline) -> Exception:
        """Returns the exception for a broken lane: its cause if that is known, or else `Broken`."""
        deadline.check_abort()
        if not deadline.remaining:
            return deadline.exceeded()
        failure = self.lane.pipe.failure
        return within("", failure) if failure else Broken()


class _LaneDuplex(Duplex):
    """A streaming RPC on a lane.

    `send` writes on the caller's thread while that needs no wait, and leaves the rest to a writer
    thread.
    """

    def __init__(self, carrier: LaneCarrier, has_requests: bool) -> None:
        self._carrier = carrier
        self._pipe = carrier.lane.pipe
        self._queue: SimpleQueue[tuple[bytes, bool] | None] = SimpleQueue()
        """The writer's work: `(message, False)`, or `(rest, True)` for a partly written frame."""
        self._queued = self._written = 0
        self._reader: object = None
        """Who is reading: `self` for the thread in `responses`, or a direct reader's token.

        It is not a lock, since Ctrl-C could leave a lock held.
        """
        self._paused_until = 0.0
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        if has_requests:
            threading.Thread(target=self._write, name="ndwire-writer", daemon=True).start()

    def send(self, message: bytes) -> None:
        if self._queued != self._written:
            self._queued += 1
            self._queue.put((message, False))
            return
        try:
            if rest := self._pipe.write_some(frame(MESSAGE, message)):
                self._queued += 1
                self._queue.put((rest, True))
        except Broken:
            self._pipe.end()
        except BaseException:
            # Ctrl-C may have left half a frame. The session is resumed, and nothing is lost.
            self._pipe.end()
            raise

    def responses(self) -> Generator[bytes | None, None, None]:
        try:
            while True:
                if self._reader is None:
                    self._reader = self
                    yield self._carrier.reply()
                    self._reader = None
                while self._reader or time.monotonic() < self._paused_until:
                    # The direct reader may never return: a signal handler on its thread may be
                    # closing the client, and waiting for this thread to end.
                    if self._reader and self._pipe.has_ended:
                        raise Broken
                    yield None
                    with suppress(Empty):
                        self._wakeups.get(
                            timeout=_DIRECT_SECONDS if self._reader else _PAUSE_SECONDS
                        )
        except Broken:
            with suppress(Broken):
                raise self._carrier.break_cause(Deadline()) from None

    def cancel(self) -> None:
        self._carrier.close()
        self._queue.put(None)

    def read_directly(self, on_response: Callable[[bytes], None]) -> bool:
        token, has_read = object(), False
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        if self._reader is self:
            return False
        try:
            # The test and the assignment are atomic, since Python switches threads and delivers
            # Ctrl-C only around calls and loops.
            if self._reader is None:
                self._reader = token
                if self._carrier.lane.has_message(_DIRECT_SECONDS):
                    on_response(self._carrier.reply())
                    has_read = True
        except Broken:
            self._pipe.end()
        except BaseException:
            # A response may have been lost. The session is resumed, and it comes again.
            self._pipe.end()
            raise
        finally:
            if self._reader is token:
                self._reader = None
            if not has_read:
                self.resume_reading()
        return has_read

    def resume_reading(self) -> None:
        if self._paused_until:
            self._paused_until = 0.0
            self._wakeups.put(None)

    def _write(self) -> None:
        """The writer thread: writes what `send` could not without waiting."""
        try:
            for data, is_rest in iter(self._queue.get, None):
                if is_rest:
                    self._pipe.write_rest(data)
                else:
                    self._pipe.write(frame(MESSAGE, data))
                self._written += 1
        except Broken:
            self._pipe.end()
