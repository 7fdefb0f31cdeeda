"""Polynomials whose coefficients come highest power first."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, is_tracing, op
from ndwire.numpy._decompositions import eigvals, lstsq
from ndwire.numpy._dispatch import implements
from ndwire.numpy._ragged import require_sized
from ndwire.numpy._registry import NotNumeric
from ndwire.numpy._signals import convolve
from ndwire.numpy._solvers import inv
from ndwire.numpy._views import atleast_1d
from ndwire.ops.spec import invalid

# Recurrences take this many coefficients at a time, which keeps a long polynomial's graph small.
_HORNER_BLOCK, _DIVISION_BLOCK = 64, 256
# NumPy drops a remainder's leading coefficients up to this size.
_NEGLIGIBLE = 1e-8


def _coefficients(p: Any) -> Any:
    """Converts an argument to a vector. With a `poly1d` the result is one too, and so is local."""
    if isinstance(p, np.poly1d):
        raise NotNumeric
    return atleast_1d(p)


def _zero_extended(p: ndarray, before: int, after: int = 0) -> Any:
    if not (before or after):
        return p
    zeros = [op("zeros", shape=(count, *p.shape[1:]), dtype=p.dtype) for count in (before, after)]
    return op("concat", zeros[0], p, zeros[1])


def _nonzero_span(p: ndarray) -> tuple[int, int]:
    """Reads where the non-zero coefficients start and stop. It is (0, 0) if there are none."""
    if not p.size:
        return 0, 0
    found = p != 0
    ends = [op("argmax", found), op("argmax", found[::-1]), op("any", found)]
    start, trailing, has_any = op("stack", *ends).tolist()
    return start, (len(p) - trailing) * has_any


def _horner(p: ndarray, x: ndarray) -> Any:
    if len(p) > _HORNER_BLOCK:
        # The blocks' values are the coefficients of a polynomial in a power of x.
        blocks = _zero_extended(p, -len(p) % _HORNER_BLOCK)
        ones = (1,) * (x.ndim + 1 - p.ndim)
        columns = blocks.reshape(-1, _HORNER_BLOCK, *ones, *p.shape[1:]).swapaxes(0, 1)
        x = as_array(x, np.result_type(p.dtype, x.dtype))
        return _horner(_horner(columns, x), as_array(x**_HORNER_BLOCK))
    y = op("zeros_like", x)
    for index in range(len(p)):
        y = y * x + p[index]
    return y


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    if isinstance(x, np.poly1d):
        raise NotNumeric
    return _horner(as_array(p.coeffs if isinstance(p, np.poly1d) else p), as_array(x))


def _termwise(combine: Callable[[Any, Any], Any], a1: Any, a2: Any) -> Any:
    a, b = _coefficients(a1), _coefficients(a2)
    require_sized(a, b)
    size = max(len(a), len(b))
    return combine(_zero_extended(a, size - len(a)), _zero_extended(b, size - len(b)))


@implements(np.polyadd)
def polyadd(a1: Any, a2: Any) -> Any:
    return _termwise(operator.add, a1, a2)


@implements(np.polysub)
def polysub(a1: Any, a2: Any) -> Any:
    return _termwise(operator.sub, a1, a2)


def _without_leading_zeros(p: ndarray) -> Any:
    """Drops leading zeros, but keeps one coefficient. A traced program has to keep them all."""
    if p.ndim != 1:
        raise invalid("a polynomial must be 1-D")
    if is_tracing():
        return p
    start, stop = _nonzero_span(p)
    return p[start:] if stop else op("zeros", shape=[1], dtype=p.dtype)


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    return convolve(*map(_without_leading_zeros, (_coefficients(a1), _coefficients(a2))))


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> Any:
    u, v = _coefficients(u) + 0.0, _coefficients(v) + 0.0
    dtype = np.result_type(u.dtype, v.dtype)
    rest, v = u.astype(dtype), as_array(v, dtype)
    quotient = op("zeros", shape=[max(len(u) - len(v) + 1, 1)], dtype=dtype)
    if len(u) >= len(v):
        # Long division is back substitution in a Toeplitz matrix, whose diagonal is made 1.
        size = min(len(quotient), _DIVISION_BLOCK)
        row, index = _zero_extended(v / v[0], 0, size), op("arange", stop=size)
        matrix = op("triu", op("take", row, abs(index - index[:, None])), k=1)
        matrix += op("eye", n_rows=size, dtype=dtype)
        for start in range(0, len(quotient), size):
            count = min(size, len(quotient) - start)
            leading = rest[start : start + count][::-1] / v[0]
            terms = op("solve", matrix[:count, :count], leading)[::-1]
            quotient[start : start + count] = terms
            rest[start : start + count + len(v) - 1] -= convolve(terms, v)
        rest = rest[len(quotient) :] if len(v) > 1 else op("zeros", shape=[1], dtype=dtype)
    if is_tracing():
        return quotient, rest
    start, stop = _nonzero_span(~(abs(rest) <= _NEGLIGIBLE))
    return quotient, rest[start if stop else -1 :]


@implements(np.polyder)
def polyder(p: Any, m: int = 1) -> Any:
    if (m := int(m)) < 0:
        raise invalid("m must not be negative")
    p = _coefficients(p)
    for _ in range(m):
        p = p[:-1] * op("arange", start=len(p) - 1, stop=0, step=-1)
    return p


@implements(np.polyint)
def polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    p, k, m = _coefficients(p), atleast_1d(0.0 if k is None else k), int(m)
    if m < 0 or 1 != len(k) < m:
        raise invalid("m must not be negative, and k must have one constant or m of them")
    for index in range(m):
        powers = op("arange", start=len(p), stop=0, step=-1)
        p = np.concatenate([p / powers, k[index % len(k), None]])
    return p


@implements(np.poly)
def poly(seq_of_zeros: Any) -> Any:
    zeros = atleast_1d(seq_of_zeros)
    if zeros.ndim == 2 and zeros.size and zeros.shape[0] == zeros.shape[1]:
        zeros = eigvals(zeros)
    if zeros.ndim != 1:
        raise invalid("it needs a vector or a square matrix")
    if not zeros.size:
        return 1.0
    zeros = as_array(zeros, np.mintypecode(zeros.dtype.char))
    # Each pass multiplies the first half of the factors by the second. The spare ones are 1.
    factors = op("stack", op("ones_like", zeros), -zeros, axis=1)
    while len(factors) > 1:
        if len(factors) % 2:
            one = op("eye", n_rows=1, n_cols=factors.shape[1], dtype=zeros.dtype)
            factors = op("concat", factors, one)
        factors = op("convolve", factors[: len(factors) // 2], factors[len(factors) // 2 :])
    product = factors[0, : len(zeros) + 1]
    if zeros.dtype.kind != "c" or is_tracing():
        return product
    are_paired = (np.sort(zeros) == np.sort(zeros.conj())).all()
    return op("real", product) if are_paired else product


@implements(np.roots)
def roots(p: Any) -> Any:
    if (p := atleast_1d(p)).ndim != 1:
        raise invalid("p must be 1-D")
    start, stop = (0, len(p)) if is_tracing() else _nonzero_span(p)
    if stop - start < 2:
        return op("zeros", shape=[len(p) - stop if stop else 0], dtype=np.float64)
    p = p if p.dtype.kind in "fc" else as_array(p, float)
    companion = op("eye", n_rows=stop - start - 1, k=-1, dtype=p.dtype)
    companion[0] = -p[start + 1 : stop] / p[start]
    return _zero_extended(eigvals(companion), 0, len(p) - stop)


@implements(np.polyfit)
def polyfit(
    x: Any,
    y: Any,
    deg: int,
    rcond: Any = None,
    full: bool = False,
    w: Any = None,
    cov: Any = False,
) -> Any:
    x, y, terms = as_array(x) + 0.0, as_array(y) + 0.0, int(deg) + 1
    if terms < 1 or x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape:
        raise invalid("x must be a vector with a row of y for each element, and deg not negative")
    if rcond is None:
        rcond = len(x) * np.finfo(x.dtype).eps
    basis, each_fit = np.vander(x, terms), (..., *[None] * (y.ndim - 1))
    if w is not None:
        if (w := as_array(w) + 0.0).shape != x.shape:
            raise invalid("w must have the shape of x")
        basis *= w[:, None]
        y *= w[each_fit]
    # Columns of one length make the problem better conditioned.
    scale = np.sqrt((basis * basis).sum(axis=0))
    fit, residuals, rank, spectrum = lstsq(basis := basis / scale, y, rcond)
    fit = fit / scale[each_fit]
    if full:
        return fit, residuals, rank, spectrum, rcond
    if not is_tracing() and int(rank) != terms:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=4)
    if not cov:
        return fit
    unscaled = inv(basis.T @ basis) / (scale[:, None] * scale)
    if cov != "unscaled" and len(x) <= terms:
        raise ValueError("scaling the covariance needs more points than coefficients")
    return fit, unscaled[each_fit] * (1 if cov == "unscaled" else residuals / (len(x) - terms))
