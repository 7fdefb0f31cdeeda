"""Builds of SciPy whose LAPACK takes other integers."""

import numpy as np
import pytest

from ndwire_server.backends.cpu import fortran, lapack
from support.numerics import COMPLEXES, assert_same, sample
from support.scripts.other_lapack import ILP64
from support.servers import SCRIPTS

PROGRAM = SCRIPTS / "other_lapack.py"
needs_ilp64 = pytest.mark.skipif(not ILP64, reason="this NumPy brings no 64-bit OpenBLAS")


def test_the_installed_scipy_is_recognised():
    assert fortran.MAX_COUNT >= 2**31 - 1


@pytest.mark.parametrize("name", ["slogdet", "solve"])
def test_a_huge_matrix_with_a_small_result_is_not_left_to_numpy(name):
    """NumPy would keep the GIL for minutes. Such a matrix takes 3 GB, so only its shape is used."""
    assert lapack.can_factor(name, (20_000, 20_000))


@pytest.mark.parametrize("build", [pytest.param("ilp64", marks=needs_ilp64), "unknown"])
def test_solvers_work_with_another_build(serve, build):
    server = serve(program=PROGRAM, env={"OTHER_LAPACK": build})
    assert ("unknown signatures" in server.log) == (build == "unknown")
    call, rng = server.client.call, np.random.default_rng(0)
    for dtype in ("float64", "complex128"):
        x = sample(rng, (80, 80), dtype)
        gram = x @ x.conj().T + np.eye(80)
        for op in ("inv", "svdvals", "eigvalsh", "cholesky"):
            assert_same(call(op, gram), getattr(np.linalg, op)(gram), ulps=1e4)
        for op, index in (("slogdet", 0), ("slogdet", 1), ("qr", 0), ("svd", 1), ("eigh", 0)):
            assert_same(call(op, x)[index], getattr(np.linalg, op)(x)[index], ulps=1e4)
        assert (call("matrix_rank", x), call("matrix_rank", x[:, :70] @ x[:70])) == (80, 70)
    for dtype in ("float32", "float64", *COMPLEXES):
        matrix, vector = sample(rng, (1100, 1000), dtype), sample(rng, 1000, dtype)
        assert_same(call("matmul", matrix, vector), matrix @ vector, ulps=64)
