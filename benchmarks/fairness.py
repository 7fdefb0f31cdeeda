"""What one tenant's load costs another, and how closely shares follow weights."""

import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from numpy.testing import assert_allclose

import ndwire
from serving import started, token_of
from timing import Row, Target, compare, duration, floats, medians

# In float32 the product would be short enough to skip the queue.
_X = floats(256, 256).astype("float64")
_WEIGHT = floats(512, 512)
# About 30 s and 50 ms of one core.
_LONG, _SHORT = 200_000, 300
_QUOTAS = "[tenants.light]\nweight = 1\n[tenants.heavy]\nweight = 3\n"
_TENANTS = ("light", "heavy")
_SHARING_SECONDS = 10
_SAMPLES = 200
_Work = Callable[[ndwire.Client], None]


def _iterate(client: ndwire.Client, iterations: int) -> None:
    client.call("spectral_norm", _WEIGHT, power_iters=iterations, outputs="sigma")


def _factor(client: ndwire.Client) -> None:
    """One long LAPACK call, which has no checkpoint to give way at."""
    client.call("svdvals", floats(2000, 2000))


def _keep_busy(pipe: Connection, address: str, tenant: str, calls: int, work: _Work) -> None:
    """Keeps that many calls going, and answers each message with how many have finished."""
    client, finished = ndwire.connect(address, token=token_of(tenant)), list[None]()

    def repeat() -> None:
        while True:
            with suppress(ndwire.ResourceExhausted, ndwire.DeadlineExceeded):
                work(client)
                finished.append(None)

    for _ in range(calls):
        threading.Thread(target=repeat, daemon=True).start()
    while True:
        pipe.recv()
        pipe.send(len(finished))


@contextmanager
def _busy(address: str, tenant: str, calls: int, work: _Work) -> Iterator[Callable[[], int]]:
    """Loads the server from another process. Yields a count of the calls that it has finished."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_keep_busy, args=(far, address, tenant, calls, work))
    process.start()

    def count() -> int:
        near.send(None)
        return int(near.recv())

    try:
        count()
        time.sleep(2)
        yield count
    finally:
        process.kill()
        process.join()


def _await_idle(client: ndwire.Client) -> None:
    while any(worker.active for worker in client.info().workers):
        time.sleep(0.1)


def _product_seconds(client: ndwire.Client) -> tuple[float, float, int]:
    """The median and the longest time of a call after a short pause, and the round trips of all."""
    client.call("matmul", _X, _X)
    samples, before = [], client.stats().round_trips
    for _ in range(_SAMPLES):
        time.sleep(0.005)
        start = time.perf_counter()
        product = client.call("matmul", _X, _X)
        samples.append(time.perf_counter() - start)
    assert_allclose(product, _X @ _X, atol=1e-3)
    return statistics.median(samples), max(samples), client.stats().round_trips - before


def _beside(client: ndwire.Client, calls: int, work: _Work, what: str) -> Row:
    _await_idle(client)
    idle, _, usual_round_trips = _product_seconds(client)
    with _busy(client.address, "light", calls, work):
        busy, longest, round_trips = _product_seconds(client)
        # The client tries again after a refusal, which takes one more round trip.
        refusals = round_trips - usual_round_trips
        assert client.info().workers[0].active >= calls // 2
    return Row(
        work=f"A 256×256 float64 `matmul` beside another tenant's {calls} {what}",
        ours=f"{duration(busy)}, at most {duration(longest)}, refused {refusals} times",
        peer=f"{duration(idle)}, idle",
        ratio=f"{busy / idle:.2f}×",
        target="at most 5×, never refused",
        met=busy <= 5 * idle and not refusals,
    )


def _beside_a_job(client: ndwire.Client) -> Row:
    def one_item() -> float:
        start = time.perf_counter()
        (result,) = client.jobs.submit("negative", [_X]).results()
        seconds = time.perf_counter() - start
        assert_allclose(result.value, -_X)
        return seconds

    _await_idle(client)
    idle = max(one_item() for _ in range(10))
    with ndwire.connect(client.address, token=token_of("heavy")) as other:
        job = other.jobs.submit(
            "spectral_norm", [_WEIGHT] * 20, attrs={"power_iters": _LONG}, priority=2**31 - 1
        )
        time.sleep(1)
        busy = max(one_item() for _ in range(10))
        assert client.info().workers[0].active >= 2, "the other job is not running"
        job.delete()
    return Row(
        work="A one-item job beside another tenant's job of top priority, the slowest of 10",
        ours=duration(busy),
        peer=f"{duration(idle)}, idle",
        ratio=f"{busy / idle:.2f}×",
        target="under 2 s",
        met=busy < 2,
    )


def _by_weight(client: ndwire.Client) -> Row:
    _await_idle(client)
    calls, work = 4 * multiprocessing.cpu_count(), partial(_iterate, iterations=_SHORT)
    with (
        _busy(client.address, "light", calls, work) as light,
        _busy(client.address, "heavy", calls, work) as heavy,
    ):
        before = light(), heavy()
        time.sleep(_SHARING_SECONDS)
        few, many = light() - before[0], heavy() - before[1]
    return Row(
        work=f"Calls finished in {_SHARING_SECONDS} s by a busy tenant of weight 3",
        ours=str(many),
        peer=f"{few}, one of weight 1",
        ratio=f"{many / few:.2f}×",
        target="2.7× to 3.3×",
        met=2.7 <= many / few <= 3.3,
    )


def _alone(client: ndwire.Client) -> Row:
    def burst(each: ndwire.Client) -> None:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(partial(_iterate, each), [_SHORT] * 8))

    _await_idle(client)
    with started() as (private, _):
        shared, own = medians([partial(burst, client), partial(burst, private)], 21, 1, pause=0)
    work = "Eight calls at once, by the only busy tenant of three"
    return compare(work, shared, {"a server of its own": own}, Target(0.95))


def fairness() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        (quotas := Path(folder, "quotas.toml")).write_text(_QUOTAS)
        with started(f"--quotas={quotas}", others=_TENANTS) as (client, _):
            for calls in (2, 300):
                yield _beside(client, calls, partial(_iterate, iterations=_LONG), "long calls")
            yield _beside(client, 8, _factor, "SVDs")
            yield _beside_a_job(client)
            yield _by_weight(client)
            yield _alone(client)
