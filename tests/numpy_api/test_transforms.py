"""`program`, `grad`, jobs and the rest of the SDK, on arrays of `ndwire.numpy`."""

import numpy
import pytest

import ndwire
import ndwire.numpy as np

A = numpy.arange(1.0, 7.0).reshape(2, 3)


def normalise(a, scale):
    for row in a:
        row /= row.sum()
    a.T[0] *= scale
    return a[1], a.max()


def test_a_program_writes_through_its_arguments_views():
    calls = []
    program = ndwire.program(lambda a, scale: (calls.append(1), normalise(a, scale))[1])
    local, remote = numpy.tile(A, (2, 1)), np.tile(A, (2, 1))
    for scale in (2.0, 3.0):
        want, got = normalise(local[1:3], scale), program(remote[1:3], scale)
        assert [type(x) is np.ndarray for x in got] == [True, False]
        assert isinstance(got[1], float)
        for x, y in zip((*got, remote), (*want, local), strict=True):
            numpy.testing.assert_allclose(numpy.asarray(x), y)
    assert len(calls) == 1


def shift(target, source):
    target += 1
    return source * 2


def test_a_program_sees_that_its_arguments_overlap():
    local, remote = A.copy(), np.array(A)
    want = shift(local[0], local[:, 0])
    assert ndwire.program(shift)(remote[0], remote[:, 0]).tolist() == want.tolist()
    assert remote.tolist() == local.tolist()


def test_a_program_sees_a_write_to_an_array_that_it_closes_over():
    w = np.array(A)
    row = w[0]
    program = ndwire.program(lambda x: x * row + w[1, 1])
    assert program(np.ones(3)).tolist() == [6, 7, 8]
    w += 1
    assert program(np.ones(3)).tolist() == [8, 9, 10]


def test_a_program_cannot_write_to_an_array_that_it_closes_over():
    w = np.array(A)
    with pytest.raises(ndwire.InvalidArgument, match="pass this array in"):
        ndwire.program(lambda x: w.__iadd__(x))(np.ones(3))
    assert w.tolist() == A.tolist()


def test_a_program_updates_an_objects_arrays():
    class Model:
        def __init__(self):
            self.weights = np.array(A)
            self.first = self.weights[0]

        @ndwire.program
        def step(self, rate):
            self.first -= rate

    model = Model()
    for _ in range(2):
        model.step(0.5)
    assert model.weights.tolist() == [[0, 1, 2], [4, 5, 6]]


def test_a_traced_integer_indexes_at_run_time():
    calls = []

    @ndwire.program
    def clear(a, i):
        calls.append(1)
        a[i] = 0

    a = np.array(A)
    for i in (0, -1):
        clear(a, np.int64(i))
    assert (a.tolist(), len(calls)) == ([[0] * 3] * 2, 1)


def loss(w):
    w = w.copy()
    w[0] *= w[1]
    return np.sum(np.sin(w.T[::2]))


@pytest.mark.parametrize("wrap", [lambda f: f, ndwire.program])
@pytest.mark.parametrize("convert", [np.array, numpy.array])
def test_gradients_flow_through_views_and_writes(wrap, convert):
    gradient = wrap(ndwire.grad(loss))(convert(A))
    want = numpy.array([A[1] * numpy.cos(A[0] * A[1]), A[0] * numpy.cos(A[0] * A[1])])
    want[1] += numpy.cos(A[1])
    want[:, 1] = 0
    assert type(gradient) is np.ndarray
    numpy.testing.assert_allclose(gradient.numpy(), want)


def test_a_scalar_has_a_gradient():
    assert ndwire.grad(lambda t: np.exp(t) * t)(np.zeros(2).sum()) == 1
    assert ndwire.grad(lambda t: np.exp(t) * t)(0.0) == 1


def test_iterating_under_grad_keeps_the_gradient():
    assert ndwire.grad(lambda x: sum(t * t for t in x))(np.array(A[0])).tolist() == [2, 4, 6]


def centred(a, offset):
    a[0] -= np.mean(a, axis=0)
    return np.outer(a[0], offset)


def test_a_jobs_function_is_written_in_numpy(remote):
    items = [A, 2 * A]
    job = remote.jobs.submit(centred, items, shared={"offset": np.arange(2.0)})
    for got, a in zip(job.results(), items, strict=True):
        numpy.testing.assert_allclose(got.value, numpy.outer(a[0] - a.mean(0), [0, 1]))


def test_the_rest_of_the_sdk_takes_these_arrays(remote):
    a = np.array(A)
    assert remote.get(a.T).tolist() == A.T.tolist()
    assert remote.call("matrix_rank", a[:, :2]) == 2
    values, indices = ndwire.op("top_k", a, k=1)
    values[0] = 0
    assert type(indices) is np.ndarray
    assert values.tolist() == [[0], [6]]
    assert remote.put(a[1]).tolist() == A[1].tolist()


def test_a_remote_array_joins_with_no_transfer(remote):
    x = remote.put(A)
    trips = x._value.session.round_trips
    a = np.asarray(x)
    a[0] = 0
    mixed = [x + a, a + x, x @ a.T, x > a]
    assert x._value.session.round_trips == trips
    assert {type(each) for each in mixed} == {np.ndarray}
    assert x.tolist() == A.tolist()
    x += a
    assert type(x) is ndwire.RemoteArray
    assert x.tolist() == [[1, 2, 3], [8, 10, 12]]
