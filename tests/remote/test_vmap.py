"""`vmap`, against Python loops on NumPy."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as rnp
from ndwire import grad, program, vmap
from support.numerics import assert_same

pytestmark = pytest.mark.usefixtures("remote")

X = np.random.default_rng(0).standard_normal((3, 4, 5))


@pytest.fixture(params=["numpy", "remote"])
def put(request, remote):
    return rnp.array if request.param == "numpy" else remote.put


@dataclass
class Layer:
    w: Any
    b: Any
    name: str = "layer"


def same(got, want):
    assert_same(got.numpy(), want, ulps=64)


@pytest.mark.parametrize("source", [0, 1, -1])
@pytest.mark.parametrize("destination", [0, 1, -1, -2])
def test_axes(put, source, destination):
    def f(x):
        return x.sum(axis=0) - x[0, 1]

    x = put(X)
    got = vmap(f, source, destination)(x)
    assert type(got) is type(x)
    same(got, np.stack(list(map(f, np.moveaxis(X, source, 0))), destination))


def test_trees_of_axes_and_keywords(put):
    def f(layer, inputs, power, *, scale):
        assert (layer.name, power) == ("layer", 2)
        y = (layer.w @ inputs["x"] + layer.b + inputs["rest"][0]) ** power * scale
        return {"y": y, "shared": [layer.b + 1, 7], "text": "kept", "none": None}

    axes = [Layer(0, None, None), {"rest": None, "x": 1}, None]
    out_axes = {"shared": [None, 0], "y": -1, "text": None, "none": 0}
    inputs = {"x": put(X[:, 0].T), "rest": (put(X[0, :, 0]),)}
    got = vmap(f, axes, out_axes)(Layer(put(X), put(X[1, :, 0])), inputs, 2, scale=X[:, 0, 0])
    want = [(x @ x[0] + X[1, :, 0] + X[0, :, 0]) ** 2 * x[0, 0] for x in X]
    same(got["y"], np.stack(want, -1))
    same(got["shared"][0], X[1, :, 0] + 1)
    same(got["shared"][1], np.full(3, 7))
    assert (got["text"], got["none"]) == ("kept", None)


def test_local_arrays_and_axis_size(remote):
    same(vmap(lambda table, i: table[i], (None, 0))(X, np.array([2, 0])), X[[2, 0]])
    same(vmap(lambda: xp.arange(2), axis_size=3)(), np.tile(np.arange(2), (3, 1)))
    assert type(vmap(lambda x: rnp.sin(x))(X)) is rnp.ndarray


def smooth(np, x, row, scratch):
    x[1:-1] += x[2:] - x[:-2]
    view = x.T[::-1]
    view[0] = view[1] * x[row, 0]
    x[row, 1:] = 0
    scratch[:] += x[row]
    return np.cumsum(x, axis=0)[::2, ::-2], scratch, x[row][::-1]


def test_views_and_writes_leave_the_arguments_as_they_were():
    rows, x, scratch = np.array([3, 0, -2]), rnp.array(X), rnp.ones(5)
    got = vmap(lambda *args: smooth(rnp, *args), (0, 0, None))(x, rnp.array(rows), scratch)
    wants = [smooth(np, each.copy(), row, np.ones(5)) for each, row in zip(X, rows, strict=True)]
    for each, want in zip(got, zip(*wants, strict=True), strict=True):
        same(each, np.stack(want))
    vmap(lambda x: x)(x)[0] = 0
    same(x, X)
    same(scratch, np.ones(5))


def test_a_remote_array_argument_is_a_copy_too(remote):
    def f(x, total):
        x[0] = 1
        total += x
        return total

    total = remote.put(np.zeros(5))
    same(vmap(f, (0, None))(remote.put(X[0]), total), np.c_[np.ones(4), X[0, :, 1:]])
    same(total, np.zeros(5))


def test_inner_functions_close_over_outer_items(put):
    a, b = put(X[0]), put(X[1, :3])
    want = np.tanh(X[0] @ X[1, :3].T)
    same(vmap(lambda x: vmap(lambda y: xp.tanh(x @ y))(b))(a), want)
    same(program(lambda a: vmap(lambda y: xp.tanh(a @ y), out_axes=1)(b))(a), want)
    same(vmap(lambda x: grad(lambda y: (x * y * y).sum())(b[0]))(a), 2 * X[0] * X[1, 0])
    same(grad(lambda w: vmap(lambda x: (x @ w) ** 2)(a).sum())(b[0]), 2 * X[0].T @ X[0] @ X[1, 0])
    held = {}
    inner = program(lambda y: xp.tanh(y @ held["x"]))
    for _ in range(2):
        same(vmap(lambda x: held.update(x=x) or inner(b))(a), want)


@pytest.mark.parametrize("order", ["vgp", "vpg", "pvg", "gvp", "gpv", "pgv"])
def test_vmap_grad_and_program_in_any_order(put, order):
    def summed_grad(f):
        return grad(lambda x: f(x).sum())

    def f(x):
        return xp.sin(x * x[0])

    for letter in reversed(order):
        f = {"v": vmap, "g": summed_grad, "p": program}[letter](f)
    for x in X[:2]:
        slope = np.cos(x * x[:, :1])
        want = slope * x[:, :1]
        want[:, 0] += (slope * x).sum(axis=1)
        same(f(put(x)), want)


def test_a_program_sees_a_write_to_what_its_mapped_function_closes_over():
    w = rnp.ones(5)
    f = program(vmap(lambda x: x @ w))
    same(f(rnp.array(X[0])), X[0].sum(axis=1))
    w[1:] = 0
    same(f(rnp.array(X[0])), X[0, :, 0])


def test_the_graph_does_not_grow_and_a_window_stays_a_view(remote):
    def steps(count):
        found = []

        def record(x):
            y = vmap(lambda x: x[1:, ::2][1] * 2)(x)
            found.extend(step.op.name for step in y._value.tape.steps)
            return y

        program(record)(rnp.ones((count, 4, 5)))
        return found

    assert steps(2) == steps(500)
    assert "as_strided" in steps(2)
    assert "take" not in steps(2)


def test_a_jobs_function_may_map_and_an_item_fails_alone(remote):
    def f(x, rows):
        return vmap(lambda column, row: column[row] * column, (1, 0))(x, rows)

    items = [(X[i % 3], np.array([0, 1, 2, 3, 4 if i == 5 else -1])) for i in range(8)]
    for i, (item, (x, rows)) in enumerate(
        zip(remote.jobs.submit(f, items).results(), items, strict=True)
    ):
        if i == 5:
            assert "out of range" in str(item.error)
        else:
            assert_same(item.value, (x * x[rows, range(5)]).T)


def test_it_acts_like_a_function():
    f = pickle.loads(pickle.dumps(vmap(np.sum, 1)))
    assert f.__name__ == "sum"
    same(f(rnp.array(X)), X.sum(axis=(0, 2)))


def escape(x):
    kept = []
    vmap(lambda row: kept.append(row) or row)(x)
    return kept[0] + 1


def write_outside(x):
    vmap(lambda row: x.__setitem__(0, row))(x)


REFUSALS = {
    "is given where a function": lambda x: vmap(3),
    "in_axes must hold only integers": lambda x: vmap(abs, (0, 1.5)),
    "out_axes must hold only integers": lambda x: vmap(abs, 0, True),
    "one entry for each argument": lambda x: vmap(abs, {"x": 0}),
    "axis_size must be": lambda x: vmap(abs, axis_size=-1),
    "2 entries, for 1 positional": lambda x: vmap(abs, (0, 0))(x),
    r"in_axes\[0\] is .* a dict with the keys": lambda x: vmap(abs, ({"b": 0},))({"a": x}),
    r"in_axes\[0\] is .* a single leaf": lambda x: vmap(abs, ((0, 0),))(x),
    r"'x' is float64\[3, 4, 5\], which has no axis 3": lambda x: vmap(lambda x: x, 3)(x),
    "'rate' is float64.*None in in_axes": lambda x: vmap(lambda x, rate: x)(x, rate=0.5),
    r"'a' gives 3, and \[0\] of the argument 'b' gives 4": lambda x: vmap(lambda a, b: a)(
        x, [x[0]]
    ),
    "axis_size gives 2": lambda x: vmap(abs, axis_size=2)(x),
    "needs an array to map": lambda x: vmap(abs, None)(x),
    "out_axes is .* a tuple of 2": lambda x: vmap(lambda x: (x, x), 0, (0, 0, 0))(x),
    r"result\[1\] differs between items": lambda x: vmap(lambda x: (x, x), 0, (0, None))(x),
    "cannot go on its axis -4": lambda x: vmap(abs, 0, -4)(x),
    "cannot be read under vmap": lambda x: vmap(lambda x: x if x.sum() > 0 else -x)(x),
    "nor decide a shape": lambda x: vmap(lambda x: x[x > 0])(x),
    "no value outside the mapped function": escape,
    "can change in place only": write_outside,
    "at most 32 axes": lambda x: vmap(lambda x: x.reshape(20, *[1] * 31))(x),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(put, message):
    with pytest.raises(ndwire.InvalidArgument, match=message):
        REFUSALS[message](put(X))
