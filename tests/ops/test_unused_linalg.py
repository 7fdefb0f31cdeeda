"""A part of a result that nothing uses must not spoil the gradient of the rest."""

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from support.numerics import assert_same, finite_difference, sample

NAN = np.full((3, 3), np.nan)
ZERO, RANK_ONE, REPEATED = np.zeros((3, 3)), np.ones((3, 3)), np.eye(3)
DEFECTIVE = np.eye(3, k=1)
HUGE, SUBNORMAL = np.diag([1e300, 2e300, 3e300]), np.eye(3) * 1e-320
DEGENERATE = [ZERO, RANK_ONE, REPEATED, SUBNORMAL]

MEMBERS = {
    "slogdet": [*DEGENERATE, NAN, np.diag([np.inf, 1, 1])],
    "det": [*DEGENERATE, NAN, HUGE],
    "adjugate": [NAN, HUGE, *DEGENERATE],
    "inv": [NAN, SUBNORMAL],
    "solve": [NAN, SUBNORMAL],
    "pinv": DEGENERATE,
    "cholesky": [SUBNORMAL, HUGE],
    "qr": [*DEGENERATE, DEFECTIVE],
    "svd": DEGENERATE,
    "svdvals": DEGENERATE,
    "eigh": DEGENERATE,
    "eigvalsh": DEGENERATE,
    "eig": [*DEGENERATE, DEFECTIVE],
    "eigvals": [*DEGENERATE, DEFECTIVE],
}


def derivatives(on, loss, x):
    """The gradient, and that of its own sum of squares."""
    first = ndwire.grad(loss)
    second = ndwire.grad(lambda y: xp.sum(xp.real(first(y) * first(y))))
    return first(on.put(x)).numpy(), second(on.put(x)).numpy()


def loss_of(op, member, **attrs):
    def loss(x):
        results = ndwire.op(op, x, *[np.arange(3.0)] * (op == "solve"), **attrs)
        used = [y[member] for y in (results if isinstance(results, tuple) else [results])]
        return sum(xp.sum(xp.real(y * y * y)) for y in used)

    return loss


def check_stack(on, op, good, others, **attrs):
    alone = derivatives(on, loss_of(op, ..., **attrs), good)
    stacked = derivatives(on, loss_of(op, -1, **attrs), np.stack([*others, good]))
    for got, want in zip(stacked, alone, strict=True):
        assert np.isfinite(want).all()
        assert_same(got, np.stack([*np.zeros_like(others), want]), ulps=1e4)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("op", MEMBERS)
def test_unused_members_of_a_stack(on, op, dtype):
    x = sample(np.random.default_rng(0), (3, 3), dtype)
    check_stack(on, op, x @ x.conj().T + np.eye(3) if op == "cholesky" else x, MEMBERS[op])


@pytest.mark.parametrize("shape", [(4, 2), (2, 4)])
@pytest.mark.parametrize(
    ("op", "attrs"), [("svd", {"full_matrices": False}), ("qr", {}), ("pinv", {})]
)
def test_unused_members_that_are_not_square(on, op, attrs, shape):
    x = sample(np.random.default_rng(0), shape)
    check_stack(on, op, x, [np.zeros(shape), np.ones(shape), np.eye(*shape)], **attrs)


def test_the_log_determinant_beside_a_singular_matrix(on):
    stack = on.put(np.stack([RANK_ONE, np.diag([1.0, 2, 4])]))
    got = ndwire.grad(lambda x: xp.linalg.slogdet(x).logabsdet[1])(stack)
    assert_same(got.numpy(), np.stack([ZERO, np.diag([1, 0.5, 0.25])]))
    with pytest.raises(ndwire.InvalidArgument, match="singular"):
        ndwire.grad(lambda x: xp.linalg.slogdet(x).logabsdet[0])(stack).numpy()


@pytest.mark.parametrize("op", ["slogdet", "det", "inv", "qr", "svd", "eigh", "eig", "pinv"])
def test_a_cotangent_that_happens_to_be_zero_keeps_its_derivative(on, op):
    """At the minimum of a squared distance, every cotangent is 0 and the curvature is not."""
    x, direction = sample(np.random.default_rng(1), (2, 2, 3, 3))
    direction = direction + direction.mT

    def last(y):
        results = ndwire.op(op, y)
        return results[-1] if isinstance(results, tuple) else results

    target = last(on.put(x))

    def distance(y):
        gap = last(y) - target
        return xp.sum(xp.real(gap * gap.conj()))

    gradient = ndwire.grad(distance)
    got = ndwire.grad(lambda y: xp.sum(gradient(y) * direction))(on.put(x)).numpy()
    ahead, behind = (gradient(on.put(x + step * direction)).numpy() for step in (1e-6, -1e-6))
    assert_same(got, (ahead - behind) / 2e-6, ulps=1e10)


def projector(vector):
    return vector[:, None] * vector


@pytest.mark.parametrize(
    ("x", "part"),
    [
        (np.diag([1.0, 1, 3]), lambda la, x: projector(la.eigh((x + x.T) / 2)[1][:, 2])),
        (np.diag([3.0, 0, 0]), lambda la, x: projector(la.svd(x)[0][:, 0])),
        (np.ones((4, 3)), lambda la, x: projector(la.svd(x, full_matrices=False)[2][0])),
        (np.diag([3.0, 2, 0]), lambda la, x: projector(la.svd(x)[2][2])),
        (np.outer([1.0, 2, 3], [1, 0, 0]), lambda la, x: la.qr(x)[0][:, 0]),
        (np.outer([1.0, 2], [1, 0, 0]), lambda la, x: la.qr(x)[1][:, 0]),
    ],
    ids=["eigenvector", "left-vector", "tall", "null-vector", "column-of-q", "column-of-r"],
)
def test_a_well_defined_part_of_a_degenerate_matrix(on, x, part):
    g = sample(np.random.default_rng(0), part(np.linalg, x).shape)
    got = ndwire.grad(lambda y: xp.sum(part(xp.linalg, y) * g))(on.put(x)).numpy()
    assert_same(got, finite_difference(lambda y: part(np.linalg, y), x, g), ulps=1e8)


def test_a_used_degenerate_part_is_not_hidden(on):
    g = sample(np.random.default_rng(0), (3, 3))
    for op, name in (("eigh", "eigenvectors"), ("svd", "U")):
        assert not np.isfinite(on.vjp(op, REPEATED, cotangent={name: g})[0]).all()
    assert np.isnan(on.vjp("inv", NAN[None], cotangent=g[None])[0]).all()
    with pytest.raises(ndwire.InvalidArgument, match="singular"):
        on.vjp("qr", ZERO[None], cotangent=g[None])


@pytest.mark.parametrize("filler", [np.nan, np.inf, 1e308])
@pytest.mark.parametrize("op", ["cholesky", "eigh", "eigvalsh"])
def test_the_unused_triangle_may_hold_anything(on, op, filler):
    x = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 5]]) * 1e-10
    filled = np.where(np.tri(3), x, filler)
    got, want = (derivatives(on, loss_of(op, ...), each) for each in (filled, x))
    np.testing.assert_allclose(got, want, rtol=1e-9)
    with pytest.raises(ndwire.InvalidArgument, match="must be finite"):
        on.call(op, np.where(np.tri(3, k=-1), np.nan, x))


@pytest.mark.parametrize(("op", "name", "k"), [("cholesky", "out", 1), ("qr", "R", -1)])
def test_the_cotangent_of_a_triangle_of_zeros_is_ignored(on, op, name, k):
    """As when each element of the factor goes into a square root."""
    x, g = np.array([[4.0, 1], [1, 3]]), np.ones((2, 2))
    (got,) = on.vjp(op, x, cotangent={name: np.where(np.eye(2, k=k), np.inf, g)})
    assert_same(got, on.vjp(op, x, cotangent={name: g})[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_log_determinants_of_a_long_stack_that_is_partly_used(on, dtype):
    """Only the gradient is asked for, so the server tests just the unused members."""
    x = np.resize(np.stack([RANK_ONE, np.diag([1.0, 2, 4]), NAN, np.eye(3)]), (2, 4000, 3, 3))
    g = np.resize([0.0, 2, 0, 0], (2, 4000))
    (got,) = on.vjp("slogdet", x.astype(dtype), cotangent={"logabsdet": g.astype(dtype)})
    assert_same(got, (g[..., None, None] * np.diag([1, 0.5, 0.25])).astype(dtype))
