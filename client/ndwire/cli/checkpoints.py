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

# A variant is named as `model.safetensors.index.fp16.json`.
_INDEX = "*.safetensors.*index*.json"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\b.*\.safetensors)", re.IGNORECASE)


class TensorFile(NamedTuple):
    path: Path
    names: Collection[str] | None = None
    """The tensors that an index gives it, if it is a shard."""

    def tensors(self) -> list[Entry]:
        return [e for e in tensors_in(self.path) if self.names is None or e.name in self.names]


def weight_map(index: Path) -> dict[str, Path]:
    """The shard of each tensor that an index lists."""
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
    # Links are not resolved: in a model cache, they are what has the names.
    return {name: index.parent / shard for name, shard in shards.items()}


def _shards(index: Path) -> list[TensorFile]:
    """The files of a model, once it is known that they have every tensor that the index lists."""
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
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(quote, sorted(names)[:3])) + more


def _warn_skipped(where: Path, names: Collection[str], why: str) -> None:
    if names:
        print(
            printable(f"In {str(where)!r}, left out {_abbreviate(names)}, {why}"), file=sys.stderr
        )


def find_files(path: Path) -> list[TensorFile]:
    """The tensor files behind a file, a shard index or a folder."""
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
    """Adds to `skipped` what is passed over, though it seems to hold tensors."""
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
    """That includes such names as `a.npy.gz`, and `a.safetensors.part` of a download."""
    return format_of(path) in UNSUPPORTED or format_of(path.with_suffix("")) in BINARY


def _check_numbering(names: set[str]) -> None:
    """Without an index, a name such as `model-00001-of-00003.safetensors` still gives a count."""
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
