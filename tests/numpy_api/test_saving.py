"""Files, buffers, `testing`, and the submodules that stay NumPy's."""

import importlib

import pytest

import ndwire
import ndwire.numpy as np
from support.numpy_cases import cases, check


@cases("""
np.save("x", a.T); x = np.load("x.npy"); x, x.strides
np.save("x", a[0, 0]); numpy.save("y", z); np.load("x.npy"), np.load("y.npy")
np.save("x", [v, v]); numpy.load("x.npy").tolist()
np.save("x", np.array(["a", "bc"])); np.load("x.npy")
np.save("x", {"a": a}); np.load("x.npy", allow_pickle=True).item()["a"].tolist()
np.save("x", a); x = np.load("x.npy", mmap_mode="r+"); x[0] = 7; x.flush(); np.load("x.npy")
np.savez("x", a, m, last=z); x = np.load("x.npz"); y = x.files, x["last"], list(x.values()), x.get("arr_1"); x.close(); y
np.savez_compressed("x", i=i); x = np.load("x.npz"); y = dict(x)["i"]; x.close(); y
np.load("absent.npy")
np.savetxt("x", a, delimiter=",", header="h"); np.loadtxt("x", delimiter=","), np.genfromtxt("x", delimiter=",")
np.savetxt("x", i, "%d"); x, y = np.loadtxt("x", int, usecols=k[:2], unpack=True); x, y
np.genfromtxt(["1,", "3,4"], delimiter=","), np.genfromtxt(["p q", "1 2"], names=True)
i.tofile("x"); np.fromfile("x", int), np.fromfile("x", int, k[0], offset=8)
import io; np.fromregex(io.StringIO("1 22"), "[0-9]+", [("n", int)])
np.fromstring("1 2", sep=" "), np.fromiter(range(4), float), np.fromiter((x * x for x in v), "f", 3)
x = np.frombuffer(a.tobytes(), offset=8); x, x.flags.writeable
x = bytearray(2); np.frombuffer(x, "u1")[0] = 7; x
""")
def test_files_and_buffers(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(source)


@cases("""
np.testing.assert_allclose(a + 1e-9, a, atol=1e-8), np.testing.assert_array_equal(n, y := n.copy(), strict=True)
np.testing.assert_allclose(a + 1, desired=a)
np.testing.assert_equal({"x": [a, v[0]]}, {"x": [a + 0, v[0]]}), np.testing.assert_almost_equal(z, z)
np.testing.assert_equal({"x": a}, {"x": -a})
np.testing.assert_array_less(a, a + 1), np.testing.assert_approx_equal(v[0], v[0]), np.testing.assert_(v[0] < 9)
np.testing.assert_array_almost_equal(f, a)
np.testing.assert_raises(ValueError, np.add, a, v)
numpy.testing.assert_allclose(a, a + 0), numpy.testing.assert_array_equal(i, i + 0)
""")
def test_assertions(source):
    check(source)


@pytest.mark.parametrize(
    "name", ["ma", "char", "rec", "strings", "typing", "exceptions", "ma.core", "lib.recfunctions"]
)
def test_other_submodules_are_numpys(name):
    theirs = importlib.import_module(f"numpy.{name}")
    assert importlib.import_module(f"ndwire.numpy.{name}") is theirs
    assert theirs.__spec__.name == f"numpy.{name}"
    assert "." in name or getattr(np, name) is theirs


def test_a_submodule_that_numpy_lacks_is_not_found():
    with pytest.raises(ModuleNotFoundError, match=r"ndwire\.numpy\.absent"):
        importlib.import_module("ndwire.numpy.absent")


def test_masked_arrays_and_records_take_remote_arrays():
    with ndwire.strict():
        a = np.arange(4.0) * 2
        assert np.ma.masked_array(a, a > 3).mean() == 1
        assert np.rec.fromarrays([a, a + 1], names="x,y").y.tolist() == [1, 3, 5, 7]
