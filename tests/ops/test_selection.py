"""Selection, counting and searching, at sizes that take their kernels' other paths."""

import numpy as np
import pytest

import ndwire
from support.numerics import assert_same


def awkward(shape, share_of_nan):
    """Floats with many ties, zeros of both signs, infinities and NaN."""
    rng = np.random.default_rng(0)
    x = rng.choice([-np.inf, -1.0, -0.0, 0.0, 2.0, np.inf], shape, p=[0.001, *[0.2495] * 4, 0.001])
    return np.where(rng.random(shape) < share_of_nan, np.nan, x)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("share_of_nan", [0, 0.001, 0.998])
def test_top_k_is_the_start_of_the_stable_order(on, largest, share_of_nan):
    x = awkward((2, 10_007), share_of_nan)
    order = on.call("argsort", x, descending=largest)
    for k in (0, 1, 30, 1000, 10_007):
        values, indices = on.call("top_k", x, k=k, largest=largest)
        assert_same(indices, order[:, :k])
        assert values.tobytes() == np.take_along_axis(x, indices, -1).tobytes()


def test_top_k_finds_elements_at_either_end(on):
    x = np.arange(10_007)
    assert on.call("top_k", x, k=3).indices.tolist() == [10_006, 10_005, 10_004]
    assert on.call("top_k", x, k=3, largest=False).indices.tolist() == [0, 1, 2]


def test_a_partition_has_numpys_order_on_a_cpu(on):
    x, kth = awkward((3, 2000), 0.01), np.array([5, 1000, -1])
    got, order = on.call("partition", x, kth), on.call("argpartition", x, kth)
    assert_same(got[:, kth], np.sort(x)[:, kth])
    assert_same(np.take_along_axis(x, order, -1)[:, kth], np.sort(x)[:, kth])
    if on.device == "cpu":
        assert_same(got, np.partition(x, kth))
        assert_same(order, np.argpartition(x, kth))


def test_a_partitions_gradient_follows_each_element(on):
    x = np.random.default_rng(0).permutation(500).astype(float)
    gradient, _ = on.vjp("partition", x, 100, cotangent=on.call("partition", x, 100))
    assert_same(gradient, x)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "uint8"])
def test_evenly_spaced_elements_are_searched_exactly(on, side, dtype):
    grid = np.linspace(10, 210, 101 if "int" in dtype else 301).astype(dtype)
    near = [np.nextafter(grid, 0), grid, np.nextafter(grid, 255), np.arange(256)]
    if "float" in dtype:
        near.append([np.nan, np.inf, -np.inf, 1e30])
    sought = np.tile(np.concat(near).astype(dtype), (10, 1))
    assert_same(on.call("searchsorted", grid, sought, side=side), grid.searchsorted(sought, side))


def test_counts_span_many_blocks(on):
    x = np.random.default_rng(0).integers(0, 100, 300_001, dtype="uint8")
    assert_same(on.call("bincount", x, size=100), np.bincount(x))
    assert_same(on.call("bincount", x, x / 4, size=100), np.bincount(x, x / 4))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "reason"),
    [
        ("top_k", [[1, 2]], {"k": 3}, "BAD_ARGUMENT"),
        ("top_k", [[1, 2]], {"k": -1}, "BAD_ARGUMENT"),
        ("top_k", [1.0], {"k": 1}, "BAD_ARGUMENT"),
        ("partition", [[1, 2], 0.5], {}, "BAD_ARGUMENT"),
        ("partition", [[1, 2], 2], {}, "BAD_VALUE"),
        ("argpartition", [[1, 2], [0, -3]], {}, "BAD_VALUE"),
        ("bincount", [[0, 2]], {"size": 2}, "BAD_VALUE"),
        ("bincount", [[0, -1]], {"size": 2}, "BAD_VALUE"),
        ("bincount", [[0, 1]], {"size": -1}, "BAD_ARGUMENT"),
        ("bincount", [[0, 1], [1.0]], {"size": 2}, "BAD_ARGUMENT"),
    ],
)
def test_bad_arguments_are_refused(on, op, inputs, attrs, reason):
    with pytest.raises(ndwire.InvalidArgument) as refusal:
        on.call(op, *inputs, **attrs)
    assert refusal.value.reason == reason


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "grid",
    [
        np.linspace(-1, 3, 1001),
        np.linspace(1e9, 1e9 + 1e-3, 30),
        np.linspace(0.1, 0.7, 50, dtype="float32"),
        np.arange(40) + np.sin(np.arange(40)) / 40,
        np.arange(20) * 100_000 + 2**62,
    ],
)
def test_searching_at_the_boundaries_of_an_even_grid(client, grid, side):
    if grid.dtype.kind == "f":
        ends = np.array([np.nan, np.inf, -np.inf], grid.dtype)
        near = [np.nextafter(grid, ends[1]), np.nextafter(grid, ends[2]), ends]
    else:
        near = [grid - 1, grid + 1, -grid]
    sought = np.resize(np.concatenate([grid, grid[:-1] + np.diff(grid) // 2, *near]), (7, 20_000))
    found = client.call("searchsorted", grid, sought, side=side)
    assert_same(found, grid.searchsorted(sought, side))
