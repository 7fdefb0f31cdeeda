"""An S3 prefix as a store, through obstore, which the `storage` extra brings.

Requests run on an event loop of the store's own, so that a cancelled reader drops them at once.
Failures are worded here, since obstore's own text names the endpoint and the bucket.
"""

import asyncio
import errno
import logging
import os
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import wait
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store as Bucket

from ndwire._formats.paths import Child, FileChanged
from ndwire.errors import InvalidArgument
from ndwire_server.storage.mounts.store import Names, StoreDown, checkpoint

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_URL = re.compile(r"s3://([A-Za-z0-9._-]+)((?:/[^/\x00-\x1f]+)*)/?")
_TRIES, _FIRST_PAUSE, _RETRY_SECONDS = 6, 0.1, 30.0
_POLL_SECONDS = 0.05
_RANGE_BYTES, _CHUNK_BYTES, _PART_BYTES = 8 << 20, 256 << 10, 8 << 20
_RANGES_AT_ONCE, _PARTS_AT_ONCE = 8, 2
# obstore gives the store's answer only as a part of its message, after the escaped URL.
_STATUS = re.compile(r" - Server returned non-2xx status code: (\d+) ([A-Za-z ]*)")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_PASSING_CODES = ("RequestTimeout", "RequestTimeTooSkewed", "ExpiredToken")
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


class _OddKey(OSError):
    """A listing has a key that obstore cannot take for a path."""


class S3Store:
    """Its endpoint, region and keys come from the standard `AWS_` variables."""

    is_remote = True

    def __init__(self, url: str) -> None:
        if not (found := _URL.fullmatch(url)) or {".", ".."} & set(found[2].split("/")):
            raise InvalidArgument("the URL must be s3://BUCKET or s3://BUCKET/PREFIX, with no keys")
        # obstore would ask the metadata service anyway.
        is_disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        if is_disabled and not any(map(os.environ.get, _CREDENTIALS)):
            raise InvalidArgument(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for a public bucket "
                "AWS_SKIP_SIGNATURE=true"
            )
        self._prefix = tuple(found[2].split("/")[1:])
        try:
            self.reader = _bucket(found[1], {"max_retries": 0})
            # Only obstore can repeat one part of an upload, or one page of a listing.
            limit = timedelta(seconds=_RETRY_SECONDS)
            self._patient = _bucket(found[1], {"max_retries": _TRIES - 1, "retry_timeout": limit})
        except exceptions.BaseError as cause:
            raise InvalidArgument(_first_line(cause)) from None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="ndwire-s3", daemon=True).start()

    def check(self) -> None:
        self._has_objects(())

    def is_folder(self, names: Names) -> bool:
        return not names or self._has_objects(names)

    def children(self, names: Names) -> list[Child]:
        key = self._key(names)
        listing = partial(self._patient.list_with_delimiter_async, key)
        found = self.run(retried(listing, only_if_cut=True))
        start = len(key) + bool(key)
        # Some tools mark a folder with an empty object of the folder's own name.
        files = [Child(name, False) for x in found["objects"] if (name := x["path"][start:])]
        return files + [Child(each[start:], True) for each in found["common_prefixes"]]

    def open(self, names: Names) -> "_Object":
        if not names:
            raise IsADirectoryError("it is a folder")
        key = self._key(names)
        found = self.run(retried(lambda: self.reader.head_async(key)))
        if not found["e_tag"]:
            raise OSError("the store gives it no ETag, so a change to it would go unnoticed")
        return _Object(self, key, found["size"], found["e_tag"])

    def write(self, names: Names, pieces: Iterable[memoryview], replace: bool) -> None:
        key, parts = self._key(names), _parts(pieces)
        first, second = next(parts), next(parts, None)
        try:
            if second is None or not replace:
                whole = b"".join([first, second or b"", *parts])
                mode: Any = "overwrite" if replace else "create"
                self._patient.put(key, whole, mode=mode, use_multipart=False)
            else:
                every = chain([first, second], parts)
                self._patient.put(
                    key, every, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
                )
        except exceptions.BaseError as cause:
            raise _translated(cause) from None
        except FileNotFoundError:
            raise StoreDown("its store has lost the bucket, or the upload") from None

    def delete(self, names: Names) -> None:
        self.run(retried(lambda: self.reader.delete_async(self._key(names))))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Waits for work on the store's loop, and drops it if this thread's work is cancelled."""
        # Popped from its list, so that no cycle through an exception keeps the caller's buffer.
        futures = [asyncio.run_coroutine_threadsafe(work, self._loop)]
        try:
            while not wait(futures, _POLL_SECONDS).done:
                checkpoint()
        finally:
            futures[0].cancel()
        return futures.pop().result()

    def _key(self, names: Names) -> str:
        return "/".join((*self._prefix, *names))

    def _has_objects(self, names: Names) -> bool:
        async def first_page() -> bool:
            return bool(await anext(self.reader.list(self._key(names), chunk_size=1), None))

        try:
            return self.run(retried(first_page))
        except _OddKey:
            return True


class _Object:
    """One version of an object. Every read names its ETag, so none can give another's bytes."""

    def __init__(self, store: S3Store, key: str, size: int, etag: str) -> None:
        self._store, self._key, self._etag = store, key, etag
        self.size = size
        self.version = etag.strip('"')

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise FileChanged
        if failure := self._store.run(self._fill(offset, buffer)):
            raise failure()

    def close(self) -> None:
        pass

    async def _fill(self, offset: int, buffer: memoryview) -> Callable[[], OSError] | None:
        """Reads ranges side by side. Gives the maker of a failure, which holds no buffer."""
        starts = iter(range(0, len(buffer), _RANGE_BYTES))
        failures: list[tuple[type[OSError], tuple[Any, ...]]] = []

        async def take_ranges() -> None:
            try:
                while not failures and (start := next(starts, None)) is not None:
                    await self._fill_range(offset + start, buffer[start : start + _RANGE_BYTES])
            except (FileChanged, FileNotFoundError):
                failures.append((FileChanged, ()))
            except OSError as cause:
                failures.append((type(cause), cause.args))

        count = min(-(-len(buffer) // _RANGE_BYTES), _RANGES_AT_ONCE)
        await asyncio.gather(*(take_ranges() for _ in range(count)))
        return partial(failures[0][0], *failures[0][1]) if failures else None

    async def _fill_range(self, offset: int, buffer: memoryview) -> None:
        done = 0

        async def rest() -> None:
            nonlocal done
            if done == len(buffer):
                return
            span = offset + done, offset + len(buffer)
            reply = await self._store.reader.get_async(
                self._key, options={"range": span, "if_match": self._etag}
            )
            # Not every store that speaks S3 heeds If-Match.
            if reply.meta["e_tag"] != self._etag:
                raise FileChanged
            async for chunk in reply.stream(_CHUNK_BYTES):
                buffer[done : done + len(chunk)] = chunk
                done += len(chunk)
            if done < len(buffer):
                raise FileChanged

        await retried(rest)


def _bucket(name: str, retries: "RetryConfig") -> Bucket:
    endpoints = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    options: ClientConfig = {
        "allow_http": next(filter(None, endpoints), "").startswith("http://"),
        "connect_timeout": timedelta(seconds=5),
        "read_timeout": timedelta(seconds=20),
        "timeout": timedelta(seconds=120),
    }
    return Bucket(name, client_options=options, retry_config=retries)


async def retried(request: Callable[[], Awaitable[Result]], only_if_cut: bool = False) -> Result:
    """Makes a request, and repeats it a few times while the store is down or throttling.

    `only_if_cut` is for a listing that obstore retries, which it does not after a page has begun.
    """
    end, tries = time.monotonic() + _RETRY_SECONDS, 0
    while True:
        try:
            return await request()
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
        except exceptions.BaseError as cause:
            if not isinstance(_translated(cause), StoreDown):
                raise _translated(cause) from None
            may_repeat = "ListResponseBody" in str(cause) if only_if_cut else time.monotonic() < end
            if (tries := tries + 1) == _TRIES or not may_repeat:
                log.warning("giving up on S3 for now: %s", _first_line(cause))
                raise _translated(cause) from None
        await asyncio.sleep(_FIRST_PAUSE * 2 ** (tries - 1) * random.uniform(0.5, 1))


def _translated(cause: exceptions.BaseError) -> OSError:
    if isinstance(cause, exceptions.AlreadyExistsError):
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    if isinstance(cause, exceptions.PreconditionError):
        return FileChanged()
    text = str(cause)
    if not (status := _STATUS.search(text)):
        if isinstance(cause, exceptions.InvalidPathError) or "InvalidPath" in text:
            return _OddKey("an object's key there has an empty part, or a control character")
        return StoreDown("its store cannot be reached, or broke the connection")
    number, code = int(status[1]), _CODE.search(text)
    answer = f"its store answered {number} {code[1] if code else status[2]}"
    if number in (408, 409, 429) or number >= 500 or (code and code[1] in _PASSING_CODES):
        return StoreDown(answer)
    return PermissionError(answer) if number in (401, 403) else OSError(answer)


def _first_line(cause: Exception) -> str:
    return str(cause).partition("\n")[0][:500]


def _parts(pieces: Iterable[memoryview]) -> Iterator[bytes]:
    """Cuts bytes into the parts of an upload. There is at least one, and the last may be empty."""
    part = bytearray()
    for piece in pieces:
        while len(part) + len(piece) > _PART_BYTES:
            room = _PART_BYTES - len(part)
            yield b"".join([part, piece[:room]])
            part, piece = bytearray(), piece[room:]
        part += piece
    yield bytes(part)
