"""What metrics and a large call cost the server."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

import ndwire
from ndwire.wire.tensors import Array
from serving import started
from timing import Row, close_race, floats


def metrics() -> Iterator[Row]:
    with started() as (watched, _), started("--http=off") as (unwatched, _):
        ours, peer = (partial(each.call, "negative", floats(16)) for each in (watched, unwatched))
        yield close_race("A small `call` with metrics", ours, peer, "with `--http off`", 1 / 1.05)


def peak_memory(work: str, call: Callable[[ndwire.Client], Array], *inputs: Array) -> Row:
    """The rise in a fresh server's peak resident memory, which Linux reports as VmHWM."""
    with ndwire.local(devices="cpu") as client:
        (server,) = psutil.Process().children()
        client.info()
        idle = server.memory_info().rss
        moved = call(client).nbytes + sum(array.nbytes for array in inputs)
        status = Path(f"/proc/{server.pid}/status").read_text()
    rise = int(status.partition("VmHWM:")[2].split()[0]) * 1024 - idle
    ratio = rise / moved
    tensors = f"{moved >> 20} MiB, inputs plus outputs"
    return Row(work, f"{rise >> 20} MiB", tensors, f"{ratio:.2f}×", "at most 1.5×", ratio <= 1.5)


def memory() -> Iterator[Row]:
    if not psutil.LINUX:
        return
    x, y = floats(65536, 1024), floats(1024, 1024)
    work = "Server's peak memory, {} of 256 MiB float32"
    yield peak_memory(work.format("`matmul`"), lambda c: c.call("matmul", x, y), x, y)
    yield peak_memory(work.format("`reshape`"), lambda c: c.call("reshape", x, shape=[-1]), x)
