"""Translates gRPC's failures to exceptions that say who answered, and what to change."""

import re
from typing import cast

import grpc
from grpc_status import rpc_status

from ndwire import errors
from ndwire.wire.services import SERVICES
from ndwire.wire.status import exception_for, read_status

# How gRPC words an unanswered ping, and an unanswered connection.
_SILENCE = ("ping timeout", "keepalive", "timed out", "timeout occurred")
_NO_LISTENER = ("connection refused", "resolv", "unreachable", "no route", "no such file")
# gRPC's own answers are all HTTP 200, so any other status is a proxy's.
_HTTP_STATUS = re.compile(r"status(?: code)?:? (\d{3})\b")

_NO_UPSTREAM = (
    "cannot reach the server behind it",
    "is `ndwire serve` running, and does the proxy speak HTTP/2 to it?",
)
_UPSTREAM_TIMEOUT = (
    "gave up waiting for the server behind it",
    "check that server, and raise the proxy's timeouts, such as nginx's grpc_read_timeout",
)
_NO_ROUTE = "does not pass this request on", "route every path under /ndwire.v1. to the server"
_PROXY_ANSWERS: dict[int, tuple[type[errors.Error], str, str]] = {
    401: (errors.Unauthenticated, "wants credentials of its own", "have it let this client in"),
    403: (errors.PermissionDenied, "forbids this request", "have it let this client in"),
    404: (errors.Error, *_NO_ROUTE),
    405: (errors.Error, *_NO_ROUTE),
    408: (errors.Unavailable, *_UPSTREAM_TIMEOUT),
    413: (
        errors.ResourceExhausted,
        "takes no request of this size",
        "raise its limit, as with nginx's `client_max_body_size 0`",
    ),
    429: (errors.Unavailable, "limits the rate of requests", "raise that limit"),
    502: (errors.Unavailable, *_NO_UPSTREAM),
    503: (errors.Unavailable, *_NO_UPSTREAM),
    504: (errors.Unavailable, *_UPSTREAM_TIMEOUT),
}
_OTHER_ANSWER = errors.Error, "did not pass this request on", "see its log and its gRPC settings"
# What each RPC that the first release lacks is for.
_LATER_FEATURES = {
    "ShareTensor": "shared tensors",
    "ListDailyUsage": "usage by day",
    "ListDiskItems": "listing a tenant's disk",
    "DeleteDiskItem": "deleting from a tenant's disk",
    "ListAllJobs": "listing every tenant's jobs",
    "Backup": "backups",
    "RetryJob": "retrying jobs",
    "ReadProfile": "profiles",
    "AppendTensor": "appending to tensors",
} | {
    method.name: feature
    for service, feature in (("FunctionService", "published functions"), ("FileService", "mounts"))
    for method in SERVICES[service].methods
}


def silence(address: str, timeout: float) -> errors.Error:
    """Returns the error for a server that has not answered for the client's timeout."""
    return errors.DeadlineExceeded(
        f"the server at {address} gave no sign of life for {timeout:g} s"
    )


def closed() -> errors.Error:
    """Returns the error for a call on a closed client."""
    return errors.Cancelled("the client is closed")


def _http_status(cause: grpc.RpcError) -> int | None:
    found = _HTTP_STATUS.search(cause.details() or "")
    return int(found[1]) if found else None


def is_reset(cause: grpc.RpcError) -> bool:
    """Whether a proxy has cut one stream short, for its age or its size."""
    return _http_status(cause) == 413 or "RST_STREAM" in (cause.details() or "").upper()


def lacks_method(cause: grpc.RpcError) -> bool:
    """Whether the server is too old for the RPC, or a proxy lets only other RPCs through."""
    return cause.code() == grpc.StatusCode.UNIMPLEMENTED or _http_status(cause) in (403, 404, 405)


def too_old(cause: grpc.RpcError, method: str, address: str) -> errors.Error | None:
    """Returns the error for an RPC that is newer than the server, or None for any other failure."""
    if cause.code() != grpc.StatusCode.UNIMPLEMENTED or _http_status(cause):
        return None
    if not (feature := _LATER_FEATURES.get(method)):
        return None
    return errors.Error(f"the server at {address} is too old for {feature}; upgrade its ndwire")


def reported(cause: grpc.RpcError) -> errors.Error | None:
    """Returns the error that an ndwire server reported, or None if it came from elsewhere."""
    try:
        status = rpc_status.from_call(cast(grpc.Call, cause))
    except ValueError:
        # The call was cancelled here just as the server ended it with another status.
        return None
    return read_status(status) if status else None


def from_network(cause: grpc.RpcError, address: str, timeout: float) -> errors.Error:
    """Returns the error for a failure that came from a proxy, another program or gRPC itself."""
    code, details = cause.code().name, cause.details() or ""
    if "http1.x" in details:
        return errors.Unavailable(
            f"{address} answers in HTTP/1, as a proxy or a web server does, and gRPC needs HTTP/2; "
            "check the port, and turn HTTP/2 on in the proxy"
        )
    if status := _http_status(cause):
        kind, what, remedy = _PROXY_ANSWERS.get(status, _OTHER_ANSWER)
        return kind(f"a proxy at {address} {what} (HTTP {status}); {remedy}")
    if is_reset(cause):
        return errors.Unavailable(
            f"a proxy at {address}, or the server as it stopped, reset the stream; raise the "
            "proxy's timeouts and its limit on a request's size"
        )
    kind = exception_for(code)
    if kind is errors.Unavailable and any(sign in details.lower() for sign in _SILENCE):
        return silence(address, timeout)
    # gRPC's text is a chain of causes, of which the last says the most.
    why = " ".join(details.rpartition(": ")[2].split())
    if kind in (errors.Unavailable, errors.Cancelled):
        hint = "is `ndwire serve` running?"
        if not any(sign in details.lower() for sign in _NO_LISTENER):
            hint = "is it running, and do both sides agree on TLS and its certificates?"
        return errors.Unavailable(f"cannot reach a server at {address} ({why}); {hint}")
    if code == "UNIMPLEMENTED":
        return errors.Error(f"the server at {address} is not an ndwire server ({why})")
    return kind(f"{address} answered {code}: {details}")
