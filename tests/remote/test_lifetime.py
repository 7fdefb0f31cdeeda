"""Sessions that are interrupted, cut off, abandoned, forked or lost."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ndwire
from support.proxies import cutting_proxy
from support.servers import eventually


def endless(client):
    return ndwire.op("spectral_norm", client.put(np.eye(2)), power_iters=10**12).sigma


def python(code, address):
    command = [
        sys.executable,
        "-c",
        f"import os, ndwire; client = ndwire.connect({address!r})\n{code}",
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_one_threads_long_op_does_not_block_anothers_read(server, remote):
    x = remote.put(1)
    with ThreadPoolExecutor(1) as thread:
        stuck = thread.submit(lambda: endless(remote).numpy())
        eventually(lambda: server.worker().active)
        try:
            assert (x + 1).numpy(timeout=10) == 2
        finally:
            remote.close()
        assert isinstance(stuck.exception(), ndwire.Cancelled)
    eventually(lambda: not server.worker().active)


@pytest.mark.parametrize("how", ["ctrl-c", "timeout"])
def test_giving_up_cancels_the_work_and_leaves_the_session_usable(server, remote, how):
    earlier = remote.put(1) + 1
    slow = endless(remote)
    eventually(lambda: server.worker().active)
    waiting = slow + 1
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if how == "ctrl-c":
            main = threading.main_thread().ident
            threading.Timer(0.3, signal.pthread_kill, [main, signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else ndwire.DeadlineExceeded):
            waiting.numpy(timeout=30 if how == "ctrl-c" else 0.3)
    finally:
        signal.signal(signal.SIGINT, before)
    for array in (slow, waiting):
        with pytest.raises(ndwire.Cancelled):
            array.numpy()
    assert not server.worker().active
    assert int(earlier + 1) == 3


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_the_client_usable(serve):
    server = serve()
    code = """
import random, signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
x = client.put(1.0).wait()
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
        for _ in range(100):
            (x * client.put(2.0) + 1).numpy()
    except KeyboardInterrupt:
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert (x + 1).numpy(timeout=10) == 2
print("usable", flush=True)
input()
"""
    with python(code, server.address) as process:
        assert process.stdout.readline() == "usable\n"
        eventually(lambda: server.worker().memory_used_bytes == 8)
        print(file=process.stdin, flush=True)


def test_ctrl_c_loses_no_answer_that_was_for_another_thread(serve):
    """A waiting thread reads replies for all. It is interrupted at each call as it files one."""
    client = serve().client
    x, stop = client.put(np.arange(2000.0)).wait(), threading.Event()

    def read():
        while not stop.is_set():
            assert x.numpy(timeout=10)[-1] == 1999

    def interrupt(moments, frame, event, called):
        # From Python 3.14 a profiler sees a lock's `__enter__`, after which no code could free it.
        is_moment = event == "c_return" and called.__name__ != "__enter__"
        if is_moment and frame.f_code.co_name == "_on_response" and next(moments):
            raise KeyboardInterrupt

    def read_until_interrupted(moment):
        sys.setprofile(partial(interrupt, (step == moment for step in itertools.count())))
        try:
            for _ in range(100_000):
                x.numpy(timeout=10)
        finally:
            sys.setprofile(None)

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(read)
        try:
            for moment in range(100):
                with pytest.raises(KeyboardInterrupt):
                    read_until_interrupted(moment)
        finally:
            stop.set()
        other.result()


@pytest.mark.slow
def test_a_signal_handler_may_close_the_client_at_any_moment(serve):
    code = """
import faulthandler, random, signal
signal.signal(signal.SIGALRM, lambda *_: client.close())
random.seed(0)
for _ in range(40):
    faulthandler.dump_traceback_later(20, exit=True)
    client = ndwire.connect(client.address)
    x = client.put(1.0).wait()
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-3, 1e-2))
    try:
        while True:
            (x + 1).numpy()
    except ndwire.Cancelled:
        print("closed")
"""
    with python(code, serve().address) as process:
        assert process.stdout.read() == "closed\n" * 40


def test_a_cut_connection_resumes_with_nothing_lost_or_run_twice(serve):
    server = serve()
    add_one = ndwire.program(lambda x: x + 1)
    with cutting_proxy([server], 3000, cuts=6) as address, ndwire.connect(address) as client:
        x = client.put(0)
        for step in range(1, 301):
            x = add_one(x)
            if step % 3 == 0:
                assert int(x) == step
        # Besides the reads, each new stream is a round trip.
        assert client.stats().round_trips >= 102 + 6
    assert server.worker().completed == 300


def test_a_restart_loses_old_arrays_and_the_client_goes_on(serve):
    first = serve()
    client = first.client
    old, double = client.put(7).wait(), ndwire.program(lambda x: x * 2)
    assert int(double(old)) == 14
    first.process.terminate()
    assert first.process.wait(30) == 0
    serve(listen=first.address)
    new = client.put(8)
    assert int(double(new)) == 16
    for use in (old.numpy, lambda: old + 1, lambda: new + old, lambda: double(old)):
        with pytest.raises(ndwire.SessionLost):
            use()


def test_a_read_does_not_wait_for_ever_for_a_dead_server(serve):
    server = serve()
    with ndwire.connect(server.address, timeout=1) as client:
        x = client.put(1).wait()
        server.process.kill()
        with pytest.raises(ndwire.Unavailable, match="cannot reach"):
            (x + 1).numpy()


def test_an_idle_client_keeps_its_arrays_and_a_killed_one_does_not(serve):
    server = serve("--lease=1s")
    code = (
        "x = client.put([1.0] * 100).wait()\nwhile True: print(float(x.sum()), flush=True); input()"
    )
    with python(code, server.address) as child:
        assert child.stdout.readline() == "100.0\n"
        time.sleep(2.5)
        print(file=child.stdin, flush=True)
        assert child.stdout.readline() == "100.0\n"
        assert server.worker().memory_used_bytes >= 800
        child.kill()
    eventually(lambda: (server.client.info().sessions, server.worker().memory_used_bytes) == (0, 0))


def test_a_session_ends_with_its_process_or_its_last_reference(serve):
    server = serve()
    with python("x = client.put(1).wait()", server.address) as child:
        assert child.wait() == 0
    assert server.client.info().sessions == 0
    x = ndwire.connect(server.address).put(1)
    gc.collect()
    assert int(x + 1) == 2
    del x
    eventually(lambda: (gc.collect(), server.client.info().sessions)[1] == 0)


FORK = """
if not os.fork():
    try:
        print(int({child}), flush=True)
    except ndwire.Unavailable as error:
        print(error, flush=True)
    client.close()
    os._exit(0)
os.wait()
print(int({parent}))
"""


def test_a_client_made_before_a_fork_works_in_both_processes(server):
    code = FORK.format(child="client.put(1) + 1", parent="client.put(2) + 1")
    with python(code, server.address) as process:
        assert process.stdout.read().split() == ["2", "3"]


@pytest.mark.parametrize("use", ["x", "x + 1", "client.put(1)"])
def test_a_client_in_use_at_a_fork_tells_the_child(server, use):
    code = "x = client.put(2).wait()" + FORK.format(child=use, parent="x + 1")
    with python(code, server.address) as process:
        refusal, answer = process.stdout.read().splitlines()
    assert ("before a fork" in refusal, answer) == (True, "3")
