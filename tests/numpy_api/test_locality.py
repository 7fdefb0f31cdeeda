"""What stays on the server, what leaves it, and what is said about that."""

import os
import pickle
import socket
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy
import pytest
import scipy.special

import ndwire
import ndwire.numpy as np
from ndwire._arrays.session import Session


@pytest.fixture
def fetched(monkeypatch):
    """The elements that each round trip has brought."""
    counts, fetch = [], Session._fetch

    def counting(self, values, wait_only, deadline):
        counts.append(0 if wait_only else sum(value.spec.size for value in values))
        return fetch(self, values, wait_only, deadline)

    monkeypatch.setattr(Session, "_fetch", counting)
    return counts


@contextmanager
def silent():
    with warnings.catch_warnings(action="error"):
        yield


def test_plain_numpy_functions_stay_on_the_server(fetched):
    a = np.arange(6.0).reshape(2, 3)
    with silent():
        found = [numpy.exp(a), numpy.sum(a, 0), numpy.ones(3) + a, numpy.add.outer(a, a)]
    assert {type(x) for x in found} == {np.ndarray}
    assert not fetched


def test_what_we_lack_warns_once_with_its_name_and_line():
    a = np.arange(3.0) + 1
    with pytest.warns(ndwire.FallbackWarning) as caught:
        b, line = scipy.special.struve(1, a), sys._getframe().f_lineno
    (warning,) = caught
    assert f"test_locality.py:{line}: " in str(warning.message)
    assert "struve" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert type(b) is np.ndarray
    assert b.tolist() == scipy.special.struve(1, [1, 2, 3]).tolist()


def test_strict_refuses_before_any_download(fetched):
    with ndwire.strict(), pytest.raises(ndwire.FallbackWarning, match="strict"):
        scipy.special.struve(1, np.arange(3.0))
    assert not fetched


def test_strings_dates_and_records_stay_local():
    with ndwire.strict():
        found = [
            np.sort(np.array(["b", "a"])),
            np.arange("2026-01", "2026-03", dtype="datetime64[M]"),
            np.zeros(2, [("x", float)]),
            np.arange(2).astype(str),
        ]
    assert {type(x) for x in found} == {numpy.ndarray}
    assert all(isinstance(x, np.ndarray) for x in found)


@pytest.mark.parametrize("read", [list, max, sum, lambda x: [float(x[i]) for i in range(len(x))]])
def test_reading_every_element_takes_a_few_round_trips(read, fetched):
    assert read(np.arange(2000.0) * 2) == read(numpy.arange(2000.0) * 2)
    assert len(fetched) <= 4


@pytest.mark.parametrize("show", [repr, str])
def test_printing_fetches_only_what_it_shows(show, fetched):
    assert show(np.arange(1e6).reshape(1000, -1).T) == show(numpy.arange(1e6).reshape(1000, -1).T)
    assert sum(fetched) < 100


def test_a_local_array_changes_in_place():
    local = same = numpy.ones(3)
    local += np.arange(3.0)
    assert local is same
    assert same.tolist() == [1, 2, 3]


def test_scalars_are_immutable():
    t, history = np.arange(3.0).sum(), []
    for _ in range(3):
        t += 0.5
        history.append(t)
    assert history == [3.5, 4, 4.5]


def test_pickle_keeps_arrays_and_scalars():
    a = np.arange(6).reshape(2, 3).T
    b, total = pickle.loads(pickle.dumps((a, a.sum())))
    assert type(b) is np.ndarray
    assert (b.tolist(), b.strides, total) == (a.tolist(), a.strides, 15)


def test_threads_fill_parts_of_one_array():
    a = np.zeros((8, 50))

    def fill(i):
        for j in range(50):
            a[i, j:] += np.ones(50 - j) * i

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(8)))
    assert a.tolist() == numpy.outer(range(8), range(1, 51)).tolist()


@pytest.mark.parametrize(
    "compute", [lambda a: 1 / a, lambda a: np.log(a - 1), lambda a: 1 // a.astype(int)]
)
def test_errstate_raises(compute):
    with np.errstate(all="raise"):
        assert compute(np.arange(2.0, 4.0)).wait().shape == (2,)
        with pytest.raises(FloatingPointError):
            compute(np.arange(3.0))


def run_script(address):
    script = "import ndwire.numpy as np; print(np.arange(4).sum())"
    environment = os.environ | {"NDWIRE_ADDRESS": address}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_script_finds_its_server_by_the_environment(server):
    assert run_script(server.address).stdout == "6\n"


def test_with_no_server_it_says_how_to_start_one():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "run `ndwire serve`" in run_script(f"127.0.0.1:{closed.getsockname()[1]}").stderr


def test_a_lost_write_into_a_remote_arrays_slice_warns(remote):
    def normalise(a):
        for row in a:
            row /= row.sum()

    with pytest.warns(UserWarning, match="ndwire.numpy") as caught:
        normalise(remote.put(numpy.ones((2, 2))))
    assert {each.filename for each in caught} == {__file__}
    with pytest.warns(UserWarning, match="changed nothing"):
        remote.put(numpy.ones((2, 2)))[0][1] = 5


def test_a_write_into_a_slice_that_is_used_does_not(remote):
    def use(a):
        a[0] += 1
        row = a[1]
        row *= 2
        row[0] = 0
        return row.tolist()

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert use(remote.put(numpy.ones((2, 2)))) == [0, 2]
    assert not caught
