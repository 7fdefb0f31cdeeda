"""Files and folders of tensors as a job's items."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ndwire import Item
from ndwire.cli.checkpoints import TensorFile, find_files
from ndwire.errors import InvalidArgument


def files_by_key(paths: Sequence[Path]) -> dict[str, TensorFile]:
    """Finds the tensor files, and keys each by its path from the arguments' common folder."""
    found = [file for path in paths for file in find_files(path)]
    root = os.path.commonpath([_absolute(p if p.is_dir() else p.parent) for p in paths])
    files: dict[str, TensorFile] = {}
    for file in found:
        name = _absolute(file.path).relative_to(root).as_posix()
        key = os.fsencode(name).decode(errors="backslashreplace")
        # Two arguments, or two indexes, may give one file.
        if (duplicate := files.get(key)) and file.names is not None:
            file = file._replace(names=duplicate.names and {*duplicate.names, *file.names})
        files[key] = file
    return files


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def read_items(
    files: dict[str, TensorFile], patterns: Sequence[str], ndim: int | None, split: bool
) -> Iterator[Item]:
    """Yields a job's item for each tensor that passes the filters.

    A pattern may match a tensor's name or its whole key. With `split`, each index of the first axis
    is an item, and `ndim` counts the axes that remain.
    """
    count = 0
    for prefix, file in files.items():
        for entry in file.tensors():
            name, axes = entry.name, len(entry.shape or ())
            key = prefix if name is None else f"{prefix}:{name}"
            texts = (key, file.path.stem if name is None else name)
            if patterns and not any(fnmatchcase(t, p) or t == p for t in texts for p in patterns):
                continue
            splits = split and axes > 0
            if ndim is not None and entry.shape is not None and axes - splits != ndim:
                continue
            tensor = entry.read()
            if splits and not isinstance(tensor, InvalidArgument):
                count += len(tensor)
                yield from (Item(f"{key}[{row}]", tensor[row, ...]) for row in range(len(tensor)))
            else:
                count += 1
                yield Item(key, tensor)
    if not count:
        raise InvalidArgument("those files give no items; check --match, --ndim and --split")
