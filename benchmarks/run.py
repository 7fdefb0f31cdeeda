"""`make bench`: ndwire beside its peers, on loopback. Arguments pick some of the benchmarks."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from plain_servicer import plain_negate
from safetensors.numpy import load_file

import cluster
import ndwire
from jobs import jobs
from ndwire.wire.tensors import Array
from remote_arrays import chains, loops
from serving import started
from text import text
from timing import Row, race

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def floats(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def wire() -> Iterator[Row]:
    with ndwire.local(devices="cpu") as client, plain_negate() as plain:

        def negate(work: str, x: Array, rounds: int, repeat: int, target: float | None) -> Row:
            return race(
                work,
                lambda: client.call("negative", x),
                lambda: plain(x),
                "plain servicer",
                assert_array_equal,
                rounds=rounds,
                repeat=repeat,
                target=target,
            )

        yield negate("64 MiB there and back, negated", floats(16 << 20), 15, 1, 6)
        yield negate("16 floats there and back, negated", floats(16), 9, 200, None)


def metrics() -> Iterator[Row]:
    with started() as (watched, _), started("--http=off") as (unwatched, _):
        x = floats(16)
        yield race(
            "A small `call` with metrics",
            lambda: watched.call("negative", x),
            lambda: unwatched.call("negative", x),
            "without",
            assert_array_equal,
            rounds=41,
            repeat=200,
            target=1 / 1.05,
        )


def matmul() -> Iterator[Row]:
    with ndwire.local(devices="cpu") as client:
        a, b = floats(2, 2048, 2048)
        held_a, held_b = client.put(a), client.put(b)
        yield race(
            "`matmul`, 2048×2048 float32, resident",
            lambda: (held_a @ held_b).wait(),
            lambda: a @ b,
            "NumPy",
            lambda got, want: assert_allclose(got.numpy(), want, atol=1e-2),
            rounds=31,
            target=0.9,
        )
        x, y = floats(2, 512, 512).astype(np.float16)
        yield race(
            "`matmul`, 512×512 float16, wire included",
            lambda: client.call("matmul", x, y),
            lambda: x @ y,
            "NumPy",
            lambda got, want: assert_allclose(got, want, rtol=2e-3, atol=1e-3),
            rounds=9,
            target=20,
        )


def ranks() -> Iterator[Row]:
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors")).values()
    matrices = [tensor for tensor in tensors if tensor.ndim == 2 and tensor.dtype.kind == "f"]
    with ndwire.local(devices="cpu") as client:
        yield race(
            f"`matrix_rank` of all-MiniLM-L6-v2's {len(matrices)} matrices, wire included",
            lambda: [client.call("matrix_rank", matrix) for matrix in matrices],
            lambda: [np.linalg.matrix_rank(matrix) for matrix in matrices],
            "NumPy",
            assert_array_equal,
            rounds=7,
            target=2,
        )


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
    x, y = floats(65536, 1024), floats(1024, 1024)
    work = "Server's peak memory, {} of 256 MiB float32"
    yield peak_memory(work.format("`matmul`"), lambda c: c.call("matmul", x, y), x, y)
    yield peak_memory(work.format("`reshape`"), lambda c: c.call("reshape", x, shape=[-1]), x)


BENCHMARKS = {
    "wire": wire,
    "metrics": metrics,
    "matmul": matmul,
    "ranks": ranks,
    "memory": memory,
    "jobs": jobs,
    "loops": loops,
    "chains": chains,
    "text": text,
    **cluster.BENCHMARKS,
}


def main() -> None:
    chosen = sys.argv[1:] or [name for name in BENCHMARKS if name != "memory" or psutil.LINUX]
    if not set(chosen) <= set(BENCHMARKS):
        sys.exit(f"choose from: {', '.join(BENCHMARKS)}")
    print(
        f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
        f"NumPy {np.__version__}, grpcio {grpc.__version__}\n"
    )
    print("| Work | ndwire | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for name in chosen:
        for *cells, target, met in BENCHMARKS[name]():
            verdict = "" if met is None else f"{target}: {'met' if met else 'MISSED'}"
            print(f"| {' | '.join([*cells, verdict])} |", flush=True)


if __name__ == "__main__":
    main()
