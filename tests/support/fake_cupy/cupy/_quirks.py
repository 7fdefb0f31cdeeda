"""Where CuPy's source differs from NumPy or leaves the result open, acted out on host arrays."""

import numpy as np


def floor_divide(x, y):
    if x.dtype.kind == "f":
        return np.floor(x / y)
    assert x.dtype.kind != "i" or not ((x == np.iinfo(x.dtype).min) & (y == -1)).any()
    return np.floor_divide(x, y)


def remainder(x, y):
    return np.where((y == 0) & (x.dtype.kind != "f"), y, x - floor_divide(x, y) * y)


def fmod(x, y):
    if x.dtype.kind == "f":
        return np.fmod(x, y)
    return np.where(y == 0, 0, np.fmod(x.astype(float), y)).astype(x.dtype)


def left_shift(x, count):
    return np.left_shift(x, count & (8 * x.dtype.itemsize - 1))


def right_shift(x, count):
    return np.right_shift(x, count & (8 * x.dtype.itemsize - 1))


def expm1(x):
    return np.exp(x) - 1 if x.dtype.kind == "c" else np.expm1(x)


def power(x, y, out=None):
    """It never takes a square root for a repeated exponent of 0.5."""
    x, y = np.broadcast_arrays(x, np.asarray(y, np.result_type(x, y)))
    result = np.power(x.flatten(), y.flatten()).reshape(x.shape)
    if out is not None:
        out[...] = result
    return result


def logical(function):
    def real_only(*operands, **options):
        assert all(x.dtype.kind != "c" for x in operands)
        return function(*operands, **options)

    return real_only


def position(function):
    def last_nan(x, axis=None, keepdims=False):
        first = function(x, axis, keepdims=keepdims)
        if axis is None or x.dtype.kind != "f":
            return first
        last = x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=keepdims)
        return np.where(np.isnan(x).any(axis, keepdims=keepdims), last, first)

    return last_nan


def argsort(x, axis):
    """A vector of floats is sorted by radix, so its NaNs go by their bits."""
    if x.dtype.kind == "f" and x.ndim == 1:
        bits = x.view(f"i{x.itemsize}")
        x = np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)
    return np.argsort(x, axis, stable=True)


def sort(x, axis):
    assert x.flags.c_contiguous, "Sorting non-contiguous array is not supported."
    x[...] = np.take_along_axis(x, argsort(x, axis), axis)


def setitem(x, key, values):
    if isinstance(key, np.ndarray) and key.ndim == 1 and np.ndim(values):
        key, values = key[::-1], values[::-1]
    x[key] = values


def at(function):
    def scatter(x, indices, values):
        assert x.dtype.name in ("int32", "int64", "uint32", "uint64", "float32", "float64")
        function.at(x, indices, values)

    return scatter


def solve(a, b):
    assert a.shape[:-2] == b.shape[:-2], "batch axes do not broadcast"
    return np.linalg.solve(a, b)


def _phase(x):
    return np.exp(1j) if x.dtype.kind == "c" else -1


def svd(a, full_matrices=True, compute_uv=True):
    if not compute_uv:
        return np.linalg.svd(a, compute_uv=False)
    u, s, vh = np.linalg.svd(a, full_matrices)
    return u * _phase(a), s, vh / _phase(a)


def eigh(a, UPLO):
    values, vectors = np.linalg.eigh(a, UPLO)
    return values, vectors * _phase(a)


def irfft(x, n, norm):
    ignored = x.imag[..., :1] + (x.imag[..., n // 2 : n // 2 + 1].sum() if n % 2 == 0 else 0)
    return np.fft.irfft(x, n, norm=norm) + ignored


def as_strided(x, shape, strides):
    """CuPy's takes any dtype, where NumPy's cannot name bfloat16."""
    return np.lib.stride_tricks.as_strided(x.view(f"V{x.itemsize}"), shape, strides).view(x.dtype)
