"""Reads a job's output folder with the `safetensors` library."""

import json

from safetensors.numpy import load_file

from support.numerics import assert_same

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
