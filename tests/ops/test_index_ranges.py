"""Indices, counts and assigned values at the ends of their ranges, against Python's integers."""

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
ITEMS = list(range(300))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_index_never_wraps(on, dtype):
    limits = np.iinfo(dtype)
    for index in (limits.min, limits.max):
        indices = np.array([index, 1], dtype)
        if -300 <= index < 300:
            assert on.call("take", ITEMS, indices).tolist() == [ITEMS[index], 1]
            flat = on.call("ravel_index", indices, np.array([299], "u8"), shape=(300, 300))
            assert flat.tolist() == [ITEMS[index] * 300 + 299, 599]
            continue
        for op, values in (("take", ()), ("index_put", (0,)), ("index_add", (0,))):
            with pytest.raises(ndwire.InvalidArgument, match=f"the index {index} is out of range"):
                on.call(op, np.zeros(300), indices, *values)


def test_slices_and_shifts(on):
    ends = (-(2**63), 2**63 - 1)
    for start in ends:
        for step in ends:
            found = on.call("slice", ITEMS, start=start, stop=~start, step=step)
            assert found.tolist() == ITEMS[start:~start:step]
        rolled = on.call("roll", ITEMS, shift=(start, start), axis=(0, 0))
        assert rolled.tolist() == [(item - 2 * start) % 300 for item in ITEMS]


def test_counts_of_repeats_never_wrap(on):
    assert on.call("repeat", [1, 2], np.array([127, 127], "i1")).tolist() == [1] * 127 + [2] * 127
    for counts in (np.array([2**64 - 1, 2, 0], "u8"), np.array([2**63 - 1, 2**63 - 1, 4])):
        with pytest.raises(ndwire.InvalidArgument, match=r"their sum below 2\^63"):
            on.call("repeat", [1, 2, 3], counts)
    assert on.call("repeat", np.ones((2, 0)), [2**40, 1], axis=0).shape == (2**40 + 1, 0)


@pytest.mark.parametrize("key", [0, [0], slice(1), np.array([True, False])], ids=str)
def test_an_assigned_integer_is_kept_or_refused(on, key):
    def assigned(dtype, value):
        x = on.put(np.zeros(2, dtype))
        x[key] = value
        return x.tolist()

    for dtype, value in [("u8", 2**64 - 1), ("i8", -(2**63)), ("f4", 2**70), ("c16", -(2**70))]:
        assert assigned(dtype, value) == [value, 0]
    for dtype, value in [("u8", -1), ("u8", 2**64), ("i8", 2**63), ("u1", 256), ("f8", 2**1024)]:
        with pytest.raises(ndwire.InvalidArgument, match=r"does not fit|too large"):
            assigned(dtype, value)


@pytest.mark.parametrize("size", [4, 1000])
def test_only_the_last_value_for_an_index_has_a_gradient(on, size):
    indices, g = np.array([[1, size - 1], [-1, 1 - size], [0, 2]]), np.arange(1.0, size + 1)
    g[3:-1] = np.nan
    _, _, found = on.vjp("index_put", np.ones(size), indices, np.ones((3, 2)), cotangent=g)
    assert found.tolist() == [[0, 0], [size, 2], [1, 3]]


@pytest.mark.parametrize("key", [slice(1, None), [1], np.array([False, True])], ids=str)
def test_a_part_that_is_left_out_or_replaced_gets_a_zero_gradient(on, key):
    def replaced(x):
        x = x.copy()
        x[key] = 0
        return xp.sqrt(x).sum()

    picked = ndwire.grad(lambda x: xp.sqrt(x[key]).sum())
    assert picked(on.put(np.array([np.nan, 4]))).tolist() == [0, 0.25]
    assert ndwire.grad(replaced)(on.put(np.array([4, np.inf]))).tolist() == [0.25, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_added_values_may_pass_the_range_on_the_way(on, dtype):
    unit = 1 - 1j if dtype.startswith("complex") else 1
    huge, tiny = 2.0 ** (np.finfo(dtype).maxexp - 1), float(np.finfo(dtype).smallest_subnormal)
    # Each row is an element of x, the three values that are added to it, and their total.
    rows = [
        [0, huge, huge, -huge, huge],
        [huge, huge, -huge, -huge, 0],
        [tiny, tiny, 0, tiny, 3 * tiny],
    ]
    table = (np.array(rows) * unit).astype(dtype)
    x, want = (np.stack([np.full(3, tiny, dtype), table[:, i]], axis=1) for i in (0, 4))
    assert on.call("index_add", x, [1, -1, 1], table[:, 1:4], axis=1).tolist() == want.tolist()
    values = np.array([huge, huge, -huge, huge, huge], dtype)
    found = on.call("index_add", np.zeros(2, dtype), [0, 0, 0, 1, 1], values)
    assert found.tolist() == [huge, np.inf]
