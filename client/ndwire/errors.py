"""The exceptions, and the stable reasons that travel with them."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import ClassVar


class Error(Exception):
    """The base of every ndwire exception.

    Example:
        try:
            client.call("inv", np.zeros((2, 2)))
        except ndwire.Error as failure:
            reason = failure.reason
        assert reason == "BAD_VALUE"
    """

    code: ClassVar[str] = "UNKNOWN"
    """The name of the gRPC status code, such as "INVALID_ARGUMENT"."""
    request_id: str | None = None
    """The id to look for in the server's log, or None if there is none."""
    retry_after: float | None = None
    """The seconds that an overloaded server asks its client to wait, or None."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        """A stable name for the cause, such as "BAD_VALUE". A failure of the network has None.

        Match on this, since messages may be reworded.
        """


class InvalidArgument(Error, ValueError):
    """The request is wrong, as with a bad shape or a singular matrix, and would fail again."""

    code = "INVALID_ARGUMENT"


class ResourceExhausted(Error):
    """The request passes one of the server's limits, or needs more memory or disk than is free."""

    code = "RESOURCE_EXHAUSTED"


class Unauthenticated(Error):
    """The server, or a proxy before it, got no token or certificate that it accepts."""

    code = "UNAUTHENTICATED"


class PermissionDenied(Error):
    """The caller is known but may not do this, as when an admin token is needed."""

    code = "PERMISSION_DENIED"


class NotFound(Error):
    """The request names something that the server does not hold, such as a job or a tensor."""

    code = "NOT_FOUND"


class SessionLost(NotFound):
    """The session that held some remote arrays has ended, as at a restart, so they are gone.

    The client still works for new arrays.
    """


class DeadlineExceeded(Error):
    """The call ran out of time, or the server stopped showing signs of life."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(Error):
    """The work was cancelled before it finished, or its client was closed."""

    code = "CANCELLED"


class Unavailable(Error):
    """The server, or a device that the work needs, cannot be reached. A later try may work."""

    code = "UNAVAILABLE"


class DataLoss(Error):
    """Something that the server had stored is damaged or missing."""

    code = "DATA_LOSS"


class Internal(Error):
    """The server failed through a fault of its own. Its log has the details."""

    code = "INTERNAL"


REASONS: dict[str, tuple[type[Error], str]] = {
    "UNKNOWN_OP": (InvalidArgument, "The catalogue has no op of that name."),
    "BAD_ARGUMENT": (
        InvalidArgument,
        "An input, attribute, output or option is unknown, missing or of the wrong type, or a "
        "shape or dtype breaks the op's contract.",
    ),
    "BAD_VALUE": (InvalidArgument, "A tensor's elements break the op's contract, as NaN may."),
    "BAD_TENSOR": (
        InvalidArgument,
        "A tensor has no supported dtype or shape, or its data does not match them.",
    ),
    "BAD_GRAPH": (InvalidArgument, "A cycle, or a name that is undefined or defined twice."),
    "BAD_MESSAGE": (InvalidArgument, "The request cannot be parsed, or is out of order."),
    "BAD_MODEL": (InvalidArgument, "An ONNX model is truncated, or breaks ONNX's own rules."),
    "UNSUPPORTED_MODEL": (InvalidArgument, "A model has ops, dtypes or opsets that ndwire lacks."),
    "BAD_FILE": (InvalidArgument, "A file is damaged, unreadable or in no format that is read."),
    "FILE_CHANGED": (InvalidArgument, "A file has changed since it was opened. Open it again."),
    "NOT_RETRIABLE": (InvalidArgument, "The job has not ended, or has not kept its failed items."),
    "NO_GRADIENT": (InvalidArgument, "A gradient was asked for that does not exist."),
    "NO_SUCH_DEVICE": (InvalidArgument, "The server has no such device."),
    "MISSING_EXTRA": (InvalidArgument, "The server was installed without an extra that it needs."),
    "NO_TOKEN": (Unauthenticated, "The server needs a token, and none was sent."),
    "BAD_TOKEN": (Unauthenticated, "The token is unknown, or the certificate has no name."),
    "NOT_ADMIN": (PermissionDenied, "It needs an admin token."),
    "CROSS_SITE": (
        PermissionDenied,
        "A server without tokens refuses what a web page may have sent.",
    ),
    "MESSAGE_LIMIT": (ResourceExhausted, "A message of the inference protocol is too large."),
    "GRAPH_LIMIT": (ResourceExhausted, "The graph passes `--max-nodes`, or nests over 8 deep."),
    "MODEL_LIMIT": (ResourceExhausted, "A model is too large, or takes too much work to lower."),
    "WORK_LIMIT": (
        ResourceExhausted,
        "Estimated time, or a loop's real time, passes `--max-work`.",
    ),
    "ITERATION_LIMIT": (ResourceExhausted, "`power_iters` passes `--max-power-iters`."),
    "MEMORY_LIMIT": (ResourceExhausted, "It does not fit in host memory, or in its name's share."),
    "MEMORY_BUSY": (ResourceExhausted, "It would fit but for other tensors. Try again."),
    "GPU_MEMORY_LIMIT": (ResourceExhausted, "Work pinned to a GPU does not fit in its memory."),
    "DISK_LIMIT": (ResourceExhausted, "Storing it would pass `--disk-limit` or a tenant's limit."),
    "DISK_FULL": (ResourceExhausted, "The data directory's disk is full."),
    "SERVER_BUSY": (ResourceExhausted, "Too many requests or sessions at once. Try again."),
    "SESSION_LOST": (
        SessionLost,
        "The session was closed, expired or belongs to another run, or a tensor that was lost "
        "on the cluster cannot be rebuilt.",
    ),
    "NO_SUCH_HANDLE": (NotFound, "The session holds no tensor with that id."),
    "NO_SUCH_GRAPH": (NotFound, "The session holds no graph with that hash."),
    "NO_SUCH_PROFILE": (NotFound, "The server has no open profile with that id."),
    "NO_SUCH_TENSOR": (NotFound, "No tensor is stored under that name."),
    "NO_SUCH_FUNCTION": (NotFound, "No such function or version is published, or shared with you."),
    "NO_SUCH_JOB": (NotFound, "The job never existed, was deleted or has expired."),
    "NO_SUCH_SERVICE": (NotFound, "A health check names a service that is not there."),
    "NO_SUCH_MOUNT": (NotFound, "The server has no mount of that name that you may use."),
    "NO_SUCH_FILE": (NotFound, "The mount has no such file, or the file no such tensor."),
    "BAD_PATH": (InvalidArgument, "A path is malformed, or leads out of its mount."),
    "FOLDER_TAKEN": (InvalidArgument, "A job's output folder holds other files, or is in use."),
    "MOUNT_DENIED": (PermissionDenied, "A mount is read-only, or its store refuses the server."),
    "MOUNT_FULL": (ResourceExhausted, "A writable mount's disk is full."),
    "MOUNT_FAILED": (Unavailable, "A mount's store is down, throttling or failing. Try again."),
    "DATA_LOSS": (DataLoss, "Stored data is missing, or does not match its checksum."),
    "DISK_FAILED": (Unavailable, "The data directory cannot be read or written."),
    "DEVICE_FAILED": (Unavailable, "A GPU that the request needs has failed."),
    "STREAM_ENDED": (
        Unavailable,
        "A newer stream took the session, or the server is stopping.",
    ),
    "SHUTTING_DOWN": (Unavailable, "The server is draining, and takes no new work."),
    "CANCELLED": (Cancelled, "The work was cancelled before it was done."),
    "NO_WORKERS": (Unavailable, "The cluster has had no worker for it for `--worker-timeout`."),
    "CLUSTER_FAILED": (Unavailable, "The server cannot exchange data with its workers."),
    "TIMED_OUT": (DeadlineExceeded, "A call's deadline, or an infer request's `timeout`, ran out."),
    "DEADLINE_NO_WORKERS": (DeadlineExceeded, "The cluster had no worker for it by its deadline."),
    "CRASHED": (
        Internal,
        "A job's item was running alone at three of the server's deaths, or work was running at "
        "the deaths of several workers.",
    ),
    "INTERNAL": (Internal, "A fault in the server."),
}
"""Each reason's exception, and its meaning for `docs/errors.md`."""


def error(reason: str, message: str) -> Error:
    """Makes the exception that goes with one of the `REASONS`."""
    return REASONS[reason][0](message, reason)


def within(context: str, cause: Error) -> Error:
    """Copies an error, and starts its message with `context` unless that is empty.

    The copy has no traceback, so a stored error can be raised many times without keeping frames
    alive.
    """
    copy = type(cause)(f"{context}: {cause}" if context else str(cause), cause.reason)
    copy.request_id, copy.retry_after = cause.request_id, cause.retry_after
    return copy


def received(reason: str, message: str, otherwise: type[Error] = Error) -> Error:
    """Makes the exception for a failure that a server reported.

    A newer server may give a reason that is unknown here. The exception is then an `otherwise`.
    """
    return (REASONS[reason][0] if reason in REASONS else otherwise)(message, reason)


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 34


def quote(value: object) -> str:
    """Formats a caller's value for a one-line message, escaped and cut short."""
    return _SHORT.repr(value)


def printable(text: str) -> str:
    """Escapes the characters that a terminal would act on, including line breaks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for an unknown name, with the closest known name or a list of them."""
    choices = list(known)
    if nearest := difflib.get_close_matches(name[:80].lower(), choices, n=1):
        return f"unknown {kind} {quote(name)}; did you mean {quote(nearest[0])}?"
    if not choices:
        return f"unknown {kind} {quote(name)}; there are none"
    return f"unknown {kind} {quote(name)}; choose from {quote(choices)}"


def format_size(count: int) -> str:
    """Formats a number of bytes in the largest binary unit that suits it."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.4g} {units[power]}"
