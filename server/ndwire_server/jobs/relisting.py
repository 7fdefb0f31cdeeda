"""Finds failed items again in the mounts' files, as those are now."""

from collections.abc import Iterator
from typing import NamedTuple

from ndwire._formats.cursors import Cursor, read_cursor
from ndwire._formats.diagnosis import file_errors, suffix_of
from ndwire._formats.items import Filters, fits
from ndwire._formats.paths import exists
from ndwire._formats.selection import Found, items_of, select
from ndwire._formats.walk import FAULTS, Want, depths_reached, parse_globs
from ndwire.errors import Error, error, quote, received, within
from ndwire.ops.spec import Spec
from ndwire.v1 import job_pb2, stream_pb2, tensor_pb2
from ndwire.wire.tensors import decode_spec
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import checkpoint


class FailedItem(NamedTuple):
    """An item of a job over files. Without a path in `file`, it can only fail as before."""

    key: str
    file: tensor_pb2.FileTensor
    failure: stream_pb2.Failure | None = None


def failed_items(batch: job_pb2.ItemBatch) -> list[FailedItem]:
    """Takes apart a kept batch of a job over files."""
    items = {
        x.position: FailedItem(batch.keys[x.position], x.file, x.failure) for x in batch.failures
    }
    for group in batch.groups:
        for row, position in enumerate(group.positions):
            file = tensor_pb2.FileTensor()
            file.CopyFrom(group.inputs[0].file)
            if group.stacked:
                file.rows.start += row
                file.rows.stop = file.rows.start + 1
            items[position] = FailedItem(batch.keys[position], file)
    return [items[position] for position in range(len(batch.keys))]


class Relisting(NamedTuple):
    """The globs and filters of a tenant's job. `walk` names the listings that are remembered."""

    mounts: Mounts
    tenant: str
    globs: list[str]
    filters: Filters
    walk: str

    def find(self, item: FailedItem, after: str) -> Iterator[Found]:
        """Yields the items that now take the place of a failed one, from a cursor on.

        Rows stay the same rows. A tensor or a file is filtered and cut up afresh. What is found
        has no path in its cursor if it is the whole item's failure.
        """
        file, parts = item.file, tuple(item.file.path.split("/"))
        start = read_cursor(after) if after else Cursor(self.walk, parts)
        if not start.parts:
            return
        try:
            if item.failure and not file.path:
                raise received(item.failure.reason, item.failure.message)
            if file.HasField("rows"):
                yield from () if after else [self._rows(item, start)]
            elif file.HasField("name") or file.HasField("spec"):
                entry = self.mounts.entry(self.tenant, _as_it_is(file))
                steps = items_of([entry], self.filters, start)
                yield from (step for step in steps if isinstance(step, Found))
            else:
                yield from self._in_path(parts, start, is_begun=bool(after))
        except Error as cause:
            if file.path and not isinstance(cause, FAULTS):
                raise
            yield Found(item.key, Cursor(self.walk), failure=within("", cause))

    def _rows(self, item: FailedItem, place: Cursor) -> Found:
        entry = self.mounts.entry(self.tenant, _as_it_is(item.file))
        spec = entry.spec(rows := range(item.file.rows.start, item.file.rows.stop))
        spec = Spec(spec.dtype, spec.shape[self.filters.split :])
        return Found(item.key, place, entry, rows, spec)

    def _in_path(self, parts: tuple[str, ...], start: Cursor, is_begun: bool) -> Iterator[Found]:
        """Yields what the globs select of a file, a folder or a shard index that was unreadable."""
        root, path, globs, until = self.mounts.root(self.tenant), "/".join(parts), self.globs, parts
        wants = parse_globs(root, globs)
        if via_index := [
            path if want.tensor is None else f"{path}:{want.tensor}"
            for want in wants
            if suffix_of(parts[-1]) == ".json" and len(parts) in depths_reached(want, parts)
        ]:
            globs, until, start = via_index, (), start if is_begun else Cursor(self.walk)
        match, ndim, split, block_rows = self.filters
        for found in select(
            *(root, globs, match, ndim),
            split=split,
            block_rows=block_rows,
            after=str(start),
            until=until,
            checkpoint=checkpoint,
        ):
            is_begun = True
            # Shards that the globs reach by any other way than the index have been items already.
            if found.place.parts[: len(parts)] == parts or not _is_reached(found, wants):
                yield found
        with file_errors("read", place := self.mounts.resolve(self.tenant, path)):
            is_gone = not (is_begun or exists(place))
        if is_gone:
            raise error("NO_SUCH_FILE", f"there is no file {quote(path)}")


def _is_reached(found: Found, wants: list[Want]) -> bool:
    """Whether a glob selects an item by naming its file, or a folder above that."""
    name = found.entry.name if found.entry else None
    return any(
        depths_reached(want, found.place.parts)
        for want in wants
        if name is None or want.tensor is None or fits(name, want.tensor)
    )


def renew_versions(batch: job_pb2.ItemBatch, mounts: Mounts, tenant: str) -> None:
    """Has the file tensors that a client named be read as they are now, if they have their forms.

    Any other keeps its version, and so fails with what is wrong with it.
    """
    for file in (x.file for group in batch.groups for x in group.inputs if x.HasField("file")):
        checkpoint()
        rows = range(file.rows.start, file.rows.stop) if file.HasField("rows") else None
        try:
            entry = mounts.entry(tenant, _as_it_is(file))
            if entry.spec(rows).form == decode_spec(file.spec).form:
                file.version = entry.version
        except FAULTS:
            continue


def _as_it_is(file: tensor_pb2.FileTensor) -> tensor_pb2.FileTensor:
    return tensor_pb2.FileTensor(path=file.path, name=file.name if file.HasField("name") else None)
