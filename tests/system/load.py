"""A mixed load in the background, paced so that it leaves a small machine room for a browser."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp

HELD_BYTES = 24 << 20


@contextmanager
def mixed_load(client, seconds=120):
    """Small calls, large ones, remote arrays and mistakes, until the block or the time ends."""
    rng = np.random.default_rng(0)
    small, large = (rng.standard_normal((n, n), "float32") for n in (16, 256))
    held = client.put(np.ones(HELD_BYTES, "uint8"))

    def call_small():
        client.call("matmul", small, small)

    def call_large():
        client.call("matrix_rank", large)

    def use_remote_arrays():
        x = client.put(large)
        float(xp.sum(xp.tanh(x @ x)))

    def make_a_mistake():
        with pytest.raises(ndwire.InvalidArgument):
            client.call("cholesky", -np.eye(3))

    done, end = Event(), time.monotonic() + seconds

    def repeat(work, pause):
        while not done.wait(pause) and time.monotonic() < end:
            work()

    pauses = {call_small: 0.01, call_large: 0.2, use_remote_arrays: 0.1, make_a_mistake: 0.3}
    with ThreadPoolExecutor(len(pauses)) as pool:
        loops = [pool.submit(repeat, *each) for each in pauses.items()]
        try:
            yield
        finally:
            done.set()
    for loop in loops:
        loop.result()
    del held
