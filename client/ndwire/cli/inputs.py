"""An argument that gives one tensor: a file, a tensor in an archive or a model, or a literal."""

import errno
import json
import os
import shutil
import tempfile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ndwire._formats.diagnosis import FORMATS, UNSUPPORTED, ZARR, file_errors, format_of
from ndwire._formats.entry import Entry, tensor_error
from ndwire._formats.files import FILE_AND_NAME, find_tensor, is_zarr
from ndwire._formats.paths import LocalPath
from ndwire.cli.literals import parse_literal, to_input
from ndwire.errors import InvalidArgument, quote
from ndwire.wire.tensors import Array

_SPOOLED_BYTES = 256 << 20


def to_path(text: str) -> Path:
    # Unlike pathlib's, the functions of os.path leave a bad name for the read to report.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def split_file(text: str) -> tuple[Path, str | None]:
    """Splits `FILE:NAME` into a path and a tensor's name, which is None if there is none."""
    if not os.path.lexists(to_path(text)):
        if match := FILE_AND_NAME.fullmatch(text):
            return to_path(match[1]), match[2]
        folder, _, name = text.rpartition(":")
        if folder and (path := LocalPath(to_path(folder))).is_folder() and is_zarr(path):
            return path.path, name
    return to_path(text), None


def is_file(text: str) -> bool:
    """Whether the argument names something that exists."""
    return os.path.lexists(split_file(text)[0])


def read_input(text: str) -> Any:
    """Reads the tensor, list or number that a command-line argument gives."""
    path, name = split_file(text)
    if format_of(path) not in (*FORMATS, ZARR, *UNSUPPORTED):
        try:
            return to_input(parse_literal(text))
        except (ValueError, RecursionError) as cause:
            if not (text and is_file(text)):
                raise InvalidArgument(
                    f"{quote(text)} is neither a file ({', '.join(FORMATS)}) nor numbers: {cause}"
                ) from None
    with file_errors("read", path):
        if path.is_dir() and not is_zarr(LocalPath(path)):
            raise ValueError("it is a folder; name a file in it, or use `ndwire job submit`")
        if format_of(path) == ".json" and name is None:
            try:
                value = json.loads(path.read_bytes())
            except json.JSONDecodeError as cause:
                raise ValueError(f"it is not JSON: {cause}") from None
            if not (isinstance(value, dict) and "weight_map" in value):
                return to_input(value)
    return read_entry(find_tensor(LocalPath(path), name))


def read_entry(entry: Entry) -> Array:
    """Reads a local tensor. A large one goes to a temporary file, so it need not fit in memory.

    Mapping the tensor's own file instead would kill the process if that were cut short.
    """
    if entry.dtype is None or entry.shape is None:
        return entry.read()
    if (size := prod(entry.shape) * entry.dtype.itemsize) < _SPOOLED_BYTES:
        return entry.read()
    try:
        with tempfile.TemporaryFile() as file:
            if shutil.disk_usage(tempfile.gettempdir()).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hasattr(os, "posix_fallocate"):
                # A write through a mapping cannot report a full disk.
                os.posix_fallocate(file.fileno(), 0, size)
            copy = np.memmap(file, np.uint8, "w+", shape=size)
    except OSError as cause:
        raise tensor_error(
            entry.path,
            entry.name,
            f"needs a temporary file of {size:,} bytes: {cause.strerror}; set TMPDIR to a folder "
            "with room, or let the server read it from a mount",
        ) from None
    return entry.read(out=np.ndarray(entry.shape, entry.dtype, copy))
