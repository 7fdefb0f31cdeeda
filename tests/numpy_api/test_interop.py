"""Our arrays and scalars in code that was written for NumPy's own."""

import statistics

import numpy
import pandas
import pytest
import scipy.sparse
import scipy.special

import ndwire
import ndwire.numpy as np


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [numpy.matrix, scipy.sparse.csr_matrix, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    "source", ["m * a", "a * m", "m + a", "a - m", "m / a", "m * a.sum()", "m == a", "a < m"]
)
def test_a_matrix_keeps_the_meaning_of_its_operators(kind, source):
    m, a = kind(numpy.array([[1.0, 2], [3, 4]])), numpy.array([[1.0, 5], [2, 7]])
    ours, theirs = (eval(source, {"m": m, "a": x}) for x in (np.asarray(a), a))
    assert type(ours) is type(theirs)
    assert (scipy.sparse.csr_array(ours) != scipy.sparse.csr_array(theirs)).nnz == 0


@pytest.mark.parametrize("source", ["df[k]", "df.loc[k]", "df.iloc[k]", "df.x[k]", "df.index[k]"])
@pytest.mark.filterwarnings("ignore:Treating an array-like")
def test_pandas_takes_a_mask(source):
    df, k = pandas.DataFrame({"x": [5, 6, 7]}), numpy.array([False, True, True])
    ours, theirs = (eval(source, {"df": df, "k": x}) for x in (np.asarray(k), k))
    assert ours.equals(theirs)


@pytest.mark.filterwarnings("ignore:Treating an array-like")
def test_pandas_writes_through_a_mask():
    df = pandas.DataFrame({"x": [5, 6, 7]})
    df.loc[np.arange(3) > 0, "x"] = 0
    assert df.x.tolist() == [5, 0, 0]


def test_bytes_are_those_of_the_memory():
    assert bytes(np.arange(3)) == bytes(numpy.arange(3))


def test_statistics_takes_scalars():
    a = np.array([1.0, 2.5])
    assert statistics.mean([a.min(), a.max()]) == 1.75


def test_another_librarys_ufunc_is_not_called_numpys():
    with pytest.warns(ndwire.FallbackWarning, match=r": (scipy\S*)?struve does not run"):
        scipy.special.struve(0, np.ones(2))


@pytest.mark.parametrize("name", ["assert_allclose", "assert_array_equal"])
def test_an_assertion_downloads_only_to_report_a_failure(name, downloads):
    check, a = getattr(np.testing, name), np.sqrt(np.arange(-1.0, 30_000))
    check(a, a + 0)
    assert sum(downloads) == 1
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check(a, a + 1)
