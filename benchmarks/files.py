"""Jobs over files in a mount, which are made in a folder that git ignores."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import save_file

import ndwire
from ndwire.wire.tensors import Array
from serving import started
from timing import Row, Target, compare, duel, duration, floats, medians

MIB = 1 << 20
# The layers of MiniLM, a small transformer.
WIDTH, LAYERS = 384, 12
SHAPES = {
    **dict.fromkeys(("query", "key", "value", "output"), (WIDTH, WIDTH)),
    "up": (4 * WIDTH, WIDTH),
    "down": (WIDTH, 4 * WIDTH),
}
CHECKPOINTS = 26


@contextmanager
def mounted(*flags: str) -> Iterator[tuple[ndwire.Client, psutil.Process, Path]]:
    """Starts a server that has an empty folder as the mount `data`."""
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder,
        started(f"--mount=data={folder}", *flags) as (client, server),
    ):
        yield client, server, Path(folder)


def write_arrays(folder: Path, count: int, *shape: int) -> list[Path]:
    """Writes float32 .npy files that all differ."""
    folder.mkdir()
    paths, array = [folder / f"{index:05}.npy" for index in range(count)], floats(*shape)
    for index, path in enumerate(paths):
        np.save(path, array + np.float32(index + 1))
    return paths


def run_job(client: ndwire.Client, op: str, files: ndwire.Files) -> list[Array]:
    job = client.jobs.submit(op, files)
    values = [item.value for item in job.results()]
    job.delete()
    return values


def _write_checkpoint(path: Path, seed: int) -> None:
    random, tensors = np.random.default_rng(seed), {}
    for layer in range(LAYERS):
        for name, shape in SHAPES.items():
            tensors[f"{layer}.{name}.weight"] = random.standard_normal(shape, dtype=np.float32)
            tensors[f"{layer}.{name}.bias"] = np.zeros(shape[0], np.float32)
    # An audit looks for layers like this one, which has collapsed.
    tensors[f"{seed % LAYERS}.up.weight"][:, 100 + seed :] = 0
    save_file(tensors, path)


def _local_ranks(paths: list[Path]) -> dict[str, int]:
    ranks = {}
    for path in paths:
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                if len(file.get_slice(name).get_shape()) == 2:
                    rank = np.linalg.matrix_rank(file.get_tensor(name))
                    ranks[f"data/{path.name}:{name}"] = int(rank)
    return ranks


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _peak_mib(server: psutil.Process) -> float:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _ranks() -> Iterator[Row]:
    with mounted() as (client, server, folder):
        paths = [folder / f"{index:02}.safetensors" for index in range(CHECKPOINTS)]
        for seed, path in enumerate(paths):
            _write_checkpoint(path, seed)

        def ranks(paths: list[Path]) -> dict[str, int]:
            files = ndwire.Files([f"data/{path.name}" for path in paths], ndim=2)
            job = client.jobs.submit("matrix_rank", files)
            return {item.key: int(item.value) for item in job.results()}

        few = paths[:3]
        ranks(few)
        peak_for_few, before = _peak_mib(server), client.stats()
        ours, seconds = _timed(partial(ranks, paths))
        peak, after = _peak_mib(server), client.stats()
        theirs, local_seconds = _timed(partial(_local_ranks, paths))
        assert ours == theirs
        total, part = (sum(path.stat().st_size for path in each) / MIB for each in (paths, few))
    work = f"Ranks of the {len(ours):,} matrices in {total / 1024:.1f} GiB of mounted checkpoints"
    yield compare(
        work, seconds, {"a local loop of safetensors and NumPy": local_seconds}, Target(3)
    )
    moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
    yield Row(
        "Bytes through the client for that",
        f"{moved / 1e3:.0f} kB",
        "",
        "",
        "under 1 MB",
        moved < 1e6,
    )
    ratio = peak / peak_for_few
    yield Row(
        "Server's peak memory for that",
        f"{peak:.0f} MiB",
        f"{peak_for_few:.0f} MiB, for {part:.0f} MiB of them",
        f"{ratio:.2f}×",
        "at most 1.2×",
        ratio <= 1.2,
    )


def _sums() -> Iterator[Row]:
    with mounted() as (client, _, folder):
        for count, rows, size in (
            (64, 4096, "16 MiB"),
            (1000, 256, "1 MiB"),
            (10_000, 4, "16 KiB"),
        ):
            paths = write_arrays(folder / str(count), count, rows, 1024)
            yield duel(
                f"The sums of {count:,} mounted files of {size}, in the page cache",
                partial(run_job, client, "sum", ndwire.Files(f"data/{count}/*.npy")),
                lambda paths=paths: [np.load(path).sum() for path in paths],  # type: ignore[misc]
                "a local loop",
                partial(assert_allclose, rtol=1e-4),
                rounds=5,
                target=0.8,
            )


def _scaling() -> Row:
    with mounted() as (client, _, folder):
        jobs = []
        for count in (2000, 20_000):
            paths = write_arrays(folder / str(count), count, 8, 8)
            jobs.append(partial(run_job, client, "negative", ndwire.Files(f"data/{count}")))
            assert_array_equal(jobs[-1](), [-np.load(path) for path in paths])
        few, many = medians(jobs, rounds=5, repeat=1)
    return Row(
        "A job over 20,000 small files",
        duration(many),
        f"{duration(few)}, 2,000 files",
        f"{many / few:.1f}×",
        "at most 12×",
        many / few <= 12,
    )


def files() -> Iterator[Row]:
    yield from _ranks()
    yield from _sums()
    yield _scaling()
