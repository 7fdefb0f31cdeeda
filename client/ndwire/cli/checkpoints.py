"""Finds the tensor files in local folders and sharded models, and refuses a model in part."""

import sys
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ndwire._formats.diagnosis import BINARY, file_errors, format_of, identify, looks_like_tensors
from ndwire._formats.entry import Entry
from ndwire._formats.files import is_zarr, tensors_in
from ndwire._formats.paths import LocalPath
from ndwire._formats.shards import (
    abbreviate,
    gaps_in_numbering,
    is_index,
    lacks_shards,
    lacks_tensors,
    shards_of,
)
from ndwire._formats.walk import is_hidden
from ndwire.errors import InvalidArgument, printable


class TensorFile(NamedTuple):
    """A file of tensors, which may be one shard of a model, or a Zarr folder."""

    path: Path
    names: Collection[str] | None = None
    """For a shard, the tensors that the index assigns to it. None means all in the file."""

    def tensors(self) -> list[Entry]:
        entries = tensors_in(LocalPath(self.path))
        return [entry for entry in entries if self.names is None or entry.name in self.names]


def _shards(index: Path) -> list[TensorFile]:
    """Returns a model's shards, after checking that they hold every tensor in the index."""
    listed = {
        index.parent.joinpath(*way): names for way, names in shards_of(LocalPath(index)).items()
    }
    with file_errors("read", index):
        if missing := [shard.name for shard in listed if not shard.exists()]:
            raise ValueError(lacks_shards(missing, len(listed)))
        for shard, names in listed.items():
            present = {entry.name or "" for entry in TensorFile(shard).tensors()}
            if lacking := names - present:
                raise ValueError(lacks_tensors(LocalPath(shard), lacking))
            _warn_skipped(shard, present - names, "which the index does not list there")
    return [TensorFile(shard, listed[shard]) for shard in sorted(listed)]


def _warn_skipped(where: Path, names: Collection[str], why: str) -> None:
    """Says on stderr which names were left out, if any were."""
    if names:
        print(printable(f"In {str(where)!r}, left out {abbreviate(names)}, {why}"), file=sys.stderr)


def find_files(path: Path) -> list[TensorFile]:
    """Returns the tensor files at a path: itself, an index's shards, or a folder's files."""
    is_folder = LocalPath(path).is_folder()
    if format_of(path) == ".json" and not is_folder:
        return _shards(path)
    with file_errors("read", path):
        if not is_folder or is_zarr(LocalPath(path)):
            TensorFile(path).tensors()
            return [TensorFile(path)]
        skipped: list[Path] = []
        found = sorted(_walk(path, skipped), key=lambda file: file.path)
        if not found:
            for other in map(LocalPath, skipped):
                if other.is_folder() and is_zarr(other):
                    tensors_in(other)
                if why := identify(other):
                    raise InvalidArgument(f"cannot read {str(other)!r}: {why}")
            raise ValueError(f"it holds no {', '.join(BINARY[:-1])} or {BINARY[-1]} file")
    names = [other.relative_to(path).as_posix() for other in skipped]
    _warn_skipped(path, names, "as other formats and links to folders are not read")
    return found


def _walk(folder: Path, skipped: list[Path]) -> Iterator[TensorFile]:
    """Yields the tensor files under a folder.

    It appends to `skipped` the links to folders, and the files that seem to hold tensors in a
    format that is not read.
    """
    children = sorted(each for each in LocalPath(folder).children() if not is_hidden(each.name))
    indexes = [folder / child.name for child in children if is_index(child.name)]
    shards = [shard for index in indexes for shard in _shards(index)]
    yield from shards
    listed, unlisted = {shard.path for shard in shards}, []
    for name, is_folder, is_link in children:
        if (path := folder / name) in listed:
            continue
        if is_folder and not is_link:
            if not is_zarr(LocalPath(path)):
                yield from _walk(path, skipped)
            elif find_spec("zarr"):
                yield TensorFile(path)
            else:
                skipped.append(path)
        elif indexes and format_of(path) == ".safetensors":
            unlisted.append(name)
        elif format_of(path) in BINARY:
            yield TensorFile(path)
        elif is_folder or looks_like_tensors(name):
            skipped.append(path)
    _warn_skipped(folder, unlisted, "which the shard index does not name")
    if not indexes and (gap := next(gaps_in_numbering(child.name for child in children), None)):
        with file_errors("read", folder):
            raise ValueError(lacks_shards(*gap))
