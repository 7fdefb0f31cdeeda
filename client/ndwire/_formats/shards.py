"""Models that are sharded over several .safetensors files, with or without an index."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from fnmatch import translate
from pathlib import PurePath

from ndwire._formats.diagnosis import CONVERT_TORCH, file_errors, format_of
from ndwire._formats.documents import read_json
from ndwire._formats.paths import FilePath
from ndwire.errors import quote

# This also matches a variant's index, such as `model.safetensors.index.fp16.json`.
_INDEX = re.compile(translate("*.safetensors.*index*.json"), re.IGNORECASE)
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\b.*\.safetensors)", re.IGNORECASE)


def is_index(name: str) -> bool:
    return _INDEX.match(name) is not None


def weight_map(index: FilePath) -> dict[str, tuple[str, ...]]:
    """Reads a shard index, and returns the way from its folder to each tensor's shard.

    Links are not resolved, since in a Hugging Face cache only the links have the shards' names.
    """
    with file_errors("read", index), closing(index.open()) as file:
        match read_json(file):
            case {"weight_map": dict(files)} if set(map(type, files.values())) <= {str}:
                shards = {text: PurePath(text) for text in dict.fromkeys(files.values())}
            case _:
                raise ValueError("it has no weight_map, so it is no index of a sharded model")
        for shard in shards.values():
            if shard.anchor or ".." in shard.parts:
                raise ValueError(f"its shard {quote(str(shard))} is outside its folder")
            if format_of(shard) != ".safetensors":
                raise ValueError(
                    f"its shards, such as {quote(str(shard))}, are not .safetensors files; "
                    f"get the model in that format, or for each PyTorch shard, {CONVERT_TORCH}"
                )
    return {name: shards[text].parts for name, text in files.items()}


def shards_of(index: FilePath) -> dict[tuple[str, ...], frozenset[str]]:
    """Reads a shard index, and returns the tensors that it assigns to each shard."""
    listed: dict[tuple[str, ...], list[str]] = {}
    for name, shard in weight_map(index).items():
        listed.setdefault(shard, []).append(name)
    return {shard: frozenset(names) for shard, names in listed.items()}


def lacks_shards(missing: Collection[str], count: int) -> str:
    return (
        f"the model lacks {len(missing)} of its {count} shards: {abbreviate(missing)}; "
        "download the rest, or name the files that you want"
    )


def lacks_tensors(shard: FilePath, missing: Collection[str]) -> str:
    return (
        f"its shard {quote(shard.name)} lacks {abbreviate(missing)}; "
        "download the index and the shards again, from one revision"
    )


def abbreviate(names: Collection[str]) -> str:
    """Lists the first three names, and counts the rest."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(quote, sorted(names)[:3])) + more


def gaps_in_numbering(names: Iterable[str]) -> Iterator[tuple[list[str], int]]:
    """Finds shards named like `model-00001-of-00003.safetensors` that are not all there.

    For each such model, it yields the missing names and the number of shards.
    """
    series: dict[tuple[str, str, int, int], set[int]] = {}
    for match in filter(None, (_SHARD.fullmatch(name) for name in names if "-of-" in name.lower())):
        series.setdefault((match[1], match[3], len(match[2]), int(match[4])), set()).add(
            int(match[2])
        )
    for (start, end, width, count), numbers in series.items():
        if len(numbers) < count < 100_000:
            first = min(*numbers, 1)
            missing = sorted(set(range(first, first + count)) - numbers)
            yield [f"{start}{number:0{width}}{end}" for number in missing], count
