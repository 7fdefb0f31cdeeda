"""Other people's libraries give NumPy's results on `ndwire.numpy` arrays."""

import os
import subprocess
import sys

import einops
import numpy
import opt_einsum
import pytest
import xarray

import ndwire
import ndwire.numpy as np
from support.numpy_cases import assert_same_outcome, cases
from support.servers import SCRIPTS

DATA = numpy.random.default_rng(0).normal(size=(4, 10, 6))
GAPS = numpy.where(DATA > 1.5, numpy.nan, DATA)


def evaluate(source, np):
    """Evaluates an expression of the array `t`, or of `x`, which is labelled and has gaps."""
    # The client does not know the elements of a computed array.
    t, gaps = np.asarray(DATA) * 2, np.asarray(GAPS) * 2
    x = xarray.DataArray(gaps, {"time": numpy.arange(10)}, ("site", "time", "level"))
    libraries = {module.__name__: module for module in (einops, opt_einsum, xarray)}
    found = eval(source, libraries | {"t": t, "x": x})
    found = found.data if isinstance(found, xarray.DataArray) else found
    return found if found.ndim else found[()]


@cases("""
x.sum()
x.sum("time", min_count=10)
x.sum("time", skipna=False)
x.prod("site")
x.mean(["site", "level"])
x.std("time", ddof=1)
x.var("time")
x.min("time")
x.max()
x.median("time")
x.count("time")
(x > 0).any("site")
(x > 0).all("site")
x.cumsum("time")
x.cumprod("site")
x.fillna(0).argmax("time", skipna=False)
x.rolling(time=3).mean()
x.rolling(time=3, center=True, min_periods=1).sum()
x.rolling(time=4, min_periods=2).std()
x.rolling(time=2, level=3).max()
x.rolling(time=3).median()
x.rolling(time=3).construct("window")
x.quantile(0.3)
x.quantile([0.1, 0.9], "time")
x.quantile([0.1, 0.9], ["time", "site"], method="nearest", skipna=False)
x.coarsen(time=2).mean()
(x - x.mean("time")).sel(time=slice(2, 7)).transpose("level", ...).diff("time")
xarray.concat([x.shift(time=1), x.where(x > 0)], "site")
einops.rearrange(t, "a (b c) d -> (d b) a c", c=2)
einops.rearrange([t, t], "n a b c -> a (n b) c 1")
einops.reduce(t, "a (b c) d -> d b", "max", c=5)
einops.repeat(t, "a b c -> a (b 2) c n", n=3)
opt_einsum.contract("abc,dbe,dfc->aef", t, t, t)
opt_einsum.contract("abc,abc,abd->ad", t, t, t, optimize="optimal")
opt_einsum.contract("ab,cb,cd->da", t[0], t[1], t[2])
""")
def test_a_library_computes_on_the_server(source, downloads):
    with ndwire.strict():
        got = evaluate(source, np)
    # xarray makes a local array of any scalar, so it fetches the one number of a full reduction.
    assert downloads in ([], [1]) if got.ndim == 0 else downloads == []
    assert_same_outcome(got, evaluate(source, numpy), remote=got.ndim > 0)


@pytest.mark.parametrize("modules", ["einops, ndwire.numpy", "ndwire.numpy, einops"])
def test_einops_knows_our_arrays_whichever_is_imported_first(server, modules):
    program = f"import {modules}; print(einops.rearrange(ndwire.numpy.eye(2), 'a b -> (a b)'))"
    env = {**os.environ, "NDWIRE_ADDRESS": server.address}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert printed == "[1. 0. 0. 1.]\n"


@pytest.mark.parametrize(
    "names", [["GaussianMixture"], pytest.param([], marks=pytest.mark.slow)], ids=["one", "all"]
)
@pytest.mark.slow
def test_scikit_learns_estimators_match_numpy(server, names):
    result = subprocess.run(
        [sys.executable, SCRIPTS / "estimators.py", *names],
        capture_output=True,
        text=True,
        env={**os.environ, "SCIPY_ARRAY_API": "1", "NDWIRE_ADDRESS": server.address},
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("GaussianMixture matches") == 4
    assert names or result.stdout.count("matches") >= 20
