"""Python functions that are published, and called on local arrays."""

import asyncio
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as rnp
from ndwire import InvalidArgument, NotFound

RNG = np.random.default_rng(0)
W = RNG.standard_normal((3, 4), np.float32)
X = RNG.standard_normal(3, np.float32)


def cost(client, action):
    """The round trips, and the bytes both ways, that an action takes."""
    before = client.stats()
    action()
    after = client.stats()
    moved = after.bytes_sent - before.bytes_sent + after.bytes_received - before.bytes_received
    return after.round_trips - before.round_trips, moved


@pytest.fixture(scope="module")
def affine(client):
    return client.functions.publish(
        "sdk.affine", lambda x, count: xp.tanh(x @ W * 0.5) + xp.astype(count, x.dtype), (X, 1)
    )


def test_inputs_go_by_position_or_name_and_numbers_take_their_dtypes(affine):
    want = np.tanh(X @ W * 0.5) + 2
    for got in (
        affine(X, 2),
        affine(count=np.int64(2), x=X.astype(">f4")),
        affine(X.tolist(), count=2.0),
        affine(np.repeat(X, 2)[::2], np.array(2), device="cpu", timeout=30),
    ):
        assert (type(got), got.dtype, got.flags.writeable) == (np.ndarray, np.float32, True)
        assert_allclose(got, want, rtol=1e-6)


def test_a_call_is_one_round_trip(client, affine):
    following = client.functions.get("sdk.affine")
    assert [cost(client, lambda f=f: f(X, 1))[0] for f in (affine, following)] == [1, 1]


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((X,), {}, r"the input 'count' is missing; it is int64\[\]"),
        ((X, 1, 2), {}, r"3 inputs were given, but it takes \['x', 'count'\]"),
        ((X,), {"cuont": 1}, "unknown input 'cuont'; did you mean 'count'"),
        ((X, 1), {"x": X}, "the input 'x' is given both"),
        ((W, 1), {}, r"the input 'x' must be float32\[3\], not float32\[3, 4\]"),
        ((np.ones(3), 1), {}, r"the input 'x' must be float32\[3\], not float64\[3\]; convert"),
        ((X, 1.5), {}, "the input 'count' must be int64, which cannot hold 1.5"),
        ((X, 2**63), {}, "the input 'count' must be int64, which cannot hold"),
        (([1e300, 0, 0], 1), {}, "the input 'x' must be float32, which cannot hold 1e"),
        (([1j, 0, 0], 1), {}, "the input 'x' must be float32, but has complex"),
        (("text", 1), {}, "the input 'x': .*it holds text"),
        (([[1], [2, 3]], 1), {}, "the input 'x': cannot be read as an array"),
        ((X, 1), {"outputs": "other"}, "unknown output 'other'"),
    ],
)
def test_a_wrong_input_is_named(affine, inputs, named, message):
    with pytest.raises(InvalidArgument, match=f"^sdk.affine: {message}"):
        affine(*inputs, **named)


class Pair(NamedTuple):
    low: object
    high: object


@dataclass
class Record:
    low: object
    high: object


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (Pair, ("low", "high")),
        (Record, ("low", "high")),
        (lambda a, b: {"x": a, "none": None, "top-1": b}, ("x", "top-1")),
        (lambda a, b: (a, b), ("output_0", "output_1")),
        (lambda a, b: {"range": [a, b]}, ("range_0", "range_1")),
    ],
)
def test_a_result_names_the_outputs(client, pack, names):
    f = client.functions.publish("sdk.range", lambda x: pack(x.min(), x.max()), (X,))
    assert tuple(port.name for port in f.info.outputs) == names
    result = f(X)
    assert result._fields == tuple(name.replace("-", "_") for name in names)
    assert result == pickle.loads(pickle.dumps(result)) == (X.min(), X.max())
    assert f(X, outputs=names[1]) == X.max()


def test_inputs_take_the_names_of_the_parameters(client):
    def f(a, /, *rest, timeout, scale=3, **more):
        return a + 10 * rest[0] + 100 * timeout + 1000 * more["z"] * scale

    with pytest.raises(InvalidArgument, match="does not suit the function's parameters"):
        client.functions.publish("sdk.names", f, (1, 1))
    starred = client.functions.publish("sdk.names", lambda a, *rest: a - rest[1], (1, 1, 1))
    assert starred(5, rest_1=2, rest_0=0) == 3
    keyed = client.functions.publish(
        "sdk.names",
        lambda a, *, timeout, **more: f(a, a, timeout=timeout, **more),
        {"z": 1, "timeout": 1, "a": 1},
    )
    assert [port.name for port in keyed.info.inputs] == ["a", "timeout", "z"]
    assert keyed(1, timeout=2, z=3) == 9211


def test_outputs_may_be_inputs_constants_or_repeated(client):
    f = client.functions.publish("sdk.plain", lambda x, unused: (x, x, W, 2.5), (X, X))
    for x in (X, client.put(X)):
        for got, want in zip(f(x, X), (X, X, W, 2.5), strict=True):
            assert_array_equal(np.asarray(got), want, strict=True)


def test_what_it_closes_over_stays_on_the_server_with_its_value(client):
    corpus = RNG.standard_normal((2000, 64), np.float32)
    client.tensors.put("sdk/corpus", corpus)
    named, computed, local = client.tensors.get("sdk/corpus"), client.put(corpus) * 2, corpus[0] + 0

    def score(query):
        return (named + computed) @ (query + local)

    computed.wait()
    moved = cost(client, lambda: client.functions.publish("sdk.score", score, (local,)))[1]
    assert moved < corpus.nbytes / 20
    client.tensors.delete("sdk/corpus")
    local[:] = 0
    got = client.functions.get("sdk.score")(corpus[1])
    assert_allclose(got, 3 * corpus @ (corpus[1] + corpus[0]), atol=1e-3)


def test_it_may_use_numpy_loops_and_other_functions(client, affine):
    def f(x, turns):
        x[0] = 1
        y = rnp.concatenate([affine(x, 0), x])
        return ndwire.fori_loop(0, turns, lambda i, y: y * 2, y)

    x = X.copy()
    got = client.functions.publish("sdk.nested", f, (x, 1))(x, 3)
    assert_array_equal(x, X)
    x[0] = 1
    assert_allclose(got, 8 * np.concatenate([np.tanh(x @ W * 0.5), x]), rtol=1e-5)


def test_a_batched_function_is_written_for_one_row(client):
    f = client.functions.publish("sdk.rows", lambda x: (x - x.mean()) @ W, (X,), batched=True)
    assert repr(f) == (
        "<ndwire.Function sdk.rows(x: float32[batch, 3]) -> (output: float32[batch, 4]), "
        "version 1, batched>"
    )
    # The last is too large to go inside a message, either way.
    for count in (1, 5, 400_000):
        rows = RNG.standard_normal((count, 3), np.float32)
        assert_allclose(f(rows), (rows - rows.mean(1, keepdims=True)) @ W, atol=1e-5)
    with pytest.raises(InvalidArgument, match=r"takes a first axis of rows, as in x\[None\]"):
        f(X)


def test_without_a_version_it_follows_later_publishes(client):
    publish = client.functions.publish
    first = publish("sdk.next", lambda a, b: a - b, (1, 1))
    f = client.functions.get("sdk.next")
    publish("sdk.next", lambda a, b: 10 * (a - b), (1, 1))
    assert (f(5, 2), f.version) == (30, 2)
    # The old names would still be accepted, in the wrong places.
    publish("sdk.next", lambda b, a: 100 * (b - a), (1, 1))
    assert f(5, 2) == 300
    publish("sdk.next", lambda b, a: {"sum": b + a, "product": b * a}, (1, 1))
    assert f(5, 2)._asdict() == {"sum": 7, "product": 10}
    publish("sdk.next", lambda x: -x, (X,))
    with pytest.raises(InvalidArgument, match="2 inputs were given"):
        f(5, 2)
    publish("sdk.next", lambda x, y, z: x + y + z, (1, 1, 1))
    assert (f(1, 2, 3), f.info.versions) == (6, (1, 2, 3, 4, 5, 6))
    assert first(5, 2) == pickle.loads(pickle.dumps(first))(5, 2) == 3
    assert client.functions.get("sdk.next", version=2)(5, 2) == 30

    client.functions.delete("sdk.next", version=6)
    assert_array_equal(f(X), -X)
    client.functions.delete("sdk.next")
    assert "sdk.next" not in [each.name for each in client.functions.list()]
    for gone in (lambda: f(X), lambda: first(5, 2), lambda: client.functions.delete("sdk.next")):
        with pytest.raises(NotFound, match=r"sdk\.next"):
            gone()


@pytest.mark.parametrize(
    ("source", "example", "message"),
    [
        (lambda x: x, None, "needs example inputs"),
        (lambda x: None, (X,), "must return at least one array"),
        (lambda x: (x, "label"), (X,), "the output 'output_1'"),
        (lambda x: {"a": {"b": x}, "a_b": x}, (X,), "each output needs a name of its own"),
        (lambda x: x, ({"w": X},), "the example of 'x'"),
        (lambda x: x if x.sum() > 0 else -x, (X,), "a value cannot be read .* with .*'x'"),
        (W, (X,), "the source must be a Python function"),
    ],
)
def test_a_bad_source_publishes_nothing(client, source, example, message):
    with pytest.raises(InvalidArgument, match=message):
        client.functions.publish("sdk.bad", source, example)
    with pytest.raises(NotFound):
        client.functions.get("sdk.bad")


@pytest.mark.parametrize("version", [0, -1, 1.0, "1", 2**64])
def test_a_bad_version_deletes_nothing(client, affine, version):
    with pytest.raises(InvalidArgument, match="a version is a whole number"):
        client.functions.delete("sdk.affine", version)
    assert client.functions.get("sdk.affine").version == 1


def test_asyncio(server):
    async def main():
        async with ndwire.aio.connect(server.address) as client:
            await client.functions.publish("sdk.aio", lambda x: x @ W, (X,), batched=True)
            f = await client.functions.get("sdk.aio")
            results = await asyncio.gather(*(f(X[None] * n) for n in range(8)))
            remote = await client.get(await f(x=await client.put(X[None])))
            job = await client.jobs.submit(f, [X])
            (item,) = [each async for each in job.results()]
            await client.functions.share("sdk.aio", "*")
            listed = {each.name: each.shared_with for each in await client.functions.list()}
            assert listed["sdk.aio"] == ("*",)
            await client.functions.delete("sdk.aio")
            with pytest.raises(NotFound):
                await f(X[None])
            return np.concatenate([*results, remote, [item.value]])

    assert_allclose(asyncio.run(main()), np.outer([*range(8), 1, 1], X @ W), rtol=1e-5)
