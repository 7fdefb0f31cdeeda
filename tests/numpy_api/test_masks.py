"""Reading and writing through boolean masks: NumPy's results, in few round trips."""

import copy
import gc
import weakref

import numpy
import pytest

import ndwire
import ndwire.numpy as np

GRID = numpy.linspace(-2, 2, 24).reshape(4, 6)


def run(module, source):
    """Runs statements on arrays whose elements are not known here, and returns the variables."""
    x = module.asarray(GRID) * 1
    names = {"x": x, "z": x + 1j, "k": (x * 2).astype(int), "m": x > 0.5, "none": x > 9}
    exec(source, {"np": module, "copy": copy}, names)
    return names


def agree(got, source):
    for name, want in run(numpy, source).items():
        numpy.testing.assert_array_equal(numpy.asarray(got[name]), want, name, strict=True)


@pytest.mark.parametrize(
    ("waits", "source"),
    [
        (0, "z[m] = z[m] ** 2 + x[m]; k[m] = 7; x[none] = x[none] / 0.5"),
        (0, "x[x > 0] = x[x > 0] ** -1.5; x[abs(x) < 1] = np.exp(x[abs(x) < 1])"),
        (0, "x[(k > 0) & (x < 2)] = 1 / z.real[(k > 0) & (x < 2)]"),
        (0, "x[m] += 1; x[m] *= x[m]; k[m] -= 2; k[m] = x[m]; z[m] = 2; m[m] = x[m] > 5"),
        (0, "v = x[1:, ::2]; v[v < 0] = -v[v < 0]; t = z.T; t[m.T] = t[m.T] * np.float32(2)"),
        (0, "y = x[m]; x[:] = 0; x[m] = y"),
        (0, "k[m] = 2.9; m[m] = 0; y = x.astype('f4'); y[x > 0] = 0.1; y[x < 0] = y[x < 0] * 0.1"),
        (1, "a, b, c = x[m], z[m], k[m]; n = len(a) + len(b) + len(c); x[m] = b.imag[::-1]"),
        (1, "a, b = x[x > 0], k[x > 0]; n = a.shape + b.shape"),
        (1, "rows = x[:, 0] > -1; a, b, c = x[rows], z[rows], x.T[:, rows]"),
        (1, "y = x[m]; v = y[1:]; y += 1; v *= 2"),
        (1, "y = x[m]; y += 1; w = y; w[0] = 5; c = copy.copy(x[m])"),
        (1, "k[k >= 0] = 2 ** k[k >= 0]"),
        (1, "k[m] = np.arange(9); z[m] = x[m].sum()"),
        (1, "n = len(x[m]); n += len(z[~m]); np.logical_not(m, m); n += len(k[m])"),
        (2, "n = len(x[0][m[0]]); n += len(x[1][(~m)[1]])"),
        (2, "n = len(x[m]); n += len(x[~(x > 0)])"),
        (
            3,
            "i, j = (k > 0) * 3, k + 1\n"
            "x[i[m], j[m]] = z.real[m]; i, j = i[~m], j[~m]; k[i, j] = 8; y = x[i, j]",
        ),
        (2, "x[x > 1] = x[x < -1]"),
        (2, "x[x > 1.01] = x[x > 1.02]"),
        (2, "y = x[m]; m[:] = m[::-1].copy(); x[m] = y"),
        (2, "y = x[x > 1]; x *= -1; x[x > 1] = y"),
        (2, "x[x[::-1] > 1] = x[x[:, ::-1] > 1]"),
        (2, "i = k + 4; y = np.zeros(9); y[i[m]] = 1; i = i[m]; y[i] += 1"),
    ],
)
def test_statement(waits, source):
    session = np.zeros(1)._value.session
    before = session.round_trips
    got = run(np, source)
    assert session.round_trips - before == waits
    agree(got, source)


@pytest.mark.parametrize(
    "source",
    [
        "x[m] = x[x > 0]",
        "x[m] = x[m] + x[none]",
        "x[m] = x[m] & 1",
        "k[m] += 0.5",
        "k[m] = 1j",
        "k[m] = 2**70",
        "k[m] = float('nan')",
        "x[m.T]",
        "x[m] = x",
        "x.flags.writeable = False; x[m] = x[m] * 2",
        "y = x[m]; y.flags.writeable = False; y += 1",
        "x[m].no_such_thing",
        "x[0][(k * 3)[m]]",
        "i = k[m]; i += 9; x[0][i]",
        "i = k[m]; x[0][i]; k += 9; x[0][k[m]]",
        "i = (k + 9); j = i[m]; i[:] = 0; x[0][j]",
    ],
)
def test_error(source):
    with pytest.raises((TypeError, ValueError, LookupError, OverflowError, AttributeError)) as want:
        run(numpy, source)
    with pytest.raises(want.type):
        run(np, source)


def test_selected_indices_are_judged_without_the_others():
    k = np.arange(-3, 4) * 1
    assert np.ravel_multi_index([k[k >= 0]], [4]).tolist() == [0, 1, 2, 3]


def test_only_selected_elements_raise_floating_point_errors():
    x = np.arange(4.0)
    with np.errstate(all="raise"):
        x[x > 0] = 1 / x[x > 0]
        with pytest.raises(FloatingPointError):
            1 / x[x < 1]
    assert x.tolist() == [0, 1, 1 / 2, 1 / 3]


def test_kept_selections_do_not_keep_their_arrays():
    mask, kept, wholes = np.arange(50) > 47, [], []
    for i in range(30):
        x = np.arange(50.0) + i
        kept.append(x[mask.copy()])
        wholes.append(weakref.ref(x._value))
    del x
    mask._value.session.flush()
    assert sum(whole() is not None for whole in wholes) <= 8
    assert [y.tolist() for y in kept] == [[48 + i, 49 + i] for i in range(30)]


def test_selection_is_first_used_in_a_transform():
    x = np.arange(5.0)
    first, second = x[x > 2], x[x < 2]
    assert ndwire.program(lambda a: a * first)(np.ones(2)).tolist() == [3, 4]
    assert ndwire.grad(lambda a: (a * second).sum())(np.ones(2)).tolist() == [0, 1]
    assert (first + second).tolist() == [3, 5]


def test_gradient_ignores_unselected_elements():
    def f(x):
        y = x * 1
        y[y > 0] = np.sqrt(y[y > 0])
        return y.sum()

    assert ndwire.grad(f)(np.asarray([-1.0, 0.0, 4.0])).tolist() == [1, 1, 0.25]


def test_arrays_are_watched_only_for_a_while():
    x = np.arange(5.0)
    x[x > 2] += 1
    gc.collect()
    for _ in range(300):
        x = x + 1
    assert "__getattr__" not in vars(np.ndarray)
    assert x[x > 303].tolist() == [304, 305]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_large_selection_is_summed_without_a_wait(dtype):
    local = numpy.random.default_rng(0).normal(size=(400, 400)).astype(dtype)
    local[0, :2] = numpy.nan, -numpy.inf
    x = np.array(local)
    trips = x._cell._value.session.round_trips
    got = [x[x > 0].sum(), np.mean(x[x > 1] * 2), x[x > 99].sum(), x[x > 99].mean()]
    assert x._cell._value.session.round_trips == trips
    want = [local[local > 0].sum(), numpy.mean(local[local > 1] * 2), 0, numpy.nan]
    assert {each.dtype for each in got} == {local.dtype}
    numpy.testing.assert_allclose(list(map(float, got)), want, 8 * numpy.finfo(dtype).eps)
