"""Hashes a job's submission, to check that a retry with its `request_id` is the same one."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from ndwire._arguments import Operand
from ndwire._arrays import recording
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire._functions.expanding import ORIGINS
from ndwire._transforms.trees import attributes, is_record
from ndwire.ops.spec import invalid
from ndwire.v1 import job_pb2
from ndwire.wire.chunks import CHUNK_BYTES, pieces
from ndwire.wire.tensors import Array, little_endian

# The parts of a fingerprint, each with how an error describes a mismatch. A difference in one part
# can change later ones, so they are compared in this order.
_MISMATCHES = {
    "device": "another device",
    "op": "another op or function",
    "attrs": "other attrs",
    "outputs": "other outputs",
    "shared": "other shared values",
    "files": "other files or filters",
    "keys": "other keys for its first {items} items, or other arguments",
    "items": "other data in its first {items} items",
    "function": "another body of the function, or other values that it closes over",
}
SETTING_PARTS = ("device", "op", "attrs", "outputs", "shared", "files")
"""The parts that are known before any item is read."""
ALL_PARTS = tuple(_MISMATCHES)

# The repr of any other type may hold an address, which differs in another process.
_PLAIN = str | bytes | int | float | complex | np.generic | np.dtype | Enum | PurePath | None


class Fingerprint:
    """Running hashes of a submission, one for each part that determines the results.

    Each request carries them in its `bookmark` field, and the server returns the last that it
    stored. A job without a `request_id` cannot be resumed, so `is_enabled` is False and nothing is
    hashed.
    """

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.suffix = f" {secrets.token_hex(6)}"
        """Ends the name of each shared argument. A resumed submission reuses it.

        The server keeps the first value that a name is given, so a fresh start needs fresh names.
        """
        self.stored: dict[Value, str] = {}
        """The stored tensors among the shared values, which are hashed by name and not by value."""
        self.probe = ""
        """For a job over files, the first spec that gave a graph. Only that graph is hashed.

        A client that resumes sees none of the earlier items, but can trace this one again.
        """
        self._digests = {part: hashlib.sha256() for part in _MISMATCHES}
        self._job = job_pb2.Job()
        self._previous: dict[str, str] = {}

    def encode(self, parts: Iterable[str] = ALL_PARTS) -> str:
        """Returns the hashes so far, as the text of a request's `bookmark`."""
        digests = {part: self._digests[part].hexdigest() for part in parts}
        notes = {"suffix": self.suffix} | ({"probe": self.probe} if self.probe else {})
        return json.dumps(digests | notes) if self.is_enabled else ""

    def resume(self, job: job_pb2.Job, text: str) -> None:
        """Loads the bookmark of an earlier submission, for `check` to compare with."""
        self._job = job
        try:
            self._previous = dict(json.loads(text))
        except (ValueError, TypeError):
            # Version 0.1 of the SDK wrote no JSON, but only the digest of the keys.
            self._previous = {"keys": text} if job.items else {}
        if job.items:
            self.suffix = self._previous.get("suffix", "")

    @property
    def earlier_probe(self) -> str:
        return self._previous.get("probe", "")

    def has(self, part: str) -> bool:
        """Returns whether the earlier submission left a hash of the part."""
        return part in self._previous

    def check(self, parts: Iterable[str]) -> None:
        """Raises `InvalidArgument` for the first part that differs from the earlier one."""
        for part in filter(self.has, parts):
            if self._previous[part] != self._digests[part].hexdigest():
                raise invalid(
                    f"job {self._job.id} has this request_id, but was begun with "
                    f"{_MISMATCHES[part].format(items=self._job.items)}. Submit it as it was, or "
                    "delete it. A job with another op or other keys or inputs needs another id"
                )

    def add(self, part: str, data: str | bytes) -> None:
        if self.is_enabled and not self.probe:
            encoded = data.encode(errors="backslashreplace") if isinstance(data, str) else data
            self._digests[part].update(encoded)

    def add_settings(self, part: str, settings: Mapping[str, Any]) -> None:
        """Hashes keyword arguments. Numbers, text and records are hashed by value.

        Arrays and other objects contribute only their position.
        """
        if self.is_enabled:
            # A cyclic record is skipped. Its effect on the graph is hashed under "function".
            with suppress(RecursionError):
                self.add(part, repr(_plain(dict(sorted(settings.items())))))

    def add_item(self, key: str, inputs: Iterable[Operand | Value | Array]) -> None:
        self._digests["keys"].update(key.encode() + b"\xff")
        for value in inputs:
            self.add_tensor("items", value)
        self._digests["items"].update(b";")

    def add_tensor(self, part: str, value: Operand | Value | Array) -> None:
        """Hashes a tensor's dtype, shape and elements. A remote array is downloaded for this.

        A stored tensor, or one of a published function's, is hashed by its name instead.
        """
        if not self.is_enabled or self.probe:
            return
        if isinstance(value, Operand):
            self.add(part, "weak" * value.spec.weak)
            value = value.array
        elif isinstance(value, Value):
            if name := self.stored.get(value) or ORIGINS.get(value):
                self.add(part, repr((name, str(value.spec))))
                return
            (value,) = recording.read([value], Deadline())
        digest = self._digests[part]
        digest.update(f"{value.dtype.kind}{value.itemsize}{value.shape}".encode())
        if value.nbytes <= CHUNK_BYTES:
            digest.update(little_endian(value).tobytes())
            return
        for piece in pieces(value):
            digest.update(piece.data)


def _plain(tree: Any) -> Any:
    """Reduces a tree to values whose `repr` is the same in every process."""
    if isinstance(tree, dict):
        return [(_plain(key), _plain(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return [_plain(each) for each in tree]
    if isinstance(tree, set | frozenset):
        return sorted(repr(_plain(each)) for each in tree)
    kind: type = type(tree)
    if is_record(kind):
        return kind.__qualname__, _plain(attributes(tree))
    return tree if isinstance(tree, _PLAIN) else ...


def legacy_structure(tree: Any) -> Any:
    """Describes a tree's containers as version 0.1 did, for the hash of the keys.

    Its result must never change, or jobs that an older SDK began could not be resumed.
    """
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple(map(legacy_structure, tree.values()))
    if isinstance(tree, list | tuple):
        return type(tree), None, tuple(map(legacy_structure, tree))
    return None
