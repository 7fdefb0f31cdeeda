"""`make stress`. Each test prints the figures that `docs/operations.md` quotes."""

import itertools
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndwire
from ndwire.v1 import session_pb2
from support.fuzzing import FLAGS, Fuzzer
from support.launcher import Process
from support.rude import deaf, fetches
from support.servers import SCRIPTS, eventually

pytestmark = [pytest.mark.stress, pytest.mark.timeout(1800)]

MIB = 1 << 20
SESSIONS, REQUESTS, MALFORMED = 200, 100_000, 100_000


def one_request(client, held, own, rng, name):
    """`held` is the remote copy of `own`, which no other session has."""
    x, kind = rng.standard_normal(own.shape), rng.random()
    if kind < 0.3:
        assert_allclose(client.call("matmul", x, own), x @ own, atol=1e-12)
    elif kind < 0.75:
        assert_allclose((held * kind + 1).numpy(), own * kind + 1)
    elif kind < 0.85:
        assert_allclose(client.get(ndwire.grad(lambda y: (y * held).sum())(client.put(x))), own)
    elif kind < 0.92:
        assert_array_equal(client.vjp("multiply", x, held, cotangent=x)[0], x * own)
    elif kind < 0.98:
        with pytest.raises(ndwire.InvalidArgument):
            client.call("matmul", x, x[1:])
    elif kind < 0.99:
        client.tensors.put(name, x)
        assert_array_equal(client.tensors.get(name).numpy(), x)
    elif kind < 0.995:
        large = np.full(300_000, kind)
        assert_array_equal(client.call("negative", large), -large)
    else:
        job = client.jobs.submit("negative", x)
        assert_array_equal([item.value for item in job.results()], -x)
        job.delete()


def test_many_sessions_and_mixed_requests(capped, tmp_path):
    (tmp_path / "tokens").write_text("".join(f"user{n}:token{n}\n" for n in range(20)))
    server = capped(f"--tokens={tmp_path / 'tokens'}", "--memory-limit=512MiB", token="token0")
    marks, rounds, warming = [], 10, threading.Semaphore(4)
    # Figures are taken while every session is open and none has a request under way.
    pause = threading.Barrier(
        SESSIONS, lambda: marks.append((server.usage(), server.client.info().sessions))
    )

    def session(index):
        rng = np.random.default_rng(index)
        own = rng.standard_normal((8, 8))
        try:
            with ndwire.connect(
                server.address,
                token=f"token{index % 20}",
                timeout=120,
                shared_memory=index % 2 == 0,
            ) as client:
                held = client.put(own)
                # A connection's buffers grow at its first large message, and then stay.
                with warming:
                    assert client.call("negative", np.ones(300_000)).max() == -1
                for _ in range(rounds):
                    for _ in range(REQUESTS // SESSIONS // rounds):
                        one_request(client, held, own, rng, str(index))
                    pause.wait()
        except threading.BrokenBarrierError:
            return
        except BaseException:
            pause.abort()
            raise

    began = time.monotonic()
    with ThreadPoolExecutor(SESSIONS) as threads:
        list(threads.map(session, range(SESSIONS)))
    memory, files = zip(*((usage.memory >> 20, usage.files) for usage, _ in marks), strict=True)
    print(f"\n{REQUESTS} requests in {time.monotonic() - began:.0f} s")
    print(f"after each tenth: {memory} MiB, {files} files")
    assert min(sessions for _, sessions in marks) >= SESSIONS
    assert max(memory[-3:]) < 1.2 * max(memory[:3])
    assert max(files) < min(files) + 10
    # A close that did not get through in time leaves its session to the lease.
    eventually(lambda: not server.client.info().sessions, 70)


def test_four_times_more_demand_than_memory(capped):
    server, clients, size = capped("--memory-limit=256MiB"), 16, 32 * MIB

    def ask(index):
        outcomes = Counter()
        with ndwire.connect(server.address, timeout=120) as client:
            x = np.full(size, index, "int8")
            for turn in range(6):
                try:
                    y = client.call("negative", x) if turn % 2 else (-client.put(x)).numpy()
                    assert y.min() == y.max() == -index
                    outcomes["answered"] += 1
                except ndwire.ResourceExhausted as refusal:
                    outcomes[refusal.reason] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as threads:
        outcomes = sum(threads.map(ask, range(clients)), Counter())
    metrics = server.metrics()
    waited, refusals = (
        metrics["phase_seconds_total", "queue"],
        metrics["refusals_total", "MEMORY_BUSY"],
    )
    print(f"\n{dict(outcomes)}, after {refusals:.0f} refusals and {waited:.0f} s of waits")
    print(f"peak {server.peak >> 20} MiB")
    assert set(outcomes) <= {"answered", "MEMORY_BUSY"}
    assert outcomes["answered"] > 2 * outcomes["MEMORY_BUSY"]
    assert waited > 0
    eventually(lambda: not server.worker().memory_used_bytes)


def test_clients_that_die_or_never_read(capped, tmp_path):
    server = capped("--memory-limit=768MiB", "--lease=5s", "--stall-timeout=5s", "--queue-depth=16")
    samples, done = [], threading.Event()

    def bystander():
        for turn in itertools.takewhile(lambda _: not done.wait(0.05), itertools.count()):
            x, began = np.ones(300_000 if turn % 5 == 0 else 4), time.monotonic()
            assert_array_equal(server.client.call("negative", x), -x)
            samples.append(time.monotonic() - began)

    def seconds_to_free():
        began = time.monotonic()
        eventually(
            lambda: not server.worker().memory_used_bytes and not server.client.info().sessions, 30
        )
        return time.monotonic() - began

    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        watching = thread.submit(bystander)
        stack.callback(done.set)
        log, program = tmp_path / "uploaders", SCRIPTS / "uploader.py"
        uploaders = [Process(program, [server.address], log, log) for _ in range(8)]
        for each in uploaders:
            stack.callback(each.kill)
        eventually(lambda: server.worker().memory_used_bytes >= 8 * 24 * MIB, 60)
        for each in uploaders:
            each.kill()
        after_kills = seconds_to_free()
        unread = []
        for _ in range(16):
            raw = deaf(server.address)
            large, small = (raw.upload(raw.open(), np.ones(n * MIB, "int8")) for n in (16, 3))
            unread.append((raw, raw.stub.Download(session_pb2.DownloadRequest(handle=large))))
            unread.append(raw.stub.Session(stack.enter_context(fetches(small, 1000))))
        after_silence = seconds_to_free()
    watching.result()
    print(f"\nfree {after_kills:.1f} s after the kills, {after_silence:.1f} s after the silence")
    print(f"bystander: median {statistics.median(samples):.3f} s, worst {max(samples):.1f} s")
    assert server.log.count("is cut off") >= 32


def test_malformed_requests(capped):
    server, threads = capped(*FLAGS), 4
    fuzzers = [Fuzzer(server.raw, seed) for seed in range(1, threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        faults = [
            f for each in pool.map(lambda z: z.run(MALFORMED // threads), fuzzers) for f in each
        ]
    outcomes = sum((fuzzer.outcomes for fuzzer in fuzzers), Counter())
    print(f"\n{dict(outcomes)}; peak {server.peak >> 20} MiB")
    assert faults == []
    eventually(lambda: not server.client.jobs.list(["queued", "running"]))
