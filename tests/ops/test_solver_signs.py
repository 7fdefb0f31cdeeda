"""The decompositions' attributes for matching NumPy: `signs=solver` and `check_finite=false`."""

import numpy as np
import pytest

CASES = [
    ("eigh", (4, 4), {}, np.linalg.eigh),
    ("eigh", (4, 4), {"upper": True}, lambda x: np.linalg.eigh(x, "U")),
    *(
        ("svd", shape, {"full_matrices": False}, lambda x: np.linalg.svd(x, False))
        for shape in [(3, 3), (4, 3), (9, 3), (3, 4), (3, 9)]
    ),
]


def draw(op, shape, dtype, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    x = real + 1j * imag if dtype is complex else real
    return x + x.conj().T if op == "eigh" else x


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("scale", [1, 24], ids=["small", "large"])
def test_a_cpu_gives_numpys_vectors_and_a_gpu_may_negate_them(on, dtype, scale):
    for op, shape, attrs, reference in CASES:
        x = draw(op, np.multiply(shape, scale), dtype)
        for got, want in zip(on.call(op, x, signs="solver", **attrs), reference(x), strict=True):
            power = 1 if on.device == "cpu" else 2
            np.testing.assert_allclose(got**power, want**power, atol=1e-9)


@pytest.mark.parametrize("dtype", [float, complex])
def test_gradients_follow_the_solvers_phases(on, dtype):
    for op, shape, attrs, _ in CASES:
        x, step = draw(op, shape, dtype), 1e-6 * draw(op, shape, dtype, 1)
        above, below = (on.call(op, at, signs="solver", **attrs) for at in (x + step, x - step))
        g = tuple(draw("", y.shape, complex if y.dtype.kind == "c" else float, 2) for y in above)
        change = sum(np.vdot(w, a - b).real for w, a, b in zip(g, above, below, strict=True))
        cotangents = dict(zip(above._fields, g, strict=True))
        (gradient,) = on.vjp(op, x, cotangent=cotangents, signs="solver", **attrs)
        assert 2 * np.vdot(gradient, step).real == pytest.approx(change, rel=1e-5)


@pytest.mark.parametrize("op", ["cholesky", "qr", "svd", "svdvals", "eigh", "eigvalsh"])
def test_without_the_check_nan_spoils_only_its_own_matrix(on, op):
    x = np.array([[[2.0, 1], [1, 3]], [[2, 1], [np.nan, 3]]])
    got, want = on.call(op, x, check_finite=False), on.call(op, x[0])
    for stack, first in zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]:
        np.testing.assert_allclose(stack[0], first)
        assert np.isnan(stack[1]).any()
