"""`fori_loop`, `while_loop`, `scan` and `cond`, against plain Python loops on NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

import ndwire
import ndwire.numpy as rnp
from ndwire._arrays.stream import CommandStream
from support.control_flow import PROGRAMS, X, assert_trees_close, plain

pytestmark = pytest.mark.usefixtures("remote")


@pytest.fixture(params=["numpy", "remote"])
def put(request, remote):
    return rnp.array if request.param == "numpy" else remote.put


@pytest.mark.also_on_cluster
@pytest.mark.parametrize("f", PROGRAMS)
def test_each_program_gives_what_python_does(f, put):
    x, want = put(X), f(plain, X.copy())
    assert_trees_close(f(ndwire, x), want)
    assert_trees_close(ndwire.program(lambda x: f(ndwire, x))(x), want)
    assert_trees_close(x, X)


@pytest.mark.also_on_cluster
@pytest.mark.parametrize("f", PROGRAMS)
def test_each_program_runs_as_a_job(f, remote):
    items = [X, X[::-1] / 2, X + 0.25]
    results = remote.jobs.submit(lambda x: f(ndwire, x), items).results()
    for x, result in zip(items, results, strict=True):
        assert_trees_close(result.value, f(plain, x.copy()))


def test_results_have_the_type_of_the_arguments(remote):
    for x, kind in [(rnp.ones(3), rnp.ndarray), (remote.put(np.ones(3)), ndwire.RemoteArray)]:
        carry, ys = ndwire.scan(lambda c, x: (c + x, x), np.zeros(3), x)
        found = ndwire.fori_loop(0, 2, lambda i, x: x + 1, x), ndwire.cond(True, abs, abs, x)
        assert {type(each) for each in (carry, ys, *found)} == {kind}
    x = rnp.arange(3.0)
    assert isinstance(ndwire.fori_loop(0, 3, lambda i, total: total + x[i], 0), np.float64)


def test_local_arrays_and_numbers_are_enough():
    got = ndwire.fori_loop(np.int32(1), np.array(4), lambda i, c: c * i + np.ones(2), np.ones(2))
    assert got.tolist() == [16, 16]
    assert ndwire.while_loop(lambda n: n < 100, lambda n: n * 3, 1).item() == 243
    assert ndwire.cond(0, lambda: 1, lambda: 2.5).item() == 2.5


def test_the_session_is_that_of_an_array_that_is_closed_over(server):
    with ndwire.connect(server.address) as other, ndwire.connect(server.address):
        arrays = {"x": other.put(X)}
        total = ndwire.fori_loop(0, 6, lambda i, total: total + arrays["x"][i], 0.0)
        assert total.item() == pytest.approx(X.sum())


def test_bounds_may_be_remote_negative_or_empty(put):
    def total(lower, upper):
        return float(ndwire.fori_loop(lower, upper, lambda i, s: s + x[i], 0.5))

    x = put(X)
    assert total(put(1), put(np.uint8(4))) == pytest.approx(0.5 + X[1:4].sum())
    assert total(-3, -1) == pytest.approx(0.5 + X[-3:-1].sum())
    assert total(4, 2) == total(100, 100) == 0.5


def test_a_scan_may_have_no_xs_no_ys_no_carry_or_no_turns(put):
    carry, ys = ndwire.scan(lambda c, x: (c * 2, (x, c, 7)), put(1), length=3, reverse=True)
    assert_trees_close((carry, ys), (8, (None, np.array([4, 2, 1]), np.array([7, 7, 7]))))
    assert_trees_close(ndwire.scan(lambda c, x: (c, -x), None, put(X)), (None, -X))
    assert ndwire.scan(lambda c, x: ((), None), (), put(X)) == ((), None)
    empty = ndwire.scan(lambda c, x: (c + x, x[:1]), put(np.ones(2)), put(np.ones((0, 2))))
    assert_trees_close(empty, (np.ones(2), np.ones((0, 1))))


def test_a_carry_may_be_a_dataclass_or_a_dict_that_is_changed_or_reordered(put):
    @dataclass
    class State:
        x: object
        name: str
        steps: int = 0

    def advance(i, state):
        state.x, state.steps = state.x + 1, state.steps + 1
        return state

    state = ndwire.fori_loop(0, 3, advance, State(put(X), "run"))
    assert (state.name, int(state.steps)) == ("run", 3)
    assert_trees_close(state.x, X + 3)
    got = ndwire.fori_loop(0, 3, lambda i, c: {"b": c["a"], "a": c["b"] + 1}, {"a": 0, "b": put(5)})
    assert_trees_close(got, {"a": 7, "b": 1})


def test_a_number_in_the_carry_settles_its_dtype(put):
    x = put(X.astype("f4"))
    assert ndwire.fori_loop(0, 6, lambda i, s: s + x[i], 0).dtype == "f4"
    assert ndwire.fori_loop(0, 2, lambda i, s: s + 0.5, 0).item() == 1
    assert ndwire.fori_loop(0, 2, lambda i, s: 3, x[0]).dtype == "f4"
    y, rate, n = ndwire.fori_loop(0, 3, lambda i, c: (c[0] * c[1] + i, c[1] / 2, i), (x, 1, 0))
    assert (y.dtype, rate.item(), n.item()) == ("f4", 0.125, 2)
    # Each of these settles only after the one before it has.
    chain = ndwire.fori_loop(0, 3, lambda i, c: (x[i], c[0], c[1]), (0, 0, 0))
    assert_trees_close(chain, tuple(X.astype("f4")[2::-1]))
    assert ndwire.cond(x[0] > 9, lambda: x[0], lambda: 1).dtype == "f4"


def test_the_counter_gives_views_in_ndwire_numpy():
    def body(i, a):
        row = a[i]
        row[1:] += a[i - 1, :-1]
        a.T[i][0] = i
        row.view("i8")[2] //= 2
        return a

    a = np.arange(16.0).reshape(4, 4)
    for start in (a, np.asfortranarray(a)):
        want = plain.fori_loop(0, 4, body, start.copy("K"))
        assert_trees_close(ndwire.fori_loop(0, 4, body, rnp.array(start, order="K")), want)


def test_parts_of_the_carry_that_are_one_array_are_written_separately(put):
    def body(i, carry):
        a, b, c, d, e = carry
        a[i] += 1
        b[i] += 10
        c[i] += 100
        d[i] += 1000
        e[i] += 5
        return (a + b + c + d + e).copy(), (a * 2).copy(), (a * 2).copy(), x.copy(), a[::-1].copy()

    def aliasing(i, carry):
        total, double, _, _, flipped = body(i, carry)
        return total, double, double, x, flipped

    x = X
    want = plain.fori_loop(0, 4, body, tuple(X.copy() for _ in range(5)))
    x = put(X)
    for f in (body, aliasing):
        assert_trees_close(ndwire.fori_loop(0, 4, f, (x,) * 5), want)
    assert_trees_close(x, X)


def test_only_the_branch_that_is_taken_runs(put):
    x = put(X)

    def body(i, total):
        return total + ndwire.cond(i < 6, lambda: x[i], lambda: 0.0)

    assert float(ndwire.fori_loop(0, 9, body, 0.0)) == pytest.approx(X.sum())


@pytest.mark.parametrize("index", [3, 50])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: rnp.ones(n, int).sum(),
        lambda n: rnp.array([n], "u8")[0],
        lambda n: rnp.array(n),
        lambda n: rnp.array([0, n]),
    ],
)
def test_a_branch_guards_an_index_that_it_closes_over(make, index):
    x, k = rnp.array(X), make(index)

    def cleared(y):
        y[k] = 0
        return y.sum() + x[k].sum() + rnp.take(x, k).sum()

    got = ndwire.cond(k.max() < len(X), cleared, lambda y: -1.0, x)
    assert float(got) == pytest.approx(X.sum() + X[np.asarray(k)].sum() if index == 3 else -1)
    if index == 50:
        with pytest.raises(ndwire.InvalidArgument, match="50 is out of range"):
            float(ndwire.cond(True, cleared, lambda y: -1.0, x))


def test_a_program_is_traced_again_after_a_write_to_what_a_body_reads():
    x = rnp.ones(3)
    total = ndwire.program(lambda s: ndwire.fori_loop(0, 3, lambda i, s: s + x[i], s))
    assert total(rnp.zeros(())) == 3
    x[1] = 5
    assert total(rnp.zeros(())) == 7


def test_the_same_loop_with_other_numbers_is_one_round_trip_and_no_new_graph(remote, monkeypatch):
    def solve(count, rate, limit):
        def inner(y):
            return ndwire.fori_loop(0, count, lambda i, y: y * rate, y)

        return ndwire.while_loop(lambda y: y.max() > limit, inner, x).numpy()

    x = remote.put(X).wait()
    solve(2, 0.5, 0.1)
    defined, add = [], CommandStream.add

    def spy(self, command, *args, **kwargs):
        defined.append(getattr(command, "define", None) and command.HasField("define"))
        return add(self, command, *args, **kwargs)

    monkeypatch.setattr(CommandStream, "add", spy)
    before = remote.stats().round_trips
    assert_trees_close(solve(3, 0.25, 1e-3), X / 4**6)
    assert remote.stats().round_trips == before + 1
    assert defined
    assert not any(defined)


def test_an_index_out_of_range_names_its_line_and_spares_other_work(put):
    def body(i, a):
        a[i + 1] = a[i]
        return a

    x = put(X)
    failed, fine = ndwire.fori_loop(0, 6, body, x), x + 1
    line = body.__code__.co_firstlineno + 1
    with pytest.raises(ndwire.InvalidArgument, match=f"flow.py:{line}: .*index 6 is out of range"):
        failed.numpy()
    assert_trees_close((fine, x), (X + 1, X))


def write(x):
    x[0] = 1


MISUSES = {
    r"carry\[1\] starts as float64\[6\], but a turn makes it float64\[5\]": lambda x: (
        ndwire.fori_loop(0, 2, lambda i, c: (c[0], c[1][1:]), (0, x))
    ),
    r"carry\['a'\] starts as float64\[6\], but a turn makes it bool\[6\]": lambda x: (
        ndwire.while_loop(lambda c: True, lambda c: {"a": c["a"] > 0}, {"a": x})
    ),
    r"starts as \(\*, \*\), but a turn makes it \(\*,\)": lambda x: ndwire.fori_loop(
        0, 2, lambda i, c: c[:1], (x, x)
    ),
    r"starts as \*, but a turn makes it None": lambda x: ndwire.fori_loop(
        0, 2, lambda i, c: write(c), x
    ),
    "cannot write to an array that it closes over": lambda x: ndwire.cond(
        1, lambda: write(x), tuple
    ),
    "cannot be read while a loop": lambda x: ndwire.fori_loop(0, 2, lambda i, c: c if i else -c, x),
    "upper must be an integer": lambda x: ndwire.fori_loop(0, 2.0, max, x),
    "lower must be an integer": lambda x: ndwire.fori_loop(None, 2, max, x),
    "where a function is needed": lambda x: ndwire.while_loop(True, abs, x),
    r"cond must return a 0-d bool, not bool\[6\]": lambda x: ndwire.while_loop(
        lambda c: c > 0, abs, x
    ),
    "could never end": lambda x: ndwire.while_loop(lambda c: x[0] > 0, tuple, ()),
    "must return a pair": lambda x: ndwire.scan(lambda c, x: c, x, x),
    r"length gives 2, and xs\[0\] gives 6": lambda x: ndwire.scan(max, 0, [x], length=2),
    "no axis to scan": lambda x: ndwire.scan(max, 0, x[0]),
    "needs xs or length": lambda x: ndwire.scan(max, x),
    "length must be an integer": lambda x: ndwire.scan(max, x, length=-1),
    "pred must be a number or a 0-d array": lambda x: ndwire.cond(x > 0, abs, abs, x),
    r"if_true returns \*, but if_false returns \[\*\]": lambda x: ndwire.cond(
        1, abs, lambda x: [x], x
    ),
    r"float64\[6\] from if_true, but float64\[\] from": lambda x: ndwire.cond(
        1, abs, lambda x: x[0], x
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_explained(message, put):
    with pytest.raises(ndwire.InvalidArgument, match=rf"test_control_flow.py:\d+: .*{message}"):
        MISUSES[message](put(X))


def test_a_value_cannot_leave_a_body_except_as_its_result(put):
    leaked = []
    ndwire.fori_loop(0, 1, lambda i, x: leaked.append(x + 1) or x, put(X))
    with pytest.raises(ndwire.InvalidArgument, match="no value outside it"):
        leaked[0] + 1
