"""`vjp`, `jvp`, `jacobian` and `hessian`, against closed forms and finite differences."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as rnp
from ndwire import grad, hessian, jacobian, jvp, program, vjp, vmap
from support.numerics import assert_same, sample

pytestmark = pytest.mark.usefixtures("remote")

RNG = np.random.default_rng(0)
A, X, T = sample(RNG, (4, 3)), sample(RNG, (3,)), sample(RNG, (3,))
Z, W = sample(RNG, (3,), complex), sample(RNG, (3,), complex)


@pytest.fixture(params=["numpy", "remote"])
def put(request, remote):
    return rnp.array if request.param == "numpy" else remote.put


@dataclass
class Line:
    slope: Any
    offset: Any
    count: int = 2


def same(got, want, ulps=256):
    assert_same(got.numpy(), want, ulps)


def differences(f, x):
    """The Jacobian of a NumPy function of a real array."""
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    columns = np.stack([(f(x + step) - f(x - step)) / 2e-6 for step in steps], -1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


def layer(x):
    return xp.tanh(A @ x)


def layer_jacobian(x):
    return A / np.cosh(A @ x)[:, None] ** 2


def test_a_pullback_can_be_called_again_and_mapped(put):
    calls, x = [], put(X)
    y, pull = vjp(lambda x: calls.append(1) or layer(x), x)
    same(y, np.tanh(A @ X))
    y *= 0
    for g in A.T:
        (gradient,) = pull(g)
        assert type(gradient) is type(x)
        same(gradient, g @ layer_jacobian(X))
    same(vmap(pull)(put(np.eye(4)))[0], layer_jacobian(X))
    same(program(pull)(put(A[:, 0]))[0], A[:, 0] @ layer_jacobian(X))
    assert calls == [1]


def test_trees_aux_and_results_that_do_not_vary(put):
    def f(line, x, unused):
        y = line.slope * x**line.count + line.offset
        return {"y": y, "again": y, "best": x.argmax(), "two": 2.0, "name": "line"}, x + 1

    primals = Line(put(X), 0.5), put(T), [put(X.astype("float32")), None]
    _, pull, aux = vjp(f, *primals, has_aux=True)
    same(aux, T + 1)
    line, x, unused = pull({"again": X, "y": X, "best": None, "two": 1, "name": None})
    same(line.slope, 2 * X * T**2)
    same(line.offset, 2 * X.sum())
    same(x, 4 * X * X * T)
    same(unused[0], np.zeros(3, "float32"))
    assert (line.count, unused[1]) == (2, None)
    result, slopes, aux = jvp(f, primals, [Line(T, 1), X, (T, None)], has_aux=True)
    same(result["y"], X * T**2 + 0.5)
    same(slopes["again"], T**3 + 1 + 2 * X * T * X)
    same(slopes["best"], np.int64(0))
    same(slopes["two"], 0.0)
    assert slopes["name"] == "line"


def test_complex_values(put):
    same(
        jvp(lambda z: z * z.conj() * z, (put(Z),), (W,))[1], 2 * abs(Z) ** 2 * W + Z * Z * W.conj()
    )
    same(jvp(abs, (put(Z),), (W,))[1], (Z.conj() * W).real / abs(Z))
    same(vjp(lambda z: z * z, put(Z))[1](W)[0], W * 2 * Z.conj())
    same(jacobian(lambda x: xp.exp(1j * x.sum()))(put(X)), np.full(3, 1j * np.exp(1j * X.sum())))
    same(jacobian(lambda z: A @ abs(z) ** 2)(put(Z)), 2 * A * Z)
    for matrix in (A, A[:2]):
        same(jacobian(lambda z, m: m @ z**2, holomorphic=True)(put(Z), matrix), 2 * matrix * Z)
    same(hessian(lambda z: (z**3).sum(), holomorphic=True)(put(Z)), np.diag(6 * Z))


def test_a_forward_derivative_through_a_rule_that_skips_zero_cotangents(put):
    def f(np, x):
        logs = np.linalg.slogdet(x)[1]
        return logs - logs.mean()

    x, t = sample(RNG, (2, 3, 3)), sample(RNG, (2, 3, 3))
    want = np.tensordot(differences(lambda x: f(np, x), x), t, 3)
    same(jvp(lambda x: f(xp, x), (put(x),), (t,))[1], want, 1e9)


def stencil(np, x):
    y = np.zeros((3, 3))
    y[1:] = x[:-1] * x[1:]
    y.T[0] += np.sin(x[:, 2])
    x[0] *= x[1]
    y[np.array([0, 0]), np.array([1, 2])] = x[0, :2]
    return y


@pytest.mark.parametrize(
    "part", [lambda y: y[::-1, 1], lambda y: y[1, 1, ...], lambda y: y[[0, 1] * 3]]
)
def test_views_and_writes(part):
    def f(x):
        return part(stencil(rnp, x))

    x, want = rnp.array(A[:3]), differences(lambda x: part(stencil(np, x.copy())), A[:3])
    same(jacobian(f)(x), want, 1e8)
    same(jvp(f, (x,), (A[1:],))[1], np.tensordot(want, A[1:], 2), 1e8)
    y, pull = vjp(f, x)
    same(pull(np.ones(y.shape))[0], want.reshape(-1, 3, 3).sum(axis=0), 1e8)
    same(x, A[:3])


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_jacobian_of_trees_in_either_direction(put, rows):
    def f(a, unused, pair, *, scale):
        return {"y": scale * (A[:rows] @ (a * pair[0])), "s": pair[1] * a[0]}, "aux"

    single = put(T.astype("float32"))
    got, aux = jacobian(f, (2, 0), has_aux=True)(put(X), 5, [single, 2.0], scale=3)
    assert aux == "aux"
    (y_first, y_second), y_a = got["y"]
    (s_first, s_second), s_a = got["s"]
    same(y_first, 3 * A[:rows] * X, 1e10)
    same(y_a, 3 * A[:rows] * T, 1e10)
    same(y_second, np.zeros(rows))
    same(s_first, np.zeros(3))
    same(s_second, X[0])
    same(s_a, np.array([2.0, 0, 0]))


def test_a_jacobian_takes_the_shorter_side(put):
    """The other basis would need 80 GB."""
    long = np.linspace(0, 1, 100_000)
    got = jacobian(lambda p: p[0] * long + p[1] ** 2)(put(X[:2]))
    same(got, np.c_[long, np.full_like(long, 2 * X[1])])
    got = jacobian(lambda x: xp.stack([x.sum(), x @ x]))(put(long))
    same(got, np.stack([np.ones_like(long), 2 * long]))


def test_hessians(put):
    # At the optimum every cotangent is 0.
    same(hessian(lambda x: ((A @ x - A @ X) ** 2).sum())(put(X)), 2 * A.T @ A)
    same(hessian(layer)(put(X)), differences(layer_jacobian, X), 1e8)
    inverse = np.linalg.inv(A[:3])
    got = hessian(lambda a: xp.linalg.slogdet(a)[1])(put(A[:3]))
    same(got, -np.einsum("jk,li->ijkl", inverse, inverse), 1e4)
    blocks, aux = hessian(lambda a, b: (a @ a * b, b), (0, 1), has_aux=True)(put(X), put(2.0))
    wants = [4 * np.eye(3), 2 * X, 2 * X, 0.0]
    for got, want in zip([*blocks[0], *blocks[1]], wants, strict=True):
        same(got, want)
    same(aux, 2.0)


def test_compositions(put):
    x, t, second = put(X), put(T), differences(layer_jacobian, X)

    def total(x):
        return layer(x).sum()

    def along(f):
        return lambda x: jvp(f, (x,), (t,))[1]

    same(along(grad(total))(x), second.sum(axis=0) @ T, 1e8)
    same(grad(along(total))(x), second.sum(axis=0) @ T, 1e8)
    same(along(along(layer))(x), second @ T @ T, 1e8)
    same(jacobian(along(program(layer)))(x), second @ T, 1e8)
    same(program(hessian(total))(x), second.sum(axis=0), 1e8)
    same(grad(lambda x: jacobian(layer)(x).sum())(x), second.sum(axis=(0, 1)), 1e8)
    same(vmap(jacobian(layer))(put(A)), np.stack(list(map(layer_jacobian, A))))
    same(vmap(lambda t: jvp(layer, (x,), (t,))[1], out_axes=1)(put(np.eye(3))), layer_jacobian(X))
    same(jacobian(vmap(lambda a: a * a))(x), np.diag(2 * X))
    # The inner derivative must not see the outer one's change in x.
    same(along(lambda x: x * along(lambda y: x * y)(x))(x), 2 * X * T * T)
    same(grad(lambda g: vjp(lambda y: y * g, x)[1](g)[0].sum())(t), 2 * T)


def test_through_a_loop(put):
    def f(x):
        return ndwire.fori_loop(0, 3, lambda i, y: y * x + y[i], x)

    def plain(x):
        y = x
        for i in range(3):
            y = y * x + y[i]
        return y

    same(jacobian(f)(put(X)), differences(plain, X), 1e8)
    same(jvp(f, (put(X),), (T,))[1], differences(plain, X) @ T, 1e8)


def test_in_a_job(remote):
    job = remote.jobs.submit(lambda x: (jacobian(layer)(x), jvp(layer, (x,), (x,))[1]), A)
    for item, x in zip(job.results(), A, strict=True):
        assert_same(item.value[0], layer_jacobian(x), 64)
        assert_same(item.value[1], layer_jacobian(x) @ x, 64)


REFUSALS = {
    "vjp: .* where a function is needed": lambda x: vjp(x, x),
    "hessian: 3 is given where": lambda x: hessian(3),
    "primals must be a tuple": lambda x: jvp(abs, x, (x,)),
    "tangents is .* a tuple of 1": lambda x: jvp(abs, (x,), (x, x)),
    r"tangents\[0\] must match float64\[3\], but is float64\[2\]": lambda x: jvp(abs, [x], [X[1:]]),
    "cotangent must match .* complex128": lambda x: vjp(abs, x)[1](Z),
    "cotangent is .* a dict with the keys": lambda x: vjp(lambda x: {"y": x}, x)[1](x),
    r"must return \(value, aux\)": lambda x: vjp(abs, x, has_aux=True),
    "must return arrays, not None": lambda x: jacobian(lambda x: None)(x),
    "a result is int64.*no jacobian": lambda x: jacobian(lambda x: (x, x.argmax()))(x),
    "an argument is int64": lambda x: jvp(abs, (x.argmax(),), (1,)),
    "only through greater": lambda x: jvp(lambda x: (x > 0) * 1.0, (x,), (x,)),
    "argnums 1 must pick": lambda x: jacobian(abs, 1)(x),
    "needs holomorphic=True": lambda x: jacobian(lambda z: z * z)(x * 1j),
    "must be complex": lambda x: hessian(abs, holomorphic=True)(x),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(put, message):
    with pytest.raises(ndwire.InvalidArgument, match=message):
        REFUSALS[message](put(X))
