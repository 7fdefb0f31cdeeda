"""Jobs of small items: their rate, how they scale, and what they cost an interactive caller."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
from numpy.testing import assert_array_equal

import ndwire
from ndwire.wire.tensors import Array
from peers.dask_futures import local_client
from serving import started
from timing import Row, duel, duration, medians

ITEMS = 20_000
MATRICES = np.random.default_rng(0).standard_normal((ITEMS, 8, 8), dtype=np.float32)
WORK = f"A job of {ITEMS:,} `matrix_rank` items of 8×8"


def _repeated(times: int) -> Iterator[Array]:
    for _ in range(times):
        yield from MATRICES


def _ranks(client: ndwire.Client, times: int = 1) -> list[Array]:
    return [item.value for item in client.jobs.submit("matrix_rank", _repeated(times)).results()]


def _against_dask(client: ndwire.Client) -> Row:
    with local_client() as dask:

        def mapped() -> Any:
            return dask.gather(dask.map(np.linalg.matrix_rank, list(MATRICES), pure=False))

        ours = partial(_ranks, client)
        return duel(WORK, ours, mapped, "Dask's `map`", assert_array_equal, rounds=1, target=30)


def _scaling() -> Iterator[Row]:
    with started() as (client, server):

        def run(count: int) -> None:
            assert len(_ranks(client, count)) == count * ITEMS

        peaks = []
        for count in (1, 10):
            for _ in range(3):
                run(count)
            peaks.append(server.memory_info().rss / 2**20)
        times = medians([partial(run, 1), partial(run, 10)], rounds=7, repeat=1)
    ratio, fewer = times[1] / times[0], f"{ITEMS:,} items"
    work = f"The same with {10 * ITEMS:,} items"
    yield Row(
        work,
        duration(times[1]),
        f"{duration(times[0])}, {fewer}",
        f"{ratio:.1f}×",
        "at most 12×",
        ratio <= 12,
    )
    yield Row(
        "Server's memory after those jobs",
        f"{peaks[1]:.0f} MiB",
        f"{peaks[0]:.0f} MiB, {fewer}",
        f"{peaks[1] / peaks[0]:.2f}×",
        "",
        None,
    )


def _ragged(client: ndwire.Client, server: psutil.Process) -> Row:
    def item_seconds(shapes: int) -> float:
        items = [MATRICES.ravel()[: 16 + index % shapes] for index in range(5 * ITEMS)]
        before = sum(server.cpu_times()[:2])
        job = client.jobs.submit("negative", items).wait(progress=False)
        seconds: float = sum(server.cpu_times()[:2]) - before
        assert_array_equal(next(job.results(len(items) - 1)).value, -items[-1])
        return seconds / len(items)

    turns = [(item_seconds(16), item_seconds(100)) for _ in range(3)]
    few, many = map(statistics.median, zip(*turns, strict=True))
    return Row(
        work="The server's time for an item, in a job of 100 shapes",
        ours=f"{many * 1e6:.1f} µs",
        peer=f"{few * 1e6:.1f} µs, 16 shapes",
        ratio=f"{many / few:.2f}×",
        target="",
        met=None,
    )


def _latency(client: ndwire.Client) -> Row:
    def median() -> float:
        samples = []
        for _ in range(200):
            time.sleep(0.002)
            start = time.perf_counter()
            client.call("negative", MATRICES[0, :2])
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)

    idle = median()
    job = client.jobs.submit("matrix_rank", _repeated(50))
    busy = median()
    assert job.state == "running", "the job ended before the calls did"
    job.delete()
    work, ratio = "A small `call` while such a job fills the workers", busy / idle
    return Row(
        work, duration(busy), f"{duration(idle)}, idle", f"{ratio:.2f}×", "at most 5×", ratio <= 5
    )


def jobs() -> Iterator[Row]:
    with started() as (client, server):
        yield duel(
            WORK,
            partial(_ranks, client),
            lambda: [np.linalg.matrix_rank(matrix) for matrix in MATRICES],
            "a local loop",
            assert_array_equal,
            rounds=7,
            target=1,
        )
        yield _latency(client)
        yield _ragged(client, server)
        yield _against_dask(client)
    yield from _scaling()
