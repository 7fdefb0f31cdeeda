"""Lists the arrays of a Zarr folder, of version 2 or 3. This module needs the `storage` extra."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from ndwire._formats.documents import read_json
from ndwire._formats.entry import Entry, unreadable_tensor
from ndwire._formats.paths import FileChanged, FilePath, join, open_if_there
from ndwire._formats.zarr_arrays import Document, array_entry

_REMOTE_READERS = 16
_MAX_DEPTH = 32


def zarr_entries(root: FilePath) -> list[Entry]:
    """Describes the array that a folder is, or all the arrays in its group by their paths there."""
    document = _node(root)
    if document is None:
        raise FileChanged
    if not _is_group(document):
        return [array_entry(root, None, document)]
    if (copies := _consolidated(root, document)) is not None:
        entries = [_copied_entry(root, name, copy) for name, copy in copies.items()]
    else:
        with ThreadPoolExecutor(_REMOTE_READERS) as pool:
            entries = list(_members(root, (), pool.map if root.is_remote else map))
    return sorted(entries, key=lambda entry: entry.name or "")


def _document(path: FilePath) -> Document | None:
    if (file := open_if_there(path)) is None:
        return None
    with closing(file):
        try:
            fields = read_json(file)
        except ValueError as cause:
            raise ValueError(f"its {path.name} is damaged ({cause})") from None
    if not isinstance(fields, dict):
        raise ValueError(f"its {path.name} is no Zarr metadata")
    return Document(fields, path, file.version)


def _node(folder: FilePath) -> Document | None:
    found = (_document(folder / name) for name in ("zarr.json", ".zarray", ".zgroup"))
    return next(filter(None, found), None)


def _is_group(document: Document) -> bool:
    return document.path.name == ".zgroup" or document.fields.get("node_type") == "group"


def _consolidated(root: FilePath, group: Document) -> dict[str, Document] | None:
    """Returns a group's copies of its arrays' metadata, or None if it keeps none."""
    if group.path.name == ".zgroup":
        copies = _document(root / ".zmetadata")
        if copies is None or not isinstance(fields := copies.fields.get("metadata"), dict):
            return None
        return {
            key.removesuffix("/.zarray"): copies._replace(fields=each)
            for key, each in fields.items()
            if key.endswith("/.zarray")
        }
    match group.fields:
        case {"consolidated_metadata": {"metadata": dict(fields)}}:
            return {
                name: group._replace(fields=each)
                for name, each in fields.items()
                if not (isinstance(each, dict) and each.get("node_type") == "group")
            }
    return None


def _copied_entry(root: FilePath, name: str, copy: Document) -> Entry:
    if {"", ".", ".."} & set(name.split("/")) or "\\" in name:
        return unreadable_tensor(root, name, None, "is outside its group")
    return array_entry(root, name, copy)


def _members(root: FilePath, parts: tuple[str, ...], each: Any) -> Iterator[Entry]:
    """Yields the arrays under a group. `each` is `map`, or a pool's."""
    if len(parts) > _MAX_DEPTH:
        raise ValueError("its groups are nested too deeply")
    group = join(root, parts)

    def member(name: str) -> Document | Entry | None:
        try:
            return _node(group / name)
        except (OSError, ValueError) as cause:
            why = f"cannot be opened: {getattr(cause, 'strerror', None) or cause}"
            return unreadable_tensor(root, "/".join((*parts, name)), None, why)

    children = [child for child in group.children() if child.is_folder]
    for child, found in zip(children, each(member, [c.name for c in children]), strict=True):
        here = (*parts, child.name)
        if isinstance(found, Entry):
            yield found
        elif found and not _is_group(found):
            yield array_entry(root, "/".join(here), found)
        # Links to groups could go round in circles.
        elif found and not child.is_link:
            yield from _members(root, here, each)
