"""Reads a job's output folder with the `safetensors` library."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.numpy import load_file

import ndwire
from support.numerics import assert_same
from support.servers import SCRIPTS, eventually

INDEX, FAILURES = "model.safetensors.index.json", "failures.jsonl"


def read_shards(folder):
    """Each tensor and its shard's name, by name. Every file must be whole, and no name repeat."""
    tensors, places = {}, {}
    for path in sorted(folder.glob("[!.]*")):
        if path.name == INDEX:
            json.loads(path.read_text())
        elif path.name != FAILURES:
            shard = load_file(path)
            assert not shard.keys() & tensors.keys()
            tensors |= shard
            places |= dict.fromkeys(shard, path.name)
    return tensors, places


def read_failures(folder):
    path = folder / FAILURES
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def assert_holds(folder, expected):
    """Checks that the shards and the index have just these tensors. Returns the metadata."""
    tensors, places = read_shards(folder)
    assert sorted(tensors) == sorted(expected)
    for name, value in expected.items():
        assert_same(tensors[name], value)
    pairs = dict(json.loads((folder / INDEX).read_text(), object_pairs_hook=list))
    assert sorted(pairs["weight_map"]) == sorted(places.items())
    metadata = dict(pairs["metadata"])
    assert metadata["total_size"] == sum(x.nbytes for x in tensors.values())
    return metadata


def mixed_items(count):
    """Items for `cumulative_sum` with repeated keys, large results and failures.

    Also returns the tensors that their folder should get, and the keys that fail.
    """
    rng, items, expected, failed = np.random.default_rng(0), [], {}, []
    for index in range(count):
        key = "again" if index % 7 == 1 else f"k{index}"
        x = rng.integers(0, 9, 140_000 if index % 4 == 0 else rng.integers(1, 4))
        if index % 11 == 5:
            x = np.ones((2, 2))
            failed.append(key)
        else:
            expected[f"{key}#{index}" if key in expected else key] = np.cumsum(x)
        items.append(ndwire.Item(key, x))
    return items, expected, failed


def assert_complete(job, folder, expected, failed):
    assert job.state == "completed_with_failures"
    assert assert_holds(folder, expected)["failed"] == len(failed)
    assert [each["key"] for each in read_failures(folder)] == failed
    values = [item.value for item in job.results() if not item.error]
    for value, x in zip(values, expected.values(), strict=True):
        assert_same(value, x)


def run_through_kills(serve, flags, items, steps, after_kill, env=None, seconds=None):
    """Runs such items to "out", on servers that each die at the next of `steps`, or of `seconds`.

    Returns the job, by way of the last server, and the number of deaths.
    """

    def start(**where):
        crash = {"CRASH_AFTER_STEPS": str(next(steps, -1)), **(env or {})}
        server = serve(*flags, program=SCRIPTS / "small_shards.py", env=crash, **where)
        return server, time.monotonic() + next(seconds or iter(()), math.inf)

    def user():
        job = client.jobs.submit("cumulative_sum", items, output="out", request_id="once")
        return job.wait(150, progress=False).id

    (server, end), kills = start(), 0
    with ThreadPoolExecutor(1) as thread, ndwire.connect(server.address) as client:
        outcome = thread.submit(user)
        while not outcome.done():
            if server.process.poll() or time.monotonic() > end:
                server.process.kill()
                server.process.wait()
                after_kill()
                (server, end), kills = start(listen=server.address, data=server.data), kills + 1
            time.sleep(0.002)
        return server.client.jobs.get(outcome.result()), kills


def computed_but_unwritten(serve, folder, items):
    """Gives the data directory of a job whose items are done, and whose folder is empty."""
    server = serve(f"--mount-rw=out={folder}")

    def blocking():
        (folder / "00000-0000000000000000.safetensors").touch()
        yield from items

    job = server.client.jobs.submit("cumulative_sum", blocking(), output="out")
    eventually(lambda: job.refresh().obstacle)
    assert "from another job" in str(job.info.obstacle)
    server.process.terminate()
    server.process.wait()
    next(folder.iterdir()).unlink()
    return server.data, job.id
