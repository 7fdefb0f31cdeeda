"""A parent whose two clients hold arrays, and whose children connect. It prints what they give.

Its arguments are a scenario and the server's address.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import ndwire
import ndwire.array_api as xp

SCENARIO, ADDRESS = sys.argv[1:]


@ndwire.program
def double(x):
    return x * 2


def afresh(k):
    with ndwire.connect(ADDRESS) as client:
        return int(double(client.put(k)))


def apply(client, f, k):
    with client:
        return int(f(xp.asarray(k)))


def in_child(task):
    """Forks, and has the child leave as a script does. Returns its status."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    signal.alarm(30)
    try:
        task()
    except ndwire.Unavailable as error:
        print(error, flush=True)
    sys.exit()


def linger_and_connect():
    """New threads take over the stacks of those that the fork left behind."""
    threads = [threading.Thread(target=time.sleep, args=[0.02]) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert afresh(2) == 4


def forks(clients, arrays):
    stop, failures = threading.Event(), []

    def repeat(work):
        try:
            while not stop.wait(0.001):
                work()
        except ndwire.Error as error:
            failures.append(error)

    statuses = [in_child(linger_and_connect) for _ in range(4)]
    jobs = clients[0].info, lambda: int(arrays[1] + 1)
    threads = [threading.Thread(target=repeat, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()
    statuses += [in_child(linger_and_connect) for _ in range(4)]
    stop.set()
    for thread in threads:
        thread.join()
    print(set(statuses), failures)


def pools(clients, arrays):
    for method in ("fork", "forkserver", "spawn"):
        context = multiprocessing.get_context(method)
        with context.Pool(2 if method == "fork" else 1) as pool:
            print(pool.map(afresh, [1, 2]), pool.map(partial(apply, clients[0], double), [3]))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        print(list(pool.map(apply, clients, [xp.negative, double], [1, 2])))


def inherited(clients, arrays):
    own = ndwire.aio.connect(ADDRESS)
    asyncio.run(own.info())
    os.environ["NDWIRE_ADDRESS"] = ADDRESS
    xp.ones(1).wait()
    with ndwire.local(devices="cpu") as private:
        kept = private.put(5).wait()
        for task in (
            lambda: print(apply(ndwire.connect(private.address), double, 1), flush=True),
            lambda: double(arrays[0]),
            lambda: asyncio.run(own.info()),
            lambda: asyncio.run(ndwire.aio.connect(ADDRESS).info()),
            lambda: in_child(lambda: print(afresh(3), flush=True)),
        ):
            assert not in_child(task)
        print(int(kept), flush=True)
    assert not in_child(lambda: print(xp.ones(1).tolist(), flush=True))
    asyncio.run(own.close())


def interrupted(clients, arrays):
    """Another thread is in a call that ends only with its client."""
    client = ndwire.connect(ADDRESS)
    kept = client.put(7).wait()
    ends = []

    def call():
        try:
            client.call("spectral_norm", [[1.0]], power_iters=10**12)
        except ndwire.Error as error:
            ends.append(type(error).__name__)

    (thread := threading.Thread(target=call)).start()
    while not clients[0].info().workers[0].active:
        time.sleep(0.01)
    statuses = {in_child(linger_and_connect) for _ in range(3)}
    print(statuses, ends, int(kept + 1))
    client.close()
    thread.join()
    print(ends)


def once(clients, arrays):
    print(in_child(lambda: print(afresh(1), flush=True)))


if __name__ == "__main__":
    clients = [ndwire.connect(ADDRESS) for _ in range(2)]
    arrays = [client.put(1).wait() for client in clients]
    globals()[SCENARIO](clients, arrays)
    print([int(x + 1) for x in arrays])
