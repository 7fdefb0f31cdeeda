import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from support.numerics import assert_same, sample

pytestmark = pytest.mark.also_on_cluster

X = np.array([1, -2, 3], "float32")


def test_it_is_traced_once_for_each_signature_and_floats_are_inputs(remote):
    traces = []

    @ndwire.program
    def blend(pair, rate, repeat=1):
        traces.append(repeat)
        x, y = pair["x"], pair["y"]
        for _ in range(repeat):
            x = (1 - rate) * x + rate * y
        return {"x": x, "repeat": repeat}

    x = remote.put(X)
    for rate in (0.0, 0.25, 1.0):
        result = blend({"x": x, "y": 2 * X}, rate)
        assert_same(result["x"].numpy(), (1 + rate) * X)
        assert result["repeat"] == 1
    assert traces == [1]
    assert_same(blend({"x": x, "y": x}, 0.5, repeat=2)["x"].numpy(), X)
    assert blend({"x": x.reshape(3, 1), "y": x}, 0.5)["x"].shape == (3, 3)
    assert traces == [1, 2, 1]


@pytest.mark.embedded_only(reason="a value on a worker takes a second round trip to fetch")
def test_later_runs_send_only_ids(remote):
    @ndwire.program
    def chain(x):
        for _ in range(1000):
            x = -x
        return x

    x = chain(remote.put(X)).wait()
    before = remote.stats()
    assert_same(chain(x).numpy(), X)
    assert remote.stats().round_trips == before.round_trips + 1
    assert remote.stats().bytes_sent < before.bytes_sent + 200


def test_captured_arrays_are_fixed_when_it_is_traced(remote):
    offset, local = remote.put(X) * 1, X.copy()
    shifted = ndwire.program(lambda x: ((x * offset + local).sum(), offset))
    total, _ = shifted(X)
    offset += 1
    local += 1
    again, captured = shifted(X)
    assert float(again) == float(total) == 16
    assert_same(captured.numpy(), X)
    assert_same(ndwire.grad(lambda x: shifted(x)[0])(X).numpy(), X)


def test_in_place_changes_reach_the_callers_arrays(remote):
    @ndwire.program
    def halve(params, factor):
        factor /= 2
        params[0] *= factor

    x = remote.put(X)
    halve([x], 1.0)
    halve([x], 1.0)
    assert_same(x.numpy(), X / 4)
    with pytest.raises(ndwire.InvalidArgument, match="local array in place"):
        halve([X.astype(float)], 1.0)


def test_changes_that_would_be_lost_are_errors(remote):
    x = remote.put(X)

    def captured(y):
        nonlocal x
        x += y

    def both(a, b):
        a += b

    for f, arguments, message in [
        (captured, [X], "only its arguments and its own results"),
        (both, [x, x], "passed twice"),
        (lambda params: params.update(w=params["w"] - 1), [{"w": x}], "assign into a list or dict"),
    ]:
        with pytest.raises(ndwire.InvalidArgument, match=message):
            ndwire.program(f)(*arguments)
    assert_same(x.numpy(), X)


@pytest.mark.parametrize(
    "f", [lambda x, r: x * ndwire.stop_gradient(r), lambda x, r: x * ndwire.op("add", r, 1.0)]
)
def test_a_traced_float_promotes_as_a_plain_one(remote, f):
    x = remote.put(X)
    assert_same(ndwire.program(f)(x, 0.1).numpy(), f(x, 0.1).numpy())


def test_gradients_through_a_program_across_batches(remote):
    decay = ndwire.program(lambda w, rate: w * (1 - rate))

    def loss(w):
        for _ in range(600):
            w = decay(w, 0.001)
        return w

    assert float(ndwire.grad(loss)(1.0)) == pytest.approx(0.999**600)


def test_a_program_that_closes_over_the_variable_is_not_fixed_to_it(remote):
    model = {}
    forward = ndwire.program(lambda x: (x * model["w"]).sum())

    def loss(w):
        model["w"] = w
        return forward(X)

    for _ in range(2):
        assert_same(ndwire.grad(loss)(X).numpy(), X)


def test_programs_nest(remote):
    inner = ndwire.program(lambda x, k: (x * k, k))
    outer = ndwire.program(lambda x, k: inner(inner(x, k)[0], 2.0))
    y, k = outer(X, 3.0)
    assert_same(y.numpy(), 6 * X)
    assert float(k) == 2


def test_a_training_loop_matches_numpy(remote):
    rng = np.random.default_rng(0)
    data, target, want = sample(rng, (20, 3)), sample(rng, (20,)), np.zeros(3)

    def loss(w, x):
        residual = x @ w - target
        return (residual * residual).mean()

    step = ndwire.program(lambda w, x, rate: w - rate * ndwire.grad(loss)(w, x))
    w, x = remote.put(want), remote.put(data)
    for index in range(300):
        rate = 0.1 / (1 + index)
        w = step(w, x, rate)
        want = want - rate * 2 * data.T @ (data @ want - target) / 20
    assert_same(w.numpy(), want, ulps=1000)


def test_a_traced_value_cannot_be_read_or_kept(remote):
    kept = []
    with pytest.raises(ndwire.InvalidArgument, match=r"^test_programs.py:\d+: .* cannot be read"):
        ndwire.program(lambda x: x if float(x.sum()) else -x)(X)
    ndwire.program(kept.append)(X)
    with pytest.raises(ndwire.InvalidArgument, match="has no value outside"):
        kept[0] + 1
    assert_same((remote.put(X) + 1).numpy(), X + 1)


def test_new_arrays_inside_a_function_go_to_its_client(client):
    x = client.put([2.0])
    assert ndwire.program(lambda x: x + xp.ones(1))(x).tolist() == [3]
    assert ndwire.grad(lambda x: (x * xp.full(1, 5.0)).sum())(x).tolist() == [5]


def test_a_number_that_recurs_travels_once_and_keeps_its_sign_and_type(remote):
    def chain(x):
        for _ in range(100):
            x = x + 1
        return x * 0.0, x * -0.0, x * True, x * 1.0

    x, step = remote.put(np.int32(1)), ndwire.program(chain)
    for f in (chain, step, step):
        before = remote.stats().bytes_sent
        zero, minus_zero, whole, real = remote.get(*f(x))
        assert (np.signbit(zero), np.signbit(minus_zero)) == (False, True)
        assert (whole.dtype, real.dtype, whole, real) == ("int32", "float64", 101, 101)
    assert remote.stats().bytes_sent - before < 300
