"""Reductions, running totals, sorting, sets and Fourier transforms."""

from functools import partial

import numpy as np
import scipy.fft

from support.numerics import DTYPES, INTEGERS, REALS
from support.op_table.row import INEXACT, NUMBERS, ORDERED, Row, distinct, shaped, small

CUBE = [(2, 3, 4)]
LONG = [distinct((2, 11))]
SPANS = np.array([0, 7, 7, 2, 9, 4])
REPEATS = np.array([[2, 0, -1], [2, 2, 0]])
WITH_ZEROS = [shaped((3, 5), lambda x: x * [[1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [0, 1, 1, 0, 1]])]


def knots(rng, dtype):
    return np.array([0, 1, 3, 3.5] if dtype.kind not in "biu" else [0, 1, 3, 7]).astype(dtype)


def interp(x, xp, fp):
    return np.interp(x, xp, fp).astype(x.dtype if x.dtype.kind == "f" else float)


def numpy(op, inputs, dtypes=DTYPES, **attrs):
    return Row(op, inputs, partial(getattr(np, op), **attrs), attrs, dtypes)


def fourier(op, shape=(3, 4, 5), dtypes=DTYPES, **attrs):
    return Row(op, [shape], partial(getattr(scipy.fft, op), **attrs), attrs, dtypes)


def repeated(method, ufunc, inputs, dtypes=ORDERED, axis=1, **options):
    def reference(x, *indices):
        dtype = getattr(np, ufunc)(x, x).dtype
        return getattr(getattr(np, ufunc), method)(x, *indices, axis=axis, dtype=dtype)

    attrs = {"ufunc": ufunc, "axis": axis}
    return Row(f"ufunc_{method}", inputs, reference, attrs, dtypes, **options)


def at(ufunc, inputs, dtypes, **options):
    def reference(x, indices, *values):
        x = x.copy()
        getattr(np, ufunc).at(x, (slice(None), indices), *values)
        return x

    x, *values = inputs
    attrs = {"ufunc": ufunc, "axis": 1}
    return Row("ufunc_at", [x, REPEATS, *values], reference, attrs, dtypes, **options)


def unique(op, *fields):
    def reference(x):
        found = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
        return tuple(found[field] for field in fields)

    return [
        Row(op, [small((3, 5))], reference, constant=(0,)),
        Row(op, [distinct((2, 3))], reference, dtypes=REALS),
    ]


def descending_order(x):
    """Python's sort keeps equal elements in order, also in reverse."""
    return np.array([sorted(range(len(row)), key=row.__getitem__, reverse=True) for row in x])


def top_k(draw, k, axis=-1, largest=True, **options):
    def reference(x):
        # Ranks can be negated in any dtype.
        ranks = np.unique(x, return_inverse=True)[1]
        order = np.argsort(-ranks if largest else ranks, axis, stable=True).take(range(k), axis)
        return np.take_along_axis(x, order, axis), order

    return Row("top_k", [draw], reference, {"k": k, "axis": axis, "largest": largest}, **options)


def weighted_counts(x, weights):
    totals = np.bincount(x.ravel(), weights.ravel())
    return totals if weights.dtype.kind == "f" else totals.astype(int)


ROWS = [
    numpy("sum", CUBE),
    numpy("sum", CUBE, axis=(0, -1)),
    numpy("sum", [(2, 0)], axis=1, keepdims=True),
    numpy("sum", [(2, 3)], axis=()),
    numpy("prod", CUBE, axis=(2, 0)),
    numpy("prod", WITH_ZEROS, axis=1, keepdims=True),
    numpy("prod", [(0, 2)], axis=0),
    numpy("mean", CUBE, axis=1),
    numpy("var", CUBE, axis=(0, 2), correction=1),
    numpy("std", CUBE, axis=-1, keepdims=True),
    numpy("max", [distinct((2, 3, 4))], ORDERED, axis=(0, 2)),
    numpy("min", [distinct((2, 3, 4))], ORDERED),
    numpy("argmax", [small((2, 3, 4))], ORDERED, axis=1),
    numpy("argmin", [small((2, 3, 4))], ORDERED, keepdims=True),
    numpy(
        "argmax", [shaped((1, 4), lambda x: x + np.array([9, np.nan, 0, np.nan]))], REALS, axis=1
    ),
    numpy("all", [small((6, 3))], axis=1),
    numpy("any", [small((20, 1))], axis=1),
    numpy("count_nonzero", [small((6, 3))], axis=0),
    numpy("cumulative_sum", [(5,)]),
    numpy("cumulative_sum", CUBE, axis=1, include_initial=True),
    numpy("cumulative_prod", WITH_ZEROS, axis=-1),
    numpy("cumulative_prod", CUBE, axis=1, include_initial=True),
    repeated("reduce", "fmax", LONG),
    repeated("reduce", "hypot", [(1, 3)], axis=0),
    repeated("reduce", "logaddexp", [(3, 5)], REALS),
    repeated("reduce", "logaddexp2", [(3, 5)], REALS),
    repeated("reduce", "subtract", CUBE, INTEGERS),
    repeated("accumulate", "maximum", LONG),
    repeated("accumulate", "fmin", [distinct((5, 2))], axis=0),
    repeated("accumulate", "subtract", CUBE, INTEGERS),
    repeated("reduceat", "add", [(2, 11, 2), SPANS], DTYPES),
    repeated("reduceat", "minimum", [*LONG, SPANS]),
    repeated("reduceat", "subtract", [(2, 11), SPANS], INTEGERS),
    at("add", [(2, 3, 2), (3, 2)], DTYPES),
    at("subtract", [(2, 3), (2, 2, 3)], NUMBERS),
    at("multiply", [(2, 3), shaped((2, 3), lambda x: x * [[1, 0, 1], [1, 1, 1]])], DTYPES),
    at("maximum", [shaped((2, 3), np.round), distinct((2, 2, 3))], ORDERED),
    at("negative", [(2, 3)], INTEGERS),
    numpy("diff", [(3, 5)], n=2),
    Row("diff", [(3, 2), (), (2, 2)], lambda x, *ends: np.diff(x, 1, 0, *ends), {"axis": 0}),
    numpy("sort", [distinct((2, 3, 4))], axis=1),
    Row("sort", [distinct((2, 4))], lambda x: np.sort(x)[:, ::-1], {"descending": True}),
    Row("argsort", [small((30, 2))], partial(np.argsort, axis=0, stable=True), {"axis": 0}),
    Row("argsort", [small((2, 30))], descending_order, {"descending": True}, ORDERED),
    Row("argsort", [np.array([1, -np.nan, 0.0, -0.0, -1])], partial(np.argsort, stable=True)),
    Row("argsort", [distinct((2, 5))], np.argsort, {"algorithm": "quicksort"}, NUMBERS),
    top_k(distinct((2, 5, 3)), 2, axis=1),
    top_k(distinct((6,)), 3, largest=False),
    top_k(small((3, 301)), 4, constant=(0,)),
    top_k(small((301, 3)), 4, axis=0, largest=False, constant=(0,)),
    # These indices leave the other elements only one order.
    Row("partition", [distinct((2, 5)), np.array([3, -4])], np.partition),
    Row("partition", [distinct((3, 2)), np.array(1)], partial(np.partition, axis=0), {"axis": 0}),
    Row("argpartition", [distinct((2, 5)), np.array([1, 3])], np.argpartition, dtypes=NUMBERS),
    Row(
        "bincount",
        [small((3, 5))],
        lambda x: np.bincount(x.ravel(), None, 6),
        {"size": 6},
        INTEGERS,
    ),
    Row(
        "bincount",
        [np.array([[4, 0], [4, 2]]), small((2, 2))],
        weighted_counts,
        {"size": 5},
        ORDERED,
    ),
    numpy("searchsorted", [lambda rng, t: np.array([0, 1, 1, 3]).astype(t), small((2, 5))]),
    Row(
        "searchsorted",
        [lambda rng, t: np.array([3, 1, 0, 1]).astype(t), small((9,)), np.array([2, 1, 3, 0])],
        lambda x1, x2, sorter: np.searchsorted(x1, x2, "right", sorter),
        {"side": "right"},
    ),
    Row("interp", [distinct((4, 6)), knots, (4,)], interp, dtypes=ORDERED),
    numpy("isin", [small((4, 5)), small((2, 1))]),
    numpy("isin", [small((4, 5)), small((0,))], invert=True),
    *unique("unique_values", 0),
    *unique("unique_counts", 0, 3),
    *unique("unique_inverse", 0, 2),
    *unique("unique_all", 0, 1, 2, 3),
    fourier("fft"),
    fourier("fft", n=6, axis=1, norm="ortho"),
    fourier("ifft", n=2, axis=0, norm="forward"),
    fourier("rfft", dtypes=ORDERED),
    fourier("rfft", dtypes=ORDERED, n=6, axis=0, norm="forward"),
    fourier("irfft"),
    fourier("irfft", n=5, norm="ortho"),
    fourier("irfft", n=12, axis=1),
    fourier("hfft", dtypes=NUMBERS, n=7),
    fourier("ihfft", dtypes=[*INTEGERS, *REALS], axis=1),
    fourier("fftn", s=(2, 5), axes=(2, 0)),
    fourier("ifftn", norm="ortho"),
    fourier("rfftn", dtypes=ORDERED, axes=(2, 1)),
    fourier("irfftn", dtypes=INEXACT, s=(3, 7)),
    Row("fftshift", [(3, 4)], np.fft.fftshift),
    Row("ifftshift", [(3, 5)], partial(np.fft.ifftshift, axes=1), {"axes": 1}),
    Row("fftfreq", [], lambda: np.fft.fftfreq(5, 0.3), {"n": 5, "d": 0.3}),
    Row("rfftfreq", [], lambda: np.fft.rfftfreq(6).astype("f4"), {"n": 6, "dtype": "float32"}),
]
