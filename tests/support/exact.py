"""The ends of each dtype's range, and comparison with mpmath's numbers, which have no such ends."""

import ml_dtypes
import mpmath
import numpy as np

from support.numerics import double


def magnitudes(dtype):
    """From the least subnormal to the largest float, by way of where squares leave the range."""
    limits = ml_dtypes.finfo(dtype)
    least, tiny, most = map(float, (limits.smallest_subnormal, limits.tiny, limits.max))
    return [least, tiny / 8, tiny * 3, tiny**0.5 / 48, 0.75, 3.0, most**0.5 * 48, most / 3, most]


def float_ends(dtype):
    sizes = np.array(magnitudes(dtype))
    if dtype.kind != "c":
        return np.concat([sizes, -sizes]).astype(dtype)
    mixed = [complex(sizes[-1], sizes[2]), complex(sizes[2], -sizes[-2])]
    return np.concat([sizes * (1 + 1j), sizes[::2] * (-1 + 0.5j), mixed]).astype(dtype)


def integer_ends(dtype):
    limits = np.iinfo(dtype)
    near = [limits.min, limits.min + 1, -1, 0, 1, 3, limits.max // 2 + 1, limits.max - 1]
    return np.array(sorted({n for n in (*near, limits.max) if n >= limits.min}), dtype)


def exactly(x):
    """The elements as mpmath's numbers, in nested lists."""
    return (
        [exactly(row) for row in x]
        if x.ndim > 1
        else list(map(mpmath.mpmathify, double(x).tolist()))
    )


def rounded(values, dtype):
    """mpmath's numbers as doubles. One that is not real, where the dtype is, gives NaN."""
    wide = np.array(values, object).astype(complex)
    return wide if dtype.kind == "c" else np.where(wide.imag == 0, wide.real, np.nan)


def mismatches(got, want, ulps, floor=0):
    """Where `got` is further from `want` than `ulps` of its own size, and than `floor`.

    A real result that is too large for the dtype must be infinite, and a complex one not finite.
    A NaN in `want` stands for a value that is undefined, and matches anything.
    """
    limits = ml_dtypes.finfo(got.dtype)
    eps, most, got = float(limits.eps), float(limits.max), double(got)
    with np.errstate(all="ignore"):
        size = np.maximum(abs(want.real), abs(want.imag))
        slack = np.maximum(
            ulps * eps * size, np.maximum(floor, 2 * float(limits.smallest_subnormal))
        )
        is_signed = np.sign(got.real) == np.sign(want.real)
        is_close = np.isfinite(size) & (abs(got - want) <= slack)
        is_infinite = ~np.isfinite(got) if got.dtype.kind == "c" else np.isinf(got) & is_signed
        is_close |= np.isinf(size) & (abs(got) >= most * (1 - ulps * eps)) & is_signed
        return ~(is_close | (is_infinite & (size >= most * (1 - ulps * eps))) | np.isnan(want))


def assert_exact(got, want, inputs, ulps=4, floor=0):
    assert got.shape == want.shape
    wrong = mismatches(got, want, ulps, floor)
    lines = [
        f"{[x[index].tolist() for x in inputs]} gave {got[index]}, not {want[index]}"
        for index in map(tuple, np.argwhere(wrong)[:6])
    ]
    assert not lines, "\n".join([f"{wrong.sum()} wrong in {got.dtype}:", *lines])
