"""A chain of small ops over a slow link, long loops and large graphs on remote arrays."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
from numpy.testing import assert_array_equal

import ndwire
from delay_proxy import delayed
from timing import Row, duration

STEPS = 100
CHAIN = f"{STEPS} dependent small ops and one read"
DELAY_SECONDS = 0.03
X = np.arange(16, dtype=np.float32)


def chain(x: Any, steps: int = STEPS) -> Any:
    for _ in range(steps):
        x = x + 1
    return x


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def delay() -> Iterator[Row]:
    with (
        ndwire.local(devices="cpu") as client,
        delayed(client.address, DELAY_SECONDS) as address,
        ndwire.connect(address) as far,
    ):
        x = far.put(X)
        assert_array_equal(chain(x).numpy(), X + STEPS)
        took = statistics.median(_seconds(lambda: chain(x).numpy()) for _ in range(31))
    trips = took / DELAY_SECONDS
    work, peer = f"{CHAIN}, with 30 ms of delay", "30 ms, one round trip"
    yield Row(work, duration(took), peer, f"{trips:.2f}×", "under 1.5×", trips < 1.5)


def _loss(weights: list[Any], x: Any, y: Any) -> Any:
    residual = x @ weights[0] @ weights[1] - y
    return (residual * residual).mean()


def _training(client: ndwire.Client) -> Iterator[Row]:
    (server,) = psutil.Process().children()
    rng = np.random.default_rng(0)
    data = rng.standard_normal((64, 16))
    x, y = client.put(data), client.put(data @ rng.standard_normal((16, 4)))
    weights = [client.put(0.1 * rng.standard_normal(shape)) for shape in ((16, 8), (8, 4))]
    times, sizes = [], []
    for _ in range(10):
        samples = []
        for _ in range(1000):
            start = time.perf_counter()
            loss, gradients = ndwire.value_and_grad(_loss)(weights, x, y)
            weights = [w - 0.01 * g for w, g in zip(weights, gradients, strict=True)]
            final = float(loss)
            samples.append(time.perf_counter() - start)
        times.append(statistics.median(samples))
        sizes.append([process.memory_info().rss for process in (psutil.Process(), server)])
    assert final < 1e-6, final
    first = f"{duration(times[0])}, the first 1,000"
    work = "A training step, the last 1,000 of 10,000"
    yield Row(work, duration(times[-1]), first, f"{times[0] / times[-1]:.2f}× as fast", "", None)
    for side, before, after in zip(("Client", "Server"), sizes[0], sizes[-1], strict=True):
        yield Row(
            f"{side}'s memory after those 10,000 steps",
            f"{after / 2**20:.1f} MiB",
            f"{before / 2**20:.1f} MiB, after 1,000",
            f"{after / before:.2f}×",
            "",
            None,
        )


def loops() -> Iterator[Row]:
    with ndwire.local(devices="cpu") as client:
        yield from _training(client)
        x = client.put(X)

        def trace_and_run(steps: int) -> None:
            assert_array_equal(ndwire.program(chain)(x, steps).numpy(), X + steps)

        small, large = (
            statistics.median(
                _seconds(partial(trace_and_run, size + 2 * turn)) for turn in range(3)
            )
            for size in (10_000, 100_000)
        )
        yield Row(
            "A new graph of 100,000 nodes, traced, sent and run",
            duration(large),
            f"{duration(small)}, 10,000 nodes",
            f"{large / small:.1f}×",
            "",
            None,
        )
