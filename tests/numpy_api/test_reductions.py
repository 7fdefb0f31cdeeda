import itertools

import numpy
import pytest

import ndwire
import ndwire.numpy
from support.numpy_cases import ARRAYS, cases, check

TOTALS = "sum", "prod", "mean", "var", "std"
OTHERS = "max", "min", "any", "all", "ptp", "count_nonzero", "argmax", "argmin"
RUNNING = "cumsum", "cumprod"
SKIPPING = [f"nan{name}" for name in (*TOTALS, *RUNNING, "max", "min", "argmax", "argmin")]
INPUTS = "t", "f", "z", "i", "m", "n", "e", "t.T", "v[0]", "f.astype('f2')", "i.astype('u1')"


@pytest.mark.parametrize("name", [*TOTALS, *OTHERS, *RUNNING, *SKIPPING])
def test_every_input_and_axis(name):
    for x, axis in itertools.product(INPUTS, ("", "0", "-1, keepdims=True", "(0, 1)", "()", "3")):
        check(f"np.{name}({x}, {axis})")


@cases("""
a.sum(), a.prod(1), a.max(0), a.min(), m.any(), m.all(0), a.mean(), a.var(), a.std(0), a.argmax()
np.amax(a), np.amin(a, 1), a.cumsum(), a.cumprod(1), a.argmin(-1)
np.sum([1, 2.5]), np.prod((2, 3)), np.max([v[0], v[1]]), np.mean([[1, 2], [3, 5]], 0)
np.sum(a, numpy.int8(1)), np.sum(a, k[1]), np.sum(a, keepdims=numpy._NoValue)
np.sum(a, [0])
np.sum(a, (0, 0))
np.sum(a * 3, dtype=int), np.sum(i, dtype='i1'), np.sum(i, dtype=bool), np.sum(f, dtype=float)
np.sum(z, dtype=float), np.prod(i, dtype='f4'), np.sum(m, 0, complex)
o = np.zeros(4, 'f4'); np.sum(a, 0, out=o) is o, o
o = np.zeros(4, int); np.sum(a * 3, 0, out=o)
o = np.zeros(()); np.max(a, out=o) is o, o
np.sum(a, 0, out=np.zeros(3))
np.sum(a, where=m), np.prod(a, 0, where=m[0], initial=2), np.sum(i, initial=2.5)
np.sum(a, where=i)
np.sum(a, where=np.ones(5, bool))
np.sum(a, where=False), np.sum(a, 1, where=[True, False, True, True])
np.max(a, 1, where=m, initial=-1), np.min(e, 0, initial=3), np.max(i, initial=v[0] + 9)
np.max(a, where=m)
np.sum(e, initial=None)
np.max(e, 1), np.argmax(e, 1), np.max(z, initial=9j)
np.any(a > 0, 0, where=m), np.all(a > 0, where=m), np.any(m, 0, np.zeros(4))
z[1, 2] = np.nan; np.max(z, 0), np.argmax(z), np.argmin(z, 1)
np.argmax(a, 0, np.zeros(4, int)), np.argmin(t, keepdims=True)
np.argmax(a, 0, np.zeros(4))
np.mean(a, where=m), np.mean(i, 0, where=m), np.mean(f, 1, where=m), np.mean(i, dtype=int)
np.mean(f, dtype=float), np.mean(a, 0, 'f4'), np.mean(a, 0, out=np.zeros(4, 'f4'))
np.var(a, ddof=1), np.std(a, 0, correction=1.5), np.var(a, 0, ddof=3), np.std(a, 0, ddof=5)
np.var(a, ddof=1, correction=1)
np.var(a, where=m), np.std(z, 1, where=m, ddof=1), np.var(i, 0, where=m), np.var(f, dtype=float)
np.std(a, 1, mean=a.mean(1, keepdims=True)), np.std(a, 0, out=np.zeros(4)), np.std(i, dtype='f4')
np.cumsum(i, dtype='i1'), np.cumsum(m, 1, bool), np.cumsum(a, 0, out=np.zeros((3, 4), 'f4'))
np.cumulative_sum(v, include_initial=True), np.cumulative_prod(i, axis=1, include_initial=True)
np.cumulative_sum(m, axis=0, dtype=bool, include_initial=True), np.cumulative_sum(v[0])
np.cumulative_sum(a)
np.ptp(a, 0, np.zeros(4))
t.T.sum(1).strides, t.T.cumsum(1).strides, t.T.mean(0).strides, t.T.argmax(0).strides
b = a.sum(()); b += 1; a
""")
def test_reductions(source):
    check(source)


@cases("""
np.round(a), np.round(a, 2), np.around(f, 1), (a * 100).round(-1), np.round(z, 1), np.round(z)
np.round(i), np.round(i * 37, -1), np.round(m), np.round(v[0], 3), np.round(n, 1), np.round(2.567, 2)
np.round(a, 2, np.zeros((3, 4), 'f4')), np.round(a, 30), np.round(a, 400), np.round(z[0, 0], 1)
np.round(m, 1)
np.round(a, 1.5)
np.fix(a * 3), np.fix(i), np.fix(v[0]), np.fix(a, np.zeros((3, 4)))
np.clip(a, -0.5, 0.5), a.clip(0), a.clip(max=0), np.clip(a, min=v[:4]), np.clip(a), np.clip(n, 0, 2)
np.clip(i, -1.5, 2), np.clip(i.astype('u1'), -1, 300), np.clip(f, 0, a), np.clip(i, 3, 1)
np.clip(v[0], 0, 1), np.clip(5, 0, k), np.clip(z, 0, 1), np.clip(m, False, True)
np.clip(a, 0, 1, a) is a, a
np.clip(a, 0, 1, out=np.ones((3, 4)), where=m), np.clip(a, 0, 1, dtype='f4')
np.clip(a, 0)
np.clip(a, 0, 1, min=0)
np.clip(i, 0.5, 1, out=i)
""")
def test_rounding_and_clipping(source):
    check(source)


@cases("""
np.average(a), np.average(i, 0, returned=True), np.average(f, returned=True), np.average(t, (0, 2))
np.average(a, weights=abs(a)), np.average(i, 1, [1, 2, 3, 4], True), np.average(f, 0, f[:, 0] + 9)
np.average(t, (2, 0), abs(s[:, :2]), keepdims=True), np.average(v, weights=k, returned=True)
np.average(a, weights=v)
np.average(a, 0, v)
np.average(v, weights=k * 0)
np.average(v[:2], weights=[1, -1])
np.cov(a), np.cov(v), np.cov(v, k), np.cov(a, a * a, False), np.cov(z), np.cov(f, dtype='f4')
np.cov(i, bias=True), np.cov(a, ddof=2), np.cov(a, ddof=4), np.cov(e), np.cov(v, k, rowvar=False)
np.cov(v, k, fweights=k), np.cov(a, aweights=abs(v[:4])), np.cov(z, fweights=k[:4], aweights=k[3:])
np.cov(f, aweights=abs(v[:4]), dtype='f4'), np.cov(v[None], rowvar=False)
np.cov(t)
np.cov(a, fweights=k)
np.cov(v, aweights=v)
np.cov(v, fweights=abs(v))
np.cov(a, ddof=0.5)
np.corrcoef(a), np.corrcoef(v), np.corrcoef(v, k), np.corrcoef(z), np.corrcoef(a, rowvar=False)
""")
def test_weighted_moments(source):
    check(source)


@cases("""
np.sum(x * x, where=m) + np.max(x, where=m, initial=-9) + np.prod(x, 0).mean() + np.ptp(x)
np.std(x, where=m) + np.var(x, ddof=1) + np.average(x, 1, [1, 2, 3, 4]).sum()
np.nanmean(x + holes) + np.nanstd(x + holes) + np.nanmax(x + holes) + np.nansum(x + holes)
np.cov(x).sum() + np.corrcoef(x)[0, 1] + np.cumsum(x).std() + x.clip(-0.5, 0.5).sum()
np.logaddexp.reduce(x, None) + np.maximum.accumulate(x).sum() + np.add.reduceat(x, [0, 2]).var()
(np.sinc(x) + np.i0(x) + np.deg2rad(x) + np.modf(x)[0] + np.nan_to_num(x + holes)).sum()
np.vecdot(x, x).sum() + np.matvec(x, x[0]).sum() + np.unwrap(x).sum() + np.nanargmax(x)
""")
def test_programs_and_gradients(source):
    point, mask, step = ARRAYS["a"], ARRAYS["m"], 1e-6
    names = {"m": mask, "holes": numpy.where(mask, numpy.nan, 0)}

    def loss(x, np=ndwire.numpy):
        return eval(source, {"np": np, "x": x, **names})

    moves = step * numpy.eye(point.size).reshape(-1, *point.shape)
    slopes = [(loss(point + d, numpy) - loss(point - d, numpy)) / (2 * step) for d in moves]
    with ndwire.strict():
        value = ndwire.program(loss)(ndwire.numpy.array(point))
        gradient = ndwire.grad(loss)(ndwire.numpy.array(point))
    assert float(value) == pytest.approx(loss(point, numpy))
    numpy.testing.assert_allclose(gradient.numpy().ravel(), slopes, atol=1e-6)


def test_warnings_that_shapes_decide():
    with pytest.warns(RuntimeWarning, match="Mean of empty slice"):
        ndwire.numpy.zeros(0).mean()
    with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
        ndwire.numpy.zeros(1).var(ddof=1)
