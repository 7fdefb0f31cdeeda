"""Finds the GPUs at start-up."""

import logging
import os
import re
from importlib import import_module

from ndwire.errors import InvalidArgument, Unavailable, quote
from ndwire.wire.buffers import BufferPool
from ndwire_server.backends.cuda.backend import CudaBackend
from ndwire_server.backends.interface import LocalBackend

log = logging.getLogger(__name__)


def parse_devices(devices: str) -> list[int] | None:
    """The GPUs that `--devices` names, or None for "auto"."""
    names = [name.strip() for name in devices.lower().split(",")]
    if names == ["auto"]:
        return None
    for name in names:
        if not re.fullmatch(r"cpu|cuda:[0-9]+", name):
            raise InvalidArgument(
                f"--devices takes auto, or a list such as cpu,cuda:0, not {quote(devices)}"
            )
    return sorted({int(name.removeprefix("cuda:")) for name in names if name != "cpu"})


def _one_line(cause: Exception) -> str:
    lines = [line.strip() for line in str(cause).splitlines() if line.strip(" =")]
    return lines[0] if lines else type(cause).__name__


def _count_gpus() -> int:
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as cause:
        if isinstance(cause, ModuleNotFoundError) and cause.name == "cupy":
            raise Unavailable(
                "CuPy is not installed (it is in the extras cuda12 and cuda13)"
            ) from None
        raise Unavailable(f"CuPy finds no usable GPU ({_one_line(cause)})") from None
    if not count:
        raise Unavailable("CuPy finds no GPU")
    return int(count)


def find_gpus(named: list[int] | None) -> list[int]:
    """The named GPUs, which must be there, or else all that there are."""
    if named == []:
        return []
    try:
        count = _count_gpus()
    except Unavailable as cause:
        if named:
            raise Unavailable(f"--devices names cuda:{named[0]}, but {cause}") from None
        log.info("%s, so serving on the CPU only", cause)
        return []
    if named and named[-1] >= count:
        raise Unavailable(f"--devices names cuda:{named[-1]}, but the last GPU is cuda:{count - 1}")
    return named or list(range(count))


def start_gpus(
    named: list[int] | None,
    memory_limit: int | None,
    host: BufferPool,
    most: int | None = None,
    tf32: bool = False,
) -> list[LocalBackend]:
    """Starts a backend for each named GPU, or else for each one that works."""
    # CuPy would apply it to some products and not to others. `tf32` alone decides.
    os.environ.pop("CUPY_TF32", None)
    backends: list[LocalBackend] = []
    for index in find_gpus(named)[:most]:
        try:
            backends.append(CudaBackend(import_module("cupy"), index, memory_limit, host, tf32))
        except Exception as cause:
            problem = f"cuda:{index} does not start ({_one_line(cause)})"
            if named:
                raise Unavailable(problem) from None
            log.warning("%s, so serving without it", problem)
    return backends
