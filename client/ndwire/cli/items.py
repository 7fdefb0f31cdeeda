"""Files and folders of tensors as a job's items."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod
from pathlib import Path

from ndwire import Item
from ndwire._formats.dense import Dense
from ndwire._formats.entry import Entry
from ndwire._formats.items import Filters, key_of
from ndwire.cli.checkpoints import TensorFile, find_files
from ndwire.cli.inputs import read_entry
from ndwire.errors import InvalidArgument

_READ_BYTES = 16 << 20
_MAX_ITEMS_A_READ = 1 << 14


def files_by_key(paths: Sequence[Path]) -> dict[str, TensorFile]:
    """Finds the tensor files, and keys each by its path from the arguments' common folder."""
    files_of = [(path, find_files(path)) for path in paths]
    folders = [
        # A Zarr folder counts as a file.
        path if path.is_dir() and files[0].path != path else _absolute(path).parent
        for path, files in files_of
    ]
    root = os.path.commonpath([*map(_absolute, folders)])
    files: dict[str, TensorFile] = {}
    for file in (file for _, found in files_of for file in found):
        key = key_of(_absolute(file.path).relative_to(root).as_posix(), None)
        # Two arguments, or two indexes, may give one file.
        if (duplicate := files.get(key)) and file.names is not None:
            file = file._replace(names=duplicate.names and {*duplicate.names, *file.names})
        files[key] = file
    return files


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def read_items(
    files: dict[str, TensorFile],
    patterns: Sequence[str],
    ndim: int | None,
    split: bool,
    block_rows: int = 0,
) -> Iterator[Item]:
    """Yields a job's items from the tensors that pass the filters, which `Filters` describes."""
    filters, count = Filters(patterns, ndim, split, block_rows), 0
    for prefix, file in files.items():
        for entry in file.tensors():
            if filters.admits(key := key_of(prefix, entry.name), entry):
                for item in _items(key, entry, filters):
                    count += 1
                    yield item
    if not count:
        raise InvalidArgument("those files give no items; check --match, --ndim and --split")


def _items(key: str, entry: Entry, filters: Filters) -> Iterator[Item]:
    """Yields one tensor's items. Its own fault is an item, and its file's is raised."""
    if isinstance(entry.source, InvalidArgument) and entry.source.reason == "BAD_TENSOR":
        yield Item(key, entry.source)
        return
    if entry.dtype is None or not entry.shape or not (filters.split or filters.block_rows):
        yield Item(key, read_entry(entry))
        return
    item_bytes = (filters.block_rows or 1) * prod(entry.shape[1:]) * entry.dtype.itemsize
    # A format that needs much scratch memory for a row reads that much in any case.
    read_bytes = max(_READ_BYTES, entry.scratch_bytes(range(min(1, entry.shape[0]))))
    count = min(max(1, read_bytes // max(1, item_bytes)), _MAX_ITEMS_A_READ)
    if isinstance(entry.source, Dense) and not entry.source.suits_blocks:
        count = entry.shape[0]
    cuts = ((name, rows) for name, rows in filters.cut(key, entry) if rows is not None)
    while batch := list(islice(cuts, count)):
        first = batch[0][1].start
        block = entry.read(range(first, batch[-1][1].stop))
        for name, rows in batch:
            piece = block[rows.start - first : rows.stop - first]
            yield Item(name, piece[0, ...] if filters.split else piece)
