"""Lists the next page of a job's files, as a batch whose items say where their elements lie.

The job keeps its selection and its cursor under the role `files`, and the graph for each spec of
item under the role `choice`.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from ndwire._formats.dense import Dense
from ndwire._formats.entry import Entry
from ndwire._formats.items import Filters
from ndwire._formats.selection import Found, select_page
from ndwire._formats.stamps import Chunked, Stamp, stamp
from ndwire.errors import Error, error, quote
from ndwire.ops.spec import Form, Spec
from ndwire.v1 import file_pb2, job_pb2, stream_pb2, tensor_pb2
from ndwire.wire.jobs import MAX_ITEMS, MAX_TEXT_BYTES
from ndwire.wire.tensors import encode_spec
from ndwire_server.jobs.results import MAX_MESSAGE_BYTES
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import cancelled_by, checkpoint

SELECTION, PLACE = ("files", "selection"), ("files", "place")

# A page ends early after this long, so that a client sees progress and no proxy gives up.
_PAGE_SECONDS = 2.0


class Place(NamedTuple):
    """Where a job's listing goes on."""

    cursor: str = ""
    tensor: str = ""
    """The key of the last tensor that was listed, which may have more blocks."""
    version: str = ""
    """Its version, which those blocks get even if the file has changed between the pages."""

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Place":
        return cls(*json.loads(data))


class Page(NamedTuple):
    batch: job_pb2.ItemBatch
    place: Place | None
    """None after the last page."""
    needed: list[Spec]
    """The specs that have no choice of graph. The batch ends before the first such item."""


def choice_name(spec: Spec) -> tuple[str, str]:
    """The role and name under which a job holds the `GraphChoice` for a spec."""
    return "choice", str(spec)


def next_page(
    mounts: Mounts,
    tenant: str,
    selection: file_pb2.FileSelection,
    place: Place,
    choose: Callable[[Spec], job_pb2.GraphChoice | None],
    cancelled: threading.Event,
) -> Page:
    """Lists the items after a place. It reads headers, and no elements."""
    root, globs, filters = mounts.root(tenant), list(selection.globs), filters_of(selection)
    with cancelled_by(cancelled):
        found, cursor = select_page(
            root, globs, filters, place.cursor, MAX_ITEMS, _PAGE_SECONDS, checkpoint
        )
        deadline = time.monotonic() + _PAGE_SECONDS
        batch, after, needed = write_items(found, place, selection.split, choose, deadline)
    if len(batch.keys) < len(found):
        cursor = found[len(batch.keys) - 1].cursor if batch.keys else place.cursor
    return Page(batch, after._replace(cursor=cursor) if cursor or needed else None, needed)


def filters_of(selection: file_pb2.FileSelection) -> Filters:
    ndim = selection.ndim if selection.HasField("ndim") else None
    return Filters(list(selection.match), ndim, selection.split, selection.block_rows)


def write_items(
    found: Sequence[Found],
    place: Place,
    is_split: bool,
    choose: Callable[[Spec], job_pb2.GraphChoice | None],
    deadline: float = math.inf,
) -> tuple[job_pb2.ItemBatch, Place, list[Spec]]:
    """Makes a batch of items, which ends before the first that has no choice of graph.

    It also ends at the deadline, since stamping chunks takes time. Beside it come the place with
    its last tensor, and the specs that have no choice.
    """
    specs = {each.spec.form: each.spec for each in found if each.spec}
    choices = {form: choose(spec) for form, spec in specs.items()}
    writer = _BatchWriter(place, is_split, choices)
    for each in takewhile(lambda each: not each.spec or choices[each.spec.form], found):
        writer.add(each)
        if time.monotonic() > deadline:
            break
    return writer.batch, writer.place, [specs[form] for form in specs if not choices[form]]


class _BatchWriter:
    """Writes items. A tensor's consecutive rows are one stacked group, and other items one each."""

    def __init__(
        self, place: Place, is_split: bool, choices: dict[Form, job_pb2.GraphChoice | None]
    ) -> None:
        self.batch = job_pb2.ItemBatch()
        self.place = place
        self._is_split = is_split
        self._choices = choices
        self._previous: Found | None = None
        """The last item, if the next row of its tensor could join its group."""
        self._stamped: tuple[Entry, Stamp] | None = None
        """The last stamp that was taken, which serves all the rows of its band."""

    def add(self, found: Found) -> None:
        position, key = len(self.batch.keys), found.key
        previous, self._previous = self._previous, None
        if len(data := key.encode()) > MAX_TEXT_BYTES:
            self.batch.keys.append(data[:MAX_TEXT_BYTES].decode(errors="ignore"))
            why = f"the key {quote(key)} has over {MAX_TEXT_BYTES} bytes; give it a shorter name"
            self._fail(position, _failure(error("BAD_ARGUMENT", why)))
            return
        self.batch.keys.append(key)
        if found.failure or not found.spec:
            assert found.failure
            file = self._fail(position, _failure(found.failure)).file
            path = "/".join(found.place.parts)
            # A path that is not UTF-8 is escaped in the key, and no message could carry it.
            if key.startswith(path):
                file.path = path
                if key != path:
                    file.name = key[len(path) + 1 :]
            return
        choice = self._choices[found.spec.form]
        assert choice
        if choice.HasField("failure"):
            self._write_file(self._fail(position, choice.failure).file, found)
            return
        is_row = self._is_split and found.rows is not None
        if previous and self._continues(previous, found):
            group = self.batch.groups[-1]
            file = group.inputs[0].file
            file.rows.stop += 1
            file.spec.shape[0] += 1
        else:
            group = self.batch.groups.add(graph=choice.graph, stacked=is_row)
            self._write_file(group.inputs.add().file, found)
        group.positions.append(position)
        self._previous = found if is_row else None

    def _fail(self, position: int, failure: stream_pb2.Failure) -> job_pb2.ItemFailure:
        return self.batch.failures.add(position=position, failure=failure)

    def _write_file(self, file: tensor_pb2.FileTensor, found: Found) -> None:
        entry, rows, spec = found.entry, found.rows, found.spec
        assert entry
        assert spec
        if (key := entry.key) != self.place.tensor:
            self.place = Place(tensor=key, version=entry.version)
        file.path, file.version = str(entry.path), self.place.version
        file.spec.CopyFrom(encode_spec(spec))
        if isinstance(source := entry.source, Dense) and source == Dense(source.offset, spec.dtype):
            file.offset.bytes, file.offset.version = source.offset, entry.version
        if entry.name is not None:
            file.name = entry.name
        if rows is not None:
            file.rows.start, file.rows.stop = rows.start, rows.stop
            if self._is_split:
                file.spec.shape.insert(0, 1)
            if not isinstance(source, Dense) and isinstance(source, Chunked):
                band, file.stamp.digest = self._stamp(entry, source, source.band(rows))
                file.stamp.band.start, file.stamp.band.stop = band.start, band.stop

    def _stamp(self, entry: Entry, source: Chunked, band: range) -> Stamp:
        if not (self._stamped and self._stamped[0] is entry and self._stamped[1].band == band):
            self._stamped = entry, stamp(source, band, entry.path.is_remote, checkpoint)
        return self._stamped[1]

    def _continues(self, previous: Found, found: Found) -> bool:
        """Whether an item is the row after another, and lies in the same chunks."""
        entry, rows, before = found.entry, found.rows, previous.rows
        if not (previous.entry is entry and rows and before and before.stop == rows.start):
            return False
        stamped = self._stamped
        return not stamped or stamped[0] is not entry or rows.start in stamped[1].band


def _failure(cause: Error) -> stream_pb2.Failure:
    text = str(cause).encode(errors="backslashreplace")[:MAX_MESSAGE_BYTES]
    return stream_pb2.Failure(reason=cause.reason or "", message=text.decode(errors="ignore"))
