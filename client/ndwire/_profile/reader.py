"""Reads what the server measures for one profile, and compares the two clocks."""

import math
import secrets
from time import perf_counter

from ndwire._deadline import Deadline
from ndwire._transport.transport import Transport
from ndwire.v1.profile_pb2 import ReadProfileRequest, ReadProfileResponse

# A closing profile is not worth a long wait, since the server drops a forgotten one by itself.
_CLOSE_SECONDS = 1.0


class Reader:
    """Opens a profile on the server. One thread may read it at a time."""

    def __init__(self, transport: Transport) -> None:
        self.id = secrets.randbits(63) + 1
        self.offset = 0.0
        """What to add to a moment of the server's, to have it by `perf_counter` here."""
        self._transport, self._number, self._quickest = transport, 0, math.inf
        # The first may have to connect, and so says little about the clocks.
        for _ in range(3):
            self.read(omit_intervals=False)

    def read(self, omit_intervals: bool) -> ReadProfileResponse:
        """Takes the work that has ended since the last read."""
        request = ReadProfileRequest(id=self.id, number=self._number, omit_intervals=omit_intervals)
        sent = perf_counter()
        reply = self._transport.unary("ReadProfile", request, ReadProfileResponse, Deadline())
        now, self._number = perf_counter(), self._number + 1
        # As in NTP: the quickest exchange bounds the error most closely, to half its travel.
        if (travel := now - sent - (reply.answered - reply.received)) < self._quickest:
            self._quickest, self.offset = travel, sent + travel / 2 - reply.received
        return reply

    def close(self) -> None:
        request = ReadProfileRequest(id=self.id, close=True)
        deadline = Deadline(_CLOSE_SECONDS, abortable=False)
        self._transport.unary("ReadProfile", request, ReadProfileResponse, deadline)
