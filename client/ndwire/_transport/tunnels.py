"""A client's pool of tunnels: one for each thread that is in an RPC, and a few idle ones."""

import math
import threading
import time
from contextlib import suppress

from ndwire._deadline import Deadline
from ndwire._transport import failures
from ndwire._transport.affinity import Affinity
from ndwire._transport.carrier import Carrier, CarrierProvider, Refused, Rpc
from ndwire._transport.channel import Channel
from ndwire._transport.lane_carrier import LaneCarrier
from ndwire._transport.traffic import Traffic
from ndwire._transport.tunnel import ClientTunnel, TunnelGroup
from ndwire.wire.lane import Lane
from ndwire.wire.services import MAX_REQUEST_BYTES

# An idle tunnel costs two threads, and one of the few streams that a proxy allows a connection.
_MAX_IDLE = 16


class _TunnelCarrier(LaneCarrier):
    """A lane in a tunnel. If the server refuses the tunnel, its provider opens none for a while."""

    def __init__(self, tunnel: ClientTunnel, provider: "Tunnels") -> None:
        super().__init__(Lane(tunnel), provider.release)
        self.tunnel, self._provider = tunnel, provider

    def break_cause(self, deadline: Deadline) -> Exception:
        if seconds := self.tunnel.refused_for:
            self._provider.refused_until = time.monotonic() + seconds
            return Refused()
        return super().break_cause(deadline)


class Tunnels(CarrierProvider):
    """Opens tunnels as they are needed, and keeps the idle ones for reuse."""

    def __init__(self, channel: Channel, affinity: Affinity, traffic: Traffic) -> None:
        self.refused_until = 0.0
        self._group = TunnelGroup(channel, affinity, traffic)
        self._is_closed = False

    def acquire(self, rpc: Rpc) -> Carrier | None:
        if len(rpc.request) > MAX_REQUEST_BYTES:
            return None
        if carrier := self._acquire_idle() or self._open():
            is_long_lived = rpc.method in ("Session", "OpenLane")
            carrier.tunnel.busy_since = math.inf if is_long_lived else time.monotonic()
        return carrier

    def _acquire_idle(self) -> _TunnelCarrier | None:
        with suppress(IndexError):
            while True:
                carrier: _TunnelCarrier = self._group.idle.pop()
                if not carrier.tunnel.has_ended:
                    return carrier
        return None

    def _open(self) -> _TunnelCarrier | None:
        """Starts a new tunnel. Returns None if the client is closed, or tunnels were refused."""
        if self._is_closed or time.monotonic() < self.refused_until:
            return None
        tunnel = ClientTunnel(self._group)
        self._group.open.add(tunnel)
        try:
            tunnel.thread.start()
        except RuntimeError:
            # No thread can start at the interpreter's exit.
            self._group.open.discard(tunnel)
            return None
        except BaseException:
            tunnel.end()
            raise
        if self._is_closed:
            tunnel.end(failures.closed())
        return _TunnelCarrier(tunnel, self)

    def release(self, carrier: LaneCarrier) -> None:
        """Keeps a tunnel for reuse, or closes it if enough are idle or another needs its stream."""
        group = self._group
        if len(group.idle) < _MAX_IDLE and not (group.connecting and group.lacks_streams):
            group.idle.append(carrier)
        else:
            carrier.close()

    def close(self) -> None:
        self._is_closed = True
        for tunnel in self._group.open.copy():
            tunnel.end(failures.closed())
        self._group.idle.clear()

    def await_closed(self, seconds: float) -> None:
        """Waits briefly for the closes to reach the server, so that it stops their work at once."""
        end = time.monotonic() + seconds
        for tunnel in self._group.open.copy():
            if tunnel.thread.is_alive() and tunnel.thread is not threading.current_thread():
                tunnel.thread.join(max(end - time.monotonic(), 0))
