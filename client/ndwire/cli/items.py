"""Files and folders of tensors as a job's items."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ndwire import Item
from ndwire.cli import files
from ndwire.errors import InvalidArgument

_FORMATS = (".npy", *files.ARCHIVES)


def find_files(paths: Sequence[Path]) -> dict[str, Path]:
    """The tensor files, each by its path from the folder that holds all of the arguments."""
    found: list[Path] = []
    for path in paths:
        with files.naming("read", path):
            path.stat()
            inside = sorted(_walk(path)) if path.is_dir() else [path] * _is_tensors(path)
            if not inside:
                verb = "holds no" if path.is_dir() else "is no"
                raise ValueError(f"it {verb} {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} file")
        found += inside
    # Links are not resolved: in a model cache, they are what has the names.
    root = os.path.commonpath([_absolute(p if p.is_dir() else p.parent) for p in paths])
    names = (_absolute(path).relative_to(root).as_posix() for path in found)
    return {
        os.fsencode(n).decode(errors="backslashreplace"): p
        for n, p in zip(names, found, strict=True)
    }


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _is_tensors(path: Path) -> bool:
    return files.format_of(path) in _FORMATS


def _walk(folder: Path) -> Iterator[Path]:
    """It skips hidden names, such as the `._x.npy` that macOS leaves beside a copied file."""
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)
        elif _is_tensors(path):
            yield path


def read_items(
    found: dict[str, Path], patterns: Sequence[str], ndim: int | None, split: bool
) -> Iterator[Item]:
    """`patterns` match a tensor's name or its whole key, and `ndim` is counted after a split."""
    count = 0
    for file, path in found.items():
        for name, axes, read in files.tensors_in(path):
            key = file if name is None else f"{file}:{name}"
            texts = (key, path.stem if name is None else name)
            if patterns and not any(fnmatchcase(t, p) or t == p for t in texts for p in patterns):
                continue
            splits = split and axes > 0
            if ndim is not None and axes - splits != ndim:
                continue
            tensor = read()
            if splits and not isinstance(tensor, InvalidArgument):
                count += len(tensor)
                yield from (Item(f"{key}[{row}]", tensor[row, ...]) for row in range(len(tensor)))
            else:
                count += 1
                yield Item(key, tensor)
    if not count:
        raise InvalidArgument("those files give no items; check --match, --ndim and --split")
