"""Finds the tensors in folders, and in models that are sharded over several files."""

import json
import os
import re
import sys
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ndwire.cli.formats import BINARY, CONVERT_TORCH, UNSUPPORTED, file_errors, format_of, identify
from ndwire.cli.readers import Entry, tensors_in
from ndwire.errors import InvalidArgument, printable, quote

# This also matches a variant's index, such as `model.safetensors.index.fp16.json`.
_INDEX = "*.safetensors.*index*.json"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\b.*\.safetensors)", re.IGNORECASE)


class TensorFile(NamedTuple):
    """A file of tensors, which may be one shard of a model."""

    path: Path
    names: Collection[str] | None = None
    """For a shard, the tensors that the index assigns to it. None means all in the file."""

    def tensors(self) -> list[Entry]:
        return [e for e in tensors_in(self.path) if self.names is None or e.name in self.names]


def weight_map(index: Path) -> dict[str, Path]:
    """Reads a shard index, and returns the path of each tensor's shard."""
    with file_errors("read", index):
        match json.loads(index.read_bytes()):
            case {"weight_map": dict(files)} if files and set(map(type, files.values())) == {str}:
                shards = {name: Path(file) for name, file in files.items()}
            case _:
                raise ValueError("it has no weight_map, so it is no index of a sharded model")
        for shard in dict.fromkeys(shards.values()):
            if shard.anchor or os.pardir in shard.parts:
                raise ValueError(f"its shard {quote(str(shard))} is outside its folder")
            if format_of(shard) != ".safetensors":
                raise ValueError(
                    f"its shards, such as {quote(str(shard))}, are not .safetensors files; "
                    f"get the model in that format, or for each PyTorch shard, {CONVERT_TORCH}"
                )
    # Links are not resolved, since in a Hugging Face cache only the links have the shards' names.
    return {name: index.parent / shard for name, shard in shards.items()}


def _shards(index: Path) -> list[TensorFile]:
    """Returns a model's shards, after checking that they hold every tensor in the index."""
    listed: dict[Path, set[str]] = {}
    for name, shard in weight_map(index).items():
        listed.setdefault(shard, set()).add(name)
    with file_errors("read", index):
        _require_all([shard.name for shard in listed if not shard.exists()], len(listed))
        for shard, names in listed.items():
            present = {entry.name or "" for entry in tensors_in(shard)}
            if lacking := sorted(names - present):
                raise ValueError(
                    f"its shard {quote(shard.name)} lacks {_abbreviate(lacking)}; "
                    "download the index and the shards again, from one revision"
                )
            _warn_skipped(shard, present - names, "which the index does not list there")
    return [TensorFile(shard, listed[shard]) for shard in sorted(listed)]


def _require_all(missing: Collection[str], count: int) -> None:
    if missing:
        raise ValueError(
            f"the model lacks {len(missing)} of its {count} shards: {_abbreviate(missing)}; "
            "download the rest, or name the files that you want"
        )


def _abbreviate(names: Collection[str]) -> str:
    """Lists the first three names, and counts the rest."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(quote, sorted(names)[:3])) + more


def _warn_skipped(where: Path, names: Collection[str], why: str) -> None:
    """Says on stderr which names were left out, if any were."""
    if names:
        print(
            printable(f"In {str(where)!r}, left out {_abbreviate(names)}, {why}"), file=sys.stderr
        )


def find_files(path: Path) -> list[TensorFile]:
    """Returns the tensor files at a path: itself, an index's shards, or a folder's files."""
    if format_of(path) == ".json" and not os.path.isdir(path):  # noqa: PTH112
        return _shards(path)
    with file_errors("read", path):
        if not path.is_dir():
            tensors_in(path)
            return [TensorFile(path)]
        skipped: list[Path] = []
        found = sorted(_walk(path, skipped), key=lambda file: file.path)
        if not found:
            for other in skipped:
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
    # Hidden names include the `._x.npy` that macOS leaves beside a copied file.
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in paths if fnmatchcase(path.name.lower(), _INDEX)]
    shards = [shard for index in indexes for shard in _shards(index)]
    yield from shards
    unlisted = []
    for path in (each for each in paths if all(each != shard.path for shard in shards)):
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path, skipped)
        elif indexes and format_of(path) == ".safetensors":
            unlisted.append(path.name)
        elif format_of(path) in BINARY:
            yield TensorFile(path)
        elif path.is_dir() or _looks_like_tensors(path):
            skipped.append(path)
    _warn_skipped(folder, unlisted, "which the shard index does not name")
    if not indexes:
        with file_errors("read", folder):
            _check_numbering({path.name for path in paths})


def _looks_like_tensors(path: Path) -> bool:
    """Returns whether a name suggests tensors, as `a.pt`, `a.npy.gz` or `a.safetensors.part` do."""
    return format_of(path) in UNSUPPORTED or format_of(path.with_suffix("")) in BINARY


def _check_numbering(names: set[str]) -> None:
    """Raises if shards named like `model-00001-of-00003.safetensors` are not all there."""
    series: dict[tuple[str, str, int, int], set[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, sorted(names))):
        series.setdefault((match[1], match[3], len(match[2]), int(match[4])), set()).add(
            int(match[2])
        )
    for (start, end, width, count), numbers in series.items():
        if len(numbers) < count < 100_000:
            first = min(*numbers, 1)
            missing = set(range(first, first + count)) - numbers
            _require_all([f"{start}{number:0{width}}{end}" for number in missing], count)
