"""Random tensors, comparisons and finite differences."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype("float16"), BFLOAT16]
REALS = [*HALVES, np.dtype("float32"), np.dtype("float64")]
COMPLEXES = [np.dtype("complex64"), np.dtype("complex128")]
DTYPES = [np.dtype(bool), *INTEGERS, *REALS, *COMPLEXES]


def sample(rng, shape, dtype="float64"):
    """Integers span their whole range, so that sums and products wrap."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def double(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def assert_same(got, want, ulps=0):
    """The same dtype and shape, and values within `ulps` of the dtype's eps times the largest."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    got, wide = double(got), double(want)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=1)
    tolerance = ulps * float(ml_dtypes.finfo(want.dtype).eps) * scale
    np.testing.assert_allclose(got, wide, rtol=0, atol=tolerance)


def finite_difference(f, x, g):
    """The gradient of `Re <g, f(x)>`, element by element, in PyTorch's complex convention."""
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        for direction in (1, 1j) if x.dtype.kind == "c" else (1,):
            step = np.zeros_like(x)
            step[index] = 1e-6 * direction
            gradient[index] += direction * np.vdot(g, f(x + step) - f(x - step)).real / 2e-6
    return gradient


def with_singular_values(rng, values, m, n, dtype="float64"):
    wide = "complex128" if np.dtype(dtype).kind == "c" else "float64"
    left, right = (np.linalg.qr(sample(rng, (side, len(values)), wide))[0] for side in (m, n))
    return ((left * values) @ right.conj().T).astype(dtype)


@contextmanager
def noting(subject):
    try:
        yield
    except Exception as failure:
        failure.add_note(f"with {subject}")
        raise
