"""The cluster beside the embedded server, and what a task and a byte cost on the way there."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
from numpy.testing import assert_allclose, assert_array_equal

import ndwire
from files import mounted, run_job, write_arrays
from ndwire.wire.tensors import Array
from serving import started
from timing import Row, Target, close_race, duration, floats, race

LOCAL = "--cluster=local"
MATRICES = np.random.default_rng(0).standard_normal((96, 192, 192), dtype=np.float32)
WORK = f"A job of {len(MATRICES)} items, each 500 products of 192×192"


def _heavy(x: ndwire.RemoteArray) -> ndwire.RemoteArray:
    y = x
    for _ in range(500):
        y = y @ x * 0.068
    return abs(y).max()


def _job(client: ndwire.Client) -> list[Array]:
    job = client.jobs.submit(_heavy, MATRICES)
    values = [item.value for item in job.results()]
    job.delete()
    return values


def speed() -> Iterator[Row]:
    with ExitStack() as stack:
        two, _ = stack.enter_context(started(LOCAL, "--local-workers=2", "--local-cores=2"))
        one, _ = stack.enter_context(started(LOCAL, "--local-workers=1", "--local-cores=1"))
        embedded, _ = stack.enter_context(started())
        ours = {
            f"{WORK}, on two cluster workers": (partial(_job, two), Target(1.7, ["one worker"]))
        }
        peers = {"one worker": partial(_job, one), "embedded": partial(_job, embedded)}
        yield from race(ours, peers, partial(assert_allclose, rtol=1e-2), rounds=5)
        call, peer = (partial(each.call, "negative", floats(16)) for each in (two, embedded))
        yield close_race("A small `call` with `--cluster`", call, peer, "embedded", 1 / 1.2)


def _cpu_seconds(processes: list[psutil.Process], work: Callable[[], object]) -> list[float]:
    before = [sum(process.cpu_times()[:2]) for process in processes]
    work()
    return [sum(p.cpu_times()[:2]) - start for p, start in zip(processes, before, strict=True)]


def costs() -> Iterator[Row]:
    with mounted(LOCAL, "--local-work=0", "--local-workers=1") as (client, server, folder):
        both = [server, server.children()[0]]

        def cost(work: str, action: Callable[[], object], count: int, units: float) -> Row:
            action()
            start = time.perf_counter()
            busy = _cpu_seconds(both, lambda: [action() for _ in range(count)])
            seconds = time.perf_counter() - start
            idle = _cpu_seconds(both, lambda: time.sleep(3))
            own, scheduler = (
                max(b - i * seconds / 3, 0) / count / units for b, i in zip(busy, idle, strict=True)
            )
            return Row(
                work, f"{duration(own)}, server", f"{duration(scheduler)}, scheduler", "", "", None
            )

        small, large = np.ones(16), np.ones(64 << 20, "int8")
        yield cost("CPU time for a task", lambda: client.call("negative", small), 500, 1)

        def unit() -> object:
            return client.jobs.submit("negative", [small]).wait(progress=False)

        yield cost("CPU time for a job of one unit", unit, 200, 1)
        write_arrays(folder / "one", 1, 16, 1024, 1024)
        write_arrays(folder / "many", 2000, 16)
        for name, work, count, units in (
            ("one", "a job of one unit, whose 64 MiB a worker reads", 100, 1),
            ("many", "each small file that a worker reads", 5, 2000),
        ):
            sums = partial(run_job, client, "sum", ndwire.Files(f"data/{name}"))
            paths = sorted((folder / name).iterdir())
            assert_allclose(sums(), [np.load(path).sum() for path in paths], rtol=1e-4)
            yield cost(f"CPU time for {work}", sums, count, units)
        yield cost("CPU time for 1 MiB to a worker", lambda: client.call("max", large), 20, 64)
        held = (client.put(large) + 1).wait()
        yield cost("CPU time for 1 MiB from a worker", held.numpy, 20, 64)
        x, sizes = client.put(small), []
        for step in range(10_000):
            x = (x + 1).wait()
            if step in (1999, 9999):
                sizes.append(both[1].memory_info().rss / 2**20)
        assert_array_equal(x.numpy(), small + 10_000)
        yield Row(
            "Scheduler's memory after a loop of 10,000 tasks",
            f"{sizes[1]:.0f} MiB",
            f"{sizes[0]:.0f} MiB, after 2,000",
            f"{sizes[1] / sizes[0]:.2f}×",
            "",
            None,
        )
