"""Iterators, and the functions that call one of the program's."""

import pytest

import ndwire
import ndwire.numpy as np
from support.numpy_cases import cases, check


@cases("""
list(np.ndenumerate(a.T)), list(np.ndenumerate([[1], [2]])), list(np.ndindex(2, k[0]))
b = np.broadcast(a[:, :1], [1, 2], 3); b.shape, b.size, b.nd, b.numiter, list(b), b.index
b = np.broadcast(np.broadcast(v, 1), k); next(b); b.reset(); list(b.iters[2]), b.numiter
np.broadcast(a, v)
list(np.nditer(a.T)), list(np.nditer(a[::-1, ::2], order="F")), list(np.nditer([a, s[0]]))
list(np.nditer(a, ["external_loop"], order="F")), list(np.nditer(t[:, ::-1], ["external_loop"]))
list(np.nditer(a, ["external_loop", "buffered"], order="F")), list(np.nditer(e, ["zerosize_ok"]))
it = np.nditer(a.T, ["multi_index"]); [(it.multi_index, x) for x in it], it.finished, it.itersize
it = np.nditer(a, ["f_index"]); it.iternext(); p = it.index; it.iterindex = 5; p, it[0], it.value
[x.__imul__(2) for x in np.nditer(a[:, 1:], op_flags=["readwrite"])]; a
it = np.nditer(v, op_flags=["readwrite"]); it[0] = 5; it.iternext(); v[1] = 7; v, it[0]
next(np.nditer(a))[...] = 1; a
it = np.nditer([a.T, None]); [y.fill(x * x) for x, y in it]; it.operands[1], it.operands[1].strides
it = np.nditer([v, k, None], ["external_loop"], op_axes=[[0, -1], [-1, 0], None]); [np.multiply(*x) for x in it]; it.operands[2]
b = np.array(0); [y.__iadd__(x) for x, y in np.nditer([i, b], ["reduce_ok"], [["readonly"], ["readwrite"]])]; b
list(np.nditer(k, ["buffered"], op_dtypes=["c16"]))
it = np.nditer(f, [], [["readwrite", "updateifcopy"]], "f8", casting="same_kind"); [x.fill(1) for x in it]; it.close(); f
it = np.nditer(k, [], [["writeonly", "updateifcopy"]], "f4", casting="unsafe"); it.operands[0][:] = 2.5; it.close(); k
b = numpy.zeros(7); [y.fill(x) for x, y in np.nditer([v, b], [], [["readonly"], ["writeonly"]])]; b.tolist()
np.nditer(k, op_dtypes=["c16"])
np.nditer([a, v])
""")
def test_iterators(source):
    check(source)


@cases("""
np.apply_along_axis(lambda x: x[0] + x[-1], 0, a), np.apply_along_axis(np.diag, 1, t)
np.apply_along_axis(lambda x, c: x * c, -1, [[1, 2]], 2), np.apply_along_axis(len, 0, v)
np.apply_along_axis(lambda x: sorted(x.tolist()), 0, i), np.apply_along_axis(lambda x: "ab", 0, i).tolist()
np.apply_along_axis(len, 1, e)
np.apply_over_axes(np.sum, t, [0, -1]), np.apply_over_axes(np.cumsum, t, 1)
np.apply_over_axes(lambda x, axis: x.sum(), t, 0)
np.vectorize(lambda p, q: p - q if p > q else 0.5, otypes=[float])([1, 2, 3], 2)
np.vectorize(otypes=[int])(lambda p: p + 1)([1, 2]), np.vectorize(divmod)([4, 5], k[0])
""")
def test_callbacks(source):
    check(source)


def test_vectorize_says_that_it_downloads():
    with pytest.warns(ndwire.FallbackWarning, match="vectorize"):
        doubled = np.vectorize(lambda x: 2 * x)(np.arange(3) + 1)
    assert type(doubled) is np.ndarray
    assert doubled.tolist() == [2, 4, 6]
