"""The files of an output folder: its shards, its index and its list of failures.

The shards are numbered from 0, and a retry goes on from the last. A shard's name also has its job's
id, so no job can overwrite another's.
"""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import PurePath
from typing import Any

from ndwire._formats.paths import Child, exists, read_bytes
from ndwire.errors import Error, error, quote
from ndwire_server.storage.mounts.paths import MountPath

INDEX, FAILURES = "model.safetensors.index.json", "failures.jsonl"

_SHARD = re.compile(r"(\d{5,})-[0-9a-f]{16}\.safetensors")
_MAX_HEADER_BYTES = 100_000_000
# The index's metadata is on its last line, so that it is read without the names.
_METADATA = re.compile(rb'\n\}, "metadata": (\{.*\})\}\n\Z')
_TAIL_BYTES = 1024
_json = json.JSONEncoder(ensure_ascii=False).encode


def shard_name(number: int, job_id: str) -> str:
    return f"{number:05}-{job_id}.safetensors"


class _Abandoned(Exception):
    """Ends a write that was begun only to see whether it is allowed."""


class Folder:
    """Its methods raise only `Error`."""

    def __init__(self, path: MountPath) -> None:
        self.path = path

    @property
    def location(self) -> PurePath:
        """Where it really is, since links and several mounts may lead there."""
        place = PurePath(self.path.mount.setting.target, *self.path.names)
        return place if self.path.is_remote else PurePath(os.path.realpath(place))

    def refusal(self, why: str) -> Error:
        return error("FOLDER_TAKEN", f"the output folder {quote(str(self.path))} {why}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[MountPath]:
        try:
            yield self.path / name
        except (OSError, ValueError) as cause:
            why = getattr(cause, "strerror", None) or cause
            raise error("DATA_LOSS", f"cannot read {str(self.path / name)!r}: {why}") from None

    def _children(self) -> Sequence[Child]:
        try:
            return self.path.children()
        except FileNotFoundError:
            return []
        except OSError as cause:
            why = cause.strerror or cause
            raise error("BAD_PATH", f"{quote(str(self.path))} cannot be listed: {why}") from None

    def check_empty(self) -> None:
        """Raises unless it is missing, or holds hidden files alone."""
        if names := [x.name for x in self._children() if not x.name.startswith(".")]:
            raise self.refusal(f"already holds {quote(min(names))}; choose a new or empty folder")

    def check_writable(self) -> None:
        """Raises if the disk or the store would refuse a file there."""

        def abandoned() -> Iterator[bytes]:
            yield b""
            raise _Abandoned

        probe = self.path / f".ndwire-{secrets.token_hex(8)}.probe"
        # A store hears of a write only when it is whole, and a disk as soon as it begins.
        with suppress(_Abandoned):
            probe.write([b""] if probe.is_remote else abandoned())
            with suppress(Error):
                probe.delete()

    def check_last_job(self, job_id: str) -> int:
        """Raises unless the folder is as that job left it. Returns how many shards it has."""
        metadata = self._metadata()
        if not metadata:
            raise self.refusal(f"has no index of job {job_id}, so a retry cannot add to it")
        if (last := metadata.get("job")) != job_id:
            raise self.refusal(f"was last written by job {quote(last)}; retry that one instead")
        count = metadata.get("shards")
        return len(self.shards(count if isinstance(count, int) else 0))

    def has_index_of_another(self, job_id: str) -> bool:
        """Whether a different job wrote the index, as one did that this job retries."""
        return bool(self._metadata().get("job", job_id) != job_id)

    def _metadata(self) -> dict[str, Any]:
        """What the index says of the folder. It is empty if no job wrote an index here."""
        with self._reading(INDEX) as path:
            if not exists(path):
                return {}
            with closing(path.open()) as file:
                tail = read_bytes(file, max(file.size - _TAIL_BYTES, 0), _TAIL_BYTES)
            return json.loads(found[1]) if (found := _METADATA.search(tail)) else {}

    def shards(self, count: int, draft: str = "") -> list[str]:
        """Lists the shards in order, and raises unless there are `count`, besides `draft`."""
        found: dict[int, str] = {}
        for name in sorted(child.name for child in self._children()):
            if name == draft or not (match := _SHARD.fullmatch(name)):
                continue
            if (number := int(match[1])) >= count or found.setdefault(number, name) != name:
                whose = "from another job or a retry that was stopped"
                raise self.refusal(f"holds {name!r}, {whose}; move that job's shards away")
        if len(found) < count:
            number = next(n for n in range(count) if n not in found)
            raise error(
                "DATA_LOSS",
                f"the output folder {quote(str(self.path))} lacks shard {number:05}; put it back",
            )
        return [found[number] for number in range(count)]

    def contents(self, shard: str) -> tuple[list[str], int]:
        """Reads the names of a shard's tensors, and how many bytes they have."""
        with self._reading(shard) as path, closing(path.open()) as file:
            length = int.from_bytes(read_bytes(file, 0, 8), "little")
            header = json.loads(read_bytes(file, 8, min(length, _MAX_HEADER_BYTES)))
            return [name for name in header if name != "__metadata__"], file.size - 8 - length

    def check_index_is_ours(self) -> None:
        """Raises if an index was put here that no job wrote, and so must not be replaced."""
        if exists(self.path / INDEX) and "job" not in self._metadata():
            raise self.refusal(f"holds a {INDEX} that no job wrote; move that away")

    def write_failures(self, lines: Iterable[bytes] | None) -> None:
        """Writes the list of failures. With none, it removes that of the job before."""
        path = self.path / FAILURES
        if lines is not None:
            path.write(lines)
        elif self._metadata().get("failed"):
            path.delete()

    def write_index(self, shards: Sequence[str], metadata: Mapping[str, object]) -> None:
        """Writes the index from the shards' headers, of which it holds one at a time."""

        def pieces() -> Iterator[bytes]:
            yield b'{"weight_map": {'
            total, comma = 0, ""
            for shard in shards:
                names, size = self.contents(shard)
                lines = ",".join(f'\n{_json(name)}: "{shard}"' for name in names)
                yield f"{comma}{lines}".encode()
                total, comma = total + size, ","
            fields = {"total_size": total, "shards": len(shards), **metadata}
            yield f'\n}}, "metadata": {_json(fields)}}}\n'.encode()

        (self.path / INDEX).write(pieces())
