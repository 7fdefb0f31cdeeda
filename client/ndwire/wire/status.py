"""Failures to and from `google.rpc.Status`."""

from google.rpc import code_pb2, error_details_pb2, status_pb2

from ndwire.errors import Error, received

# A status is metadata, of which clients accept 8 KB. The message is in it twice, once escaped.
_MAX_MESSAGE_BYTES = 1200
_DOMAIN = "ndwire"
_BY_CODE: dict[str, type[Error]] = {kind.code: kind for kind in Error.__subclasses__()}


def exception_for(code: str) -> type[Error]:
    """Returns the exception class for the name of a gRPC status code."""
    return _BY_CODE.get(code, Error)


def write_status(failure: Error) -> status_pb2.Status:
    """Converts an error to a status, with its reason, request id and retry hint as details."""
    status = status_pb2.Status(
        code=code_pb2.Code.Value(failure.code),
        message=str(failure).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
    )
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=failure.reason, domain=_DOMAIN))
    status.details.add().Pack(error_details_pb2.RequestInfo(request_id=failure.request_id))
    if failure.retry_after:
        hint = error_details_pb2.RetryInfo()
        hint.retry_delay.FromMilliseconds(round(failure.retry_after * 1000))
        status.details.add().Pack(hint)
    return status


def read_status(status: status_pb2.Status) -> Error | None:
    """Converts a status to an error. Returns None if no ndwire server wrote it."""
    info, request = error_details_pb2.ErrorInfo(), error_details_pb2.RequestInfo()
    hint = error_details_pb2.RetryInfo()
    for detail in status.details:
        any(map(detail.Unpack, (info, request, hint)))
    if info.domain != _DOMAIN:
        return None
    failure = received(info.reason, status.message, exception_for(code_pb2.Code.Name(status.code)))
    failure.request_id = request.request_id or None
    failure.retry_after = hint.retry_delay.ToMilliseconds() / 1000 or None
    return failure
