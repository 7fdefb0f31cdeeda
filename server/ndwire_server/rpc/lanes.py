"""`LaneService`: it offers lanes on sockets, and serves each for as long as its RPC lasts."""

from ndwire.v1 import lane_pb2
from ndwire_server.base import logs
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.dispatcher import Dispatcher
from ndwire_server.rpc.lane_context import serve_lane
from ndwire_server.rpc.lane_listener import LaneListener


class LaneService:
    """Offers a lane to each `OpenLane` RPC, and serves it.

    With `is_published`, the TCP port is one that the operator has opened to every client.
    """

    def __init__(self, dispatcher: Dispatcher, listener: LaneListener, is_published: bool) -> None:
        self.port = 0
        """Where gRPC is served, once it is. A Unix socket has 0."""
        self._dispatcher, self._listener = dispatcher, listener
        self._is_published = is_published

    def OpenLane(self, request: lane_pb2.OpenLaneRequest, rpc: RpcContext) -> None:
        rpc.refuse_if_draining()
        # Another port means a proxy, which is there for a reason.
        is_direct = request.port == self.port
        on_unix, on_tcp = is_direct and request.same_host, is_direct or self._is_published
        with self._listener.offer(on_unix, on_tcp) as offer:
            rpc.respond(offer.message.SerializeToString())
            lane = offer.accept(rpc.cancelled)
        if lane:
            try:
                serve_lane(lane, rpc, self._dispatcher)
            finally:
                lane.pipe.end()
                lane.drop_segment()
                logs.current.request_id = rpc.request_id
