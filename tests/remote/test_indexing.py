import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ndwire
import ndwire.array_api as xp
from support.numerics import assert_same, finite_difference, sample

A = np.arange(24.0).reshape(2, 3, 4)


@st.composite
def cases(draw):
    """A shape, and a key of every kind of index. Some keys are ones that NumPy refuses."""
    shape = tuple(draw(st.lists(st.integers(1, 4), max_size=4)))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    key, axis = [], 0
    for kind in draw(st.lists(st.sampled_from("iissnaaaemmb"), max_size=4)):
        size = shape[axis] if axis < len(shape) else 1
        if kind == "i":
            key.append(draw(st.integers(-size, size - 1)))
        elif kind == "s":
            ends = st.none() | st.integers(-5, 5)
            key.append(slice(draw(ends), draw(ends), draw(st.sampled_from([None, 2, -1, -3]))))
        elif kind == "a":
            key.append(rng.integers(-size, size, draw(st.sampled_from([(), (2,), (3, 1), (0,)]))))
        elif kind == "m":
            key.append(np.asarray(rng.random(shape[axis : axis + draw(st.integers(1, 2))]) < 0.6))
            axis += key[-1].ndim - 1
        else:
            key.append({"n": None, "e": ..., "b": True}[kind])
        axis += kind in "isam"
        if kind == "e":
            axis = max(axis, len(shape) - 1)
    return shape, tuple(key), draw(st.booleans())


def on_server(client, key):
    return tuple(client.put(i) if isinstance(i, np.ndarray) else i for i in key)


def is_valid(x, key):
    try:
        x[key]
    except IndexError:
        return False
    return True


@settings(max_examples=600)
@given(cases())
def test_any_key_picks_what_numpy_picks(client, case):
    shape, key, is_remote = case
    x = sample(np.random.default_rng(0), shape)
    used = on_server(client, key) if is_remote else key
    if is_valid(x, key):
        picked = client.put(x)[used]
        assert_same(picked.numpy(), x[key])
        assert_same((+picked).numpy(), x[key])
    else:
        with pytest.raises(ndwire.InvalidArgument):
            client.put(x)[used].numpy()


@settings(max_examples=600)
@given(cases(), st.integers(0, 5), st.booleans())
def test_any_key_assigns_what_numpy_assigns(client, case, dropped, stretched):
    shape, key, is_remote = case
    x = sample(np.random.default_rng(0), shape, "float32")
    if is_valid(x, key):
        sizes = x[key].shape[dropped:]
        values = sample(
            np.random.default_rng(1), (*sizes[:-1], 1) if stretched and sizes else sizes
        )
        held = client.put(x)
        held[on_server(client, key) if is_remote else key] = values
        x[key] = values
        assert_same(held.numpy(), x)


@pytest.mark.parametrize(
    "key", [np.s_[1, ::-2], np.s_[[1, 1, 0], :, [3, 3, 0]], np.s_[:, A[0] % 3 > 0], A > 20]
)
def test_gradients_through_reading_and_assigning(remote, key):
    weights = sample(np.random.default_rng(0), A.shape)

    def f(x):
        y = x.copy()
        y[key] = x[key] ** 2
        return (y * weights).sum()

    got = ndwire.grad(f)(remote.put(A / 10)).numpy()
    assert_same(got, finite_difference(f, A / 10, 1), ulps=1e8)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (2, "the index 2 is out of range for an axis of size 2"),
        ((0, [0, -4]), "the index -4 is out of range"),
        ((0, 0, 0, 0), "too many indices"),
        ((..., ...), "more than one ellipsis"),
        (np.ones(3, bool), r"a mask of shape \[3\]"),
        (1.0, "an index must be"),
        ("a", "an index must be"),
        (slice(0.5), "a slice must be of integers"),
    ],
)
def test_a_bad_key_raises_on_its_own_line(remote, key, message):
    with pytest.raises(IndexError, match=message) as caught:
        remote.put(A)[key]
    assert isinstance(caught.value, ndwire.InvalidArgument)


def test_a_bad_remote_index_fails_when_it_is_read(remote):
    x = remote.put(A)
    bad = x[remote.put([0, 2])]
    with pytest.raises(ndwire.InvalidArgument, match=r"test_indexing.py:\d+: take: the index 2"):
        bad.numpy()
    assert x[-1, -1, -1].item() == 23


def test_values_that_do_not_fit_are_refused(remote):
    x = remote.put(A)
    for key in (0, [0], A > 3):
        with pytest.raises(ndwire.InvalidArgument, match=r"assignment.*does not broadcast"):
            x[key] = np.ones(5)
        with pytest.raises(ndwire.InvalidArgument, match="real part"):
            x[key] = 1j
    assert_same(x.numpy(), A)


def test_assignment_changes_one_object_and_nothing_made_from_it(remote):
    x = remote.put(A)
    alias, row = x, x[0]
    x[0] += 100
    row[0] = -1
    assert (alias[0, 0, 0].item(), row[1, 0].item(), row[0, 0].item()) == (100, 4, -1)


def test_only_a_remote_mask_waits(remote):
    x = remote.put(A).wait()
    before = remote.stats().round_trips
    x[x > 20] = 0
    x[xp.argmax(x[:, 0, 0]), [0, 1]] = x[A[..., 0] > 18]
    assert remote.stats().round_trips == before
    assert x[x > 19].shape == (3,)
    assert remote.stats().round_trips == before + 1


def test_the_elements_of_a_small_array_share_one_fetch(remote):
    x = remote.put(A).wait()
    before = remote.stats().round_trips
    assert [[[float(each) for each in row] for row in matrix] for matrix in x] == A.tolist()
    assert remote.stats().round_trips == before + 1


def test_a_program_assigns_into_its_arguments_and_copies(remote):
    captured = remote.put(np.zeros(3))

    @ndwire.program
    def write(cache, position):
        cache[position] = 1
        for own in (captured.copy(), captured[:]):
            own[position] = 2
        return own

    cache = xp.zeros(3)
    results = [write(cache, np.int64(position)).tolist() for position in (0, 2)]
    assert (cache.tolist(), results) == ([1, 0, 1], [[2, 0, 0], [0, 0, 2]])
    with pytest.raises(ndwire.InvalidArgument, match="cannot be read while a program is traced"):
        ndwire.program(lambda x: x[x > 0])(cache)


@pytest.mark.parametrize("seed", range(30))
def test_writing_in_place_never_changes_an_earlier_value(remote, seed):
    def history(y, own):
        random, kept = np.random.default_rng(seed), []
        for number in range(25):
            i, j, action = random.integers(0, [4, 4, 9]).tolist()
            if action < 4:
                kept.append(own([y[i], y.reshape(-1), y.T[j], y[i:, j:].reshape(-1)][action]))
            elif action == 4:
                kept = kept[:-2]
            else:
                y[[i, (i, j), ([i], [j]), [i]][action - 5]] = y[j, i] + number
                y[i] = y[j]
        return [y, *kept]

    start = np.arange(16.0).reshape(4, 4)
    found = remote.get(*history(remote.put(start), lambda x: x), remote.put(0))[:-1]
    assert [x.tolist() for x in found] == [x.tolist() for x in history(start, np.copy)]
