"""One line an event, as text or JSON, with the id of the request that it belongs to."""

import json
import logging
import os
import threading
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import ParamSpec, TypeVar

from ndwire.errors import printable
from ndwire.wire.headers import Headers

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _TaggedId(str):
    """A request's id that carries its caller's headers, so that they go wherever the id goes."""

    headers: Headers


def tagged(request_id: str, headers: Headers | None) -> str:
    """Returns an equal id, with which every line of the log also gets these headers."""
    if not headers:
        return request_id
    result = _TaggedId(request_id)
    result.headers = headers
    return result


def headers_of(request_id: str) -> Headers | None:
    return request_id.headers if isinstance(request_id, _TaggedId) else None


class _Current(threading.local):
    request_id = ""


current = _Current()


def for_this_request(task: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps a task for another thread, so that what it logs has this thread's request id."""
    request_id = current.request_id

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        current.request_id = request_id
        try:
            return task(*args, **kwargs)
        finally:
            current.request_id = ""

    return run


def trace(cause: BaseException) -> str:
    """Formats an exception's type and frames on one line.

    An exception's own message is left out, since it may quote a tensor's elements.
    """
    frames = traceback.extract_tb(cause.__traceback__)
    places = " > ".join(f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames)
    return f"Traceback of {type(cause).__name__}: {places}"


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": moment, "level": record.levelname, "message": record.getMessage()}
        fields = {"request_id": current.request_id, **getattr(record, "fields", {})}
        if headers := headers_of(fields["request_id"]):
            fields |= {"x_request_id": headers.x_request_id, "traceparent": headers.traceparent}
        if record.exc_info and (cause := record.exc_info[1]):
            fields["trace"] = trace(cause)
        fields = {key: value for key, value in fields.items() if value != ""}
        if self._as_json:
            return json.dumps(head | fields)
        pairs = (f"{key}={_word(value)}" for key, value in fields.items())
        return printable(" ".join([*head.values(), *pairs]))


def _word(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if " " in text or '"' in text else text


def configure(level: str, as_json: bool) -> None:
    """Sends the log to standard error: ndwire's from `level` up, and libraries' warnings."""
    # gRPC writes lines in a format of its own, several for each failed TLS handshake.
    if as_json or level != "debug":
        os.environ.setdefault("GRPC_VERBOSITY", "NONE" if as_json else "ERROR")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name in ("ndwire", "ndwire_server"):
        logging.getLogger(name).setLevel(level.upper())
