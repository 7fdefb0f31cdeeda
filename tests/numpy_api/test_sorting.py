"""Sorting, partitioning, searching and sets."""

import numpy
import pytest

import ndwire
import ndwire.numpy as np
from support.numpy_cases import cases, check


@cases("""
np.sort(a), np.sort(t, 1), np.sort(t, None), np.sort(n, 0), np.sort(z), np.sort(m), np.sort(e)
np.sort(f.astype("f2"), kind="stable"), np.sort(a.T).strides, np.sort(v[0], None)
b = a[:, ::2]; b.sort(0); a
np.sort(v[0])
np.sort(a, 2)
np.sort(a, kind="bubble")
np.sort(a, kind="stable", stable=True)
np.sort(a, order="x")
np.argsort(a), t.argsort(0), np.argsort(t, None), np.argsort(z), np.argsort(v[0]), np.argsort(e)
b = np.arange(500) % 7; np.argsort(b, kind="mergesort"), np.argsort(b, stable=True), b.argsort()
np.sort_complex(k), np.sort_complex(z), np.sort_complex(i.astype("i2")), np.sort_complex(f)
np.lexsort((v, k)), np.lexsort(i), np.lexsort([a, m], 0), np.lexsort((n, m)), np.lexsort((e, e))
np.lexsort(k), np.lexsort([[1, 1, 0], [2, 1, 1]]), np.lexsort(np.ones((20, 0)))
b = np.arange(4200).reshape(70, 3, 20) ** 2 % 11 // 8; np.lexsort(b), np.lexsort(list(b), 0)
b = n[k[1:]].T[k[:, None] - k].reshape(49, 6); np.lexsort(b), np.lexsort(b + 1j * b[::-1])
np.lexsort(())
np.lexsort((v, a))
np.lexsort((v, v), 1)
np.partition(v, 3), np.partition(a, [0, -1], 0), np.partition(t, 5, None), np.partition(n, 2)
a.partition(1); a, np.partition(e, 9), np.partition(v, k[0]), np.partition(z, 1)
np.argpartition(v, -2), a.argpartition([1, 2]), np.argpartition(t, k, None), np.argpartition(v[0], 0)
np.partition(v, 7)
np.argpartition(v, k - 9)
np.partition(v, 1.0)
np.partition(v, True)
np.partition(v, [[1]])
np.partition(v, 1, kind="quick")
b = np.sort(v); np.searchsorted(b, n), b.searchsorted(b, "right"), np.searchsorted(b, 0)
np.searchsorted(k, i, sorter=np.argsort(k)), np.searchsorted([1, 2], a), np.searchsorted(v[:0], 1)
np.searchsorted(np.array([0.7], "f4"), 0.7), np.searchsorted(np.array([1], "i1"), 1000)
np.searchsorted(a, 1)
np.searchsorted(v, 1, "middle")
np.searchsorted(v, 1, sorter=k[1:])
np.digitize(n, [0, 1.5, 3]), np.digitize(n, [3, 1.5, 0], True), np.digitize(1, [0, 2])
b = np.sort(k); np.digitize(i, b), np.digitize(i, b[::-1]), np.digitize(2, b[::-1], right=True)
np.digitize(a, []), np.digitize(a, [0]), np.digitize(i, [1, 1]), np.digitize(a, [0, 1, np.nan])
np.digitize(a, k)
np.digitize(a, [np.nan, 1, 2])
np.digitize(z, [0, 1])
np.digitize(a, a)
""")
def test_order(source):
    check(source)


@cases("""
np.unique(k), np.unique(i), np.unique(m), np.unique(z), np.unique(e), np.unique(v[0])
np.unique(i, True, True, True), np.unique(i, return_inverse=True), np.unique(k, return_counts=True)
np.unique(n, True, True, True), np.unique(n, equal_nan=False), np.unique(n[1], axis=0)
np.unique(e, True, True, True), np.unique(k[0], True, True, True), np.unique(n + 1j, True)
np.unique(i[k - 1], True, True, True, 0), np.unique(m, True, True, True, -1), np.unique(z[k - 1], axis=0)
np.unique(t[:, k - 1], True, True, True, axis=1), np.unique(n[k - 1], return_counts=True, axis=0)
np.unique(np.arange(9000).reshape(30, 300) ** 2 % 7 // 4, True, True, True, 0)
np.unique(e, True, True, True, 0), np.unique(e, True, True, True, 1), np.unique(i[:, :1], axis=0)
np.unique(a, axis=2)
np.unique_all(i), np.unique_counts(n), np.unique_inverse(i), np.sort(np.unique_values(n))
np.isin(i, k), np.isin(i, i[1:] + 1, invert=True), np.isin(n, n), np.isin(2, k), np.isin(i, 2)
np.isin(i, []), np.isin(e, a), np.isin(z, z.T[1:]), np.isin(m, i), np.isin(i, k, kind="table")
np.isin(k[0], i), np.isin(k[0], k, invert=True), np.isin(f, a), np.isin(i, range(20))
b = np.arange(-20000, 20000); np.isin(b, i), np.isin(b.astype("i1"), i * 40), np.isin(b, i << 40)
b = np.arange(40000) + (2**63 - 20000); np.isin(b, b[:9]), np.isin(b, b[20000:20009], invert=True)
b = np.arange(40000) ** 2 % 99991 / 2; np.isin(b.reshape(2, -1) + 1, b), np.isin(e, b), np.isin(2, b)
np.isin(np.arange(40000), k[:0])
np.isin(a, a, kind="table")
np.isin(a, a, kind="hash")
np.union1d(i, k), np.union1d(n, k), np.union1d(e, []), np.union1d(f, m)
np.intersect1d(i, k), np.intersect1d(n, n), np.intersect1d(v, v[2:], True), np.intersect1d(e, k)
np.intersect1d(i, k, return_indices=True), np.intersect1d(n, k, return_indices=True)
np.intersect1d(v, v[::-2], True, True), np.intersect1d(e, e, return_indices=True)
np.setdiff1d(i, k), np.setdiff1d(v, v[:2], True), np.setdiff1d(n, n), np.setdiff1d(e, k)
np.setxor1d(i, k), np.setxor1d(v, v[:2], True), np.setxor1d(n, n), np.setxor1d(e, e)
np.ediff1d(a), np.ediff1d(k, 9, [[7, 8]]), np.ediff1d(f, to_begin=v), np.ediff1d(e, 1), np.ediff1d(3)
np.ediff1d(k, 0.5)
np.ediff1d(m)
""")
def test_sets(source):
    check(source)


@pytest.mark.parametrize("largest", [True, False])
def test_top_k_of_a_remote_array_has_a_gradient(remote, largest):
    x = numpy.random.default_rng(0).normal(size=(3, 400))
    want = numpy.argsort(-x if largest else x)[:, :10]

    def top(x):
        return ndwire.op("top_k", x, k=10, axis=-1, largest=largest)

    values, indices = top(remote.put(x))
    numpy.testing.assert_array_equal(indices.numpy(), want)
    numpy.testing.assert_array_equal(values.numpy(), numpy.take_along_axis(x, want, -1))
    slopes = numpy.zeros_like(x)
    numpy.put_along_axis(slopes, want, 2 * values.numpy(), -1)
    gradient = ndwire.grad(lambda x: (top(x)[0] ** 2).sum())(remote.put(x))
    numpy.testing.assert_allclose(gradient.numpy(), slopes)


def test_a_program_sorts_and_searches():
    def run(np, x, edges):
        order = np.lexsort((x, x > 0))
        found = np.digitize(x, edges), np.isin(x, x[::2]), np.partition(x, 3)[3]
        return order, np.searchsorted(np.sort(x), edges), *found

    x = numpy.random.default_rng(0).normal(size=20)
    program = ndwire.program(lambda x, edges: run(np, x, edges))
    for edges in numpy.array([[-1.0, 0, 1], [1, 0, -1]]):
        got = program(np.array(x), np.array(edges))
        for pair in zip(got, run(numpy, x, edges), strict=True):
            numpy.testing.assert_array_equal(numpy.asarray(pair[0]), pair[1])
