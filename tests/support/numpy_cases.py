"""Runs a snippet of NumPy code on both libraries, and requires the same outcome.

A case is source text whose last statement is an expression, such as `"a.sort(); a"`. It sees `np`,
and a fresh copy of each of `ARRAYS`.
"""

import ast
import warnings

import numpy
import pytest

import ndwire
import ndwire.numpy
from ndwire._arrays.operands import ValueHolder

_RANDOM = numpy.random.default_rng(0)
ARRAYS = {
    "v": _RANDOM.normal(size=7),
    "a": _RANDOM.normal(size=(3, 4)),
    "s": _RANDOM.normal(size=(4, 4)),
    "t": _RANDOM.normal(size=(2, 3, 4)),
    "f": _RANDOM.normal(size=(3, 4)).astype("float32"),
    "z": _RANDOM.normal(size=(3, 4)) + 1j * _RANDOM.normal(size=(3, 4)),
    "i": _RANDOM.integers(-5, 6, (3, 4)),
    "k": numpy.array([3, 0, 2, 2, 1, 0, 2]),
    "m": _RANDOM.random((3, 4)) < 0.5,
    "n": numpy.array([[1.5, numpy.nan, -2, 4], [numpy.nan] * 4, [0, numpy.inf, 3, 3]]),
    "e": numpy.empty((0, 4)),
}


def run(source, np):
    """Returns the value of a snippet's last statement, or the exception that it raised."""
    *statements, last = ast.parse(source).body
    used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    names = {"np": np, "numpy": numpy} | {
        name: np.array(ARRAYS[name]) for name in used & set(ARRAYS)
    }
    for array in names.values():
        if type(array) is ndwire.numpy.ndarray:
            # As for computed arrays, the client must not know the elements.
            array._cell.mirror = None
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(compile(ast.Module(statements, []), "<case>", "exec"), names)
            return eval(compile(ast.Expression(last.value), "<case>", "eval"), names)
    except Exception as failure:
        return failure


def assert_same_outcome(got, want, remote=True):
    """Compares kinds, dtypes, shapes and values. With `remote`, arrays must be on the server."""
    if isinstance(got, Exception) and not isinstance(got, type(want)):
        raise got
    if isinstance(want, Exception):
        assert isinstance(got, type(want)), (got, want)
    elif isinstance(want, list | tuple):
        assert isinstance(got, list if isinstance(want, list) else tuple)
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
        for pair in zip(got, want, strict=True):
            assert_same_outcome(*pair, remote)
    elif isinstance(want, numpy.ndarray | numpy.generic) and want.dtype.kind in "biufc":
        assert isinstance(got, numpy.generic) == isinstance(want, numpy.generic), type(got)
        assert not remote or isinstance(got, ValueHolder | numpy.generic), type(got)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            tolerance = min(256 * numpy.finfo(want.dtype).eps, 4e-3)
            finite = numpy.abs(numpy.asarray(want)[numpy.isfinite(want)])
            atol = tolerance * finite.max(initial=0)
            numpy.testing.assert_allclose(numpy.asarray(got), want, tolerance, atol)
        else:
            numpy.testing.assert_array_equal(numpy.asarray(got), want)
    else:
        assert isinstance(got, type(want)), (got, want)
        numpy.testing.assert_equal(got, want)


def check(source, remote=True):
    """Requires a snippet to do on the server, with no fallback, what it does in NumPy."""
    want = run(source, numpy)
    assert not isinstance(want, NameError | SyntaxError), want
    with ndwire.strict():
        assert_same_outcome(run(source, ndwire.numpy), want, remote)


def cases(text):
    """Parametrises a test's `source` by the lines of a text."""
    return pytest.mark.parametrize("source", [line for line in text.splitlines() if line.strip()])
