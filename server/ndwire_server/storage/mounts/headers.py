"""Finds a file's tensor by name, and remembers the headers that were read for that."""

from collections.abc import Mapping
from contextlib import closing

from ndwire._cache import SizedCache
from ndwire._formats.diagnosis import BINARY, file_errors, format_of
from ndwire._formats.entry import Entry
from ndwire._formats.files import find_tensor, pick, tensors_in
from ndwire._formats.paths import FileChanged, FilePath, exists
from ndwire.errors import Error, error, quote, unknown

_CAPACITY = 32 << 20
_ENTRY_BYTES = 768


class Headers:
    """A bounded cache of files' entries. Its callers have checked that they may use the path."""

    def __init__(self) -> None:
        self._cache = SizedCache[str, Mapping[str | None, Entry]](_CAPACITY)

    def entry(self, path: FilePath, name: str | None, version: str) -> Entry:
        """Finds a tensor in that version of its file, or with no version in the file as it is."""
        try:
            found = self._find(path, name, version)
        except Error as cause:
            if cause.reason == "BAD_FILE" and not exists(path):
                raise error("NO_SUCH_FILE", f"there is no file {quote(str(path))}") from None
            raise
        if version and found.version not in ("", version):
            raise changed(path)
        return found

    def _find(self, path: FilePath, name: str | None, version: str) -> Entry:
        if format_of(path) == ".json":
            return find_tensor(path, name)
        # Only a name gives the parts of a sparse matrix, so the two kinds of look-up differ.
        key = f"{name is None} {path}"
        known = _named(self._cache.get(key) or {}, name)
        if known and known.version and known.version == (version or current_version(path)):
            return known
        entries = tensors_in(path, sparse_parts=name is not None)
        by_name = {entry.name: entry for entry in entries}
        size = len(key) + sum(_ENTRY_BYTES + len(each or "") for each in by_name)
        self._cache.put(key, by_name, size)
        if found := _named(by_name, name):
            return found
        if version and all(entry.version != version for entry in entries):
            raise changed(path)
        if name is None:
            return pick(path, entries, name)
        why = unknown("tensor", name, filter(None, by_name))
        raise error("NO_SUCH_FILE", f"cannot read {str(path)!r}: {why}")


def _named(entries: Mapping[str | None, Entry], name: str | None) -> Entry | None:
    return next(iter(entries.values())) if name is None and len(entries) == 1 else entries.get(name)


def current_version(path: FilePath) -> str | None:
    """Gives a file's version without reading it, or None for a Zarr folder."""
    if format_of(path) not in BINARY:
        return None
    with file_errors("read", path), closing(path.open()) as file:
        return file.version


def changed(path: FilePath) -> Error:
    return error("FILE_CHANGED", f"cannot read {str(path)!r}: {FileChanged()}")


def require_unchanged(entry: Entry) -> None:
    if current_version(entry.path) not in (None, entry.version):
        raise changed(entry.path)
