"""The one way from an RPC to its servicer, for every carrier: admit, parse, serve, answer."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from threading import Event

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from ndwire.v1 import server_pb2
from ndwire_server.access import Tokens
from ndwire_server.base.quotas import Quota, Quotas
from ndwire_server.base.requests import HEALTH_METHODS
from ndwire_server.rpc.concurrency import ConcurrencyLimit
from ndwire_server.rpc.context import Cancellable, Route, RpcContext

_KINDS = {
    **dict.fromkeys(("Call", "Run", "SaveTensor", "SubmitJob", "RetryJob"), "requests"),
    **dict.fromkeys(("CallFunction", "ExpandFunction", "PublishFunction"), "requests"),
    **dict.fromkeys(("Upload", "Download", "ListFiles", "OpenFile", "Backup"), "transfers"),
    **dict.fromkeys(("WaitJob", "ListJobResults"), "waits"),
    "Session": "streams",
    "OpenLane": "lanes",
    "Tunnel": "tunnels' streams",
    "ModelInfer": "requests",
    **dict.fromkeys(("Check", "ServerLive", "ServerReady"), "health checks"),
    "Watch": "health watches",
}
_QUOTAS: dict[str, Callable[[Quota], int | None]] = {
    "requests": attrgetter("queue"),
    "streams": attrgetter("sessions"),
}
_OTHER_KIND, _OTHER_SIZE = "short requests", 256
_MAY_IDLE = ("Session", "OpenLane", "Tunnel")
# These take and give serialised messages, since they have a codec of their own.
_SERIALISED = ("Call", "Run", "CallFunction", "ModelInfer")


class Dispatcher:
    """Has each method's route, and the limits on how many RPCs are open."""

    def __init__(self, limits: server_pb2.Limits, quotas: Quotas, stopping: Event) -> None:
        self.routes: dict[str, Route] = {}
        self._stopping = stopping
        sizes = dict.fromkeys((*_KINDS.values(), _OTHER_KIND), _OTHER_SIZE)
        sizes |= dict.fromkeys(("requests", "transfers", "waits"), limits.max_requests)
        sizes["streams"] = limits.max_streams
        sizes["lanes"] = limits.max_streams + limits.max_requests
        # One for each RPC that may be open. A stream may outlive its tunnel, or be replaced.
        sizes["tunnels"] = limits.max_streams + 3 * limits.max_requests + _OTHER_SIZE
        sizes["tunnels' streams"] = sizes["tunnels"] + _OTHER_SIZE
        self.limits = {
            what: ConcurrencyLimit[Cancellable](
                size, what, quotas, _QUOTAS.get(what, lambda _: None)
            )
            for what, size in sizes.items()
        }

    def register(self, service: ServiceDescriptor, servicer: object) -> list[Route]:
        """Adds a route for each of the service's methods that the servicer has."""
        routes = [
            Route(
                name=name,
                service=service.full_name,
                serve=getattr(servicer, name),
                limit=self.limits[_KINDS.get(name, _OTHER_KIND)],
                parse=bytes if name in _SERIALISED else GetMessageClass(each.input_type).FromString,
                serialise=bytes if name in _SERIALISED else methodcaller("SerializeToString"),
                takes_stream=each.client_streaming,
                gives_stream=each.server_streaming,
                may_idle=name in _MAY_IDLE,
                needs_caller=name not in HEALTH_METHODS,
            )
            for name, each in service.methods_by_name.items()
            if hasattr(servicer, name)
        ]
        self.routes |= {route.name: route for route in routes}
        return routes

    def dispatch(self, rpc: RpcContext) -> None:
        """Serves an RPC to its end."""
        route, response, failure = rpc.route, b"", None
        try:
            rpc.admit()
            rpc.timing.tenant = rpc.caller.tenant
            rpc.is_draining = self._stopping.is_set()
            answer = route.serve(
                rpc.requests() if route.takes_stream else route.parse(rpc.request()), rpc
            )
            if not route.gives_stream:
                response = route.serialise(answer)
            del answer
        except Exception as cause:
            failure = rpc.failure(cause)
        rpc.finish(response, failure)

    def in_flight(self) -> int:
        """Counts the open calls and transfers."""
        return sum(len(self.limits[what].open) for what in ("requests", "transfers"))

    def drop_stalled(self, seconds: float) -> None:
        for limit in self.limits.values():
            limit.drop_stalled(seconds)

    def drop_revoked(self, tokens: Tokens) -> None:
        for limit in self.limits.values():
            for each in limit.open.copy():
                each.check_token(tokens)
