"""One row or more per op. `test_op_table.py` runs each through every generic test."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numerics import COMPLEXES, DTYPES, REALS


class Row(NamedTuple):
    op: str
    shapes: list
    reference: Callable
    """NumPy's way to the first output."""
    attrs: dict = {}  # noqa: RUF012
    dtypes: list = DTYPES
    constant: tuple = ()
    """The positions of inputs that have no gradient."""


def _rank(x):
    return np.linalg.matrix_rank(x if x.dtype.kind in "fc" else x.astype(float)).astype(np.int64)


def _normalised(weight, u, v):
    return weight / (u @ np.moveaxis(weight, 1, 0).reshape(len(u), -1) @ v)


NUMBERS = DTYPES[1:]
INEXACT = [*REALS, *COMPLEXES]
PAIR = [(2, 1, 3), (4, 1)]

TABLE = [
    Row("add", PAIR, np.add),
    Row("subtract", PAIR, np.subtract, dtypes=NUMBERS),
    Row("multiply", PAIR, np.multiply),
    Row("multiply", [(), (0, 2)], np.multiply),
    Row("divide", PAIR, np.divide),
    Row("negative", [(2, 3)], np.negative, dtypes=NUMBERS),
    Row("conj", [(2, 3)], lambda x: x.conj()),
    Row("real", [(2, 3)], np.real),
    Row("astype", [(2, 3)], lambda x: x.astype("complex128"), {"dtype": "complex128"}),
    Row("sum", [(2, 3, 4)], np.sum),
    Row("sum", [(2, 3, 4)], lambda x: x.sum((0, 2)), {"axis": [0, -1]}),
    Row("sum", [(2, 0)], lambda x: x.sum(1, keepdims=True), {"axis": 1, "keepdims": True}),
    Row("sum", [(2, 3)], lambda x: x.sum(()), {"axis": []}),
    Row("permute_dims", [(2, 3, 4)], lambda x: x.transpose(1, 2, 0), {"axes": [1, -1, 0]}),
    Row("reshape", [(2, 3, 4)], lambda x: x.reshape(2, 6, 2), {"shape": [0, -1, 2]}),
    Row("expand_as", [(3, 1), (2, 3, 4)], lambda x, t: np.broadcast_to(x, t.shape), constant=(1,)),
    Row("stop_gradient", [(2, 3)], lambda x: x, constant=(0,)),
    Row("matmul", [(2, 1, 3, 4), (3, 4, 2)], np.matmul),
    Row("matmul", [(2, 3, 4), (4,)], np.matmul),
    Row(
        "matmul",
        [(2, 4, 3), (5, 4)],
        lambda x, y: -0.5 * x.mT @ y.T,
        {"transpose_x": True, "transpose_y": True, "alpha": -0.5},
        INEXACT,
    ),
    Row("matrix_rank", [(2, 4, 3)], _rank, constant=(0,)),
    Row(
        "spectral_norm",
        [(2, 3, 2), (3,), (4,)],
        _normalised,
        {"dim": 1, "power_iters": 0},
        REALS,
        constant=(1, 2),
    ),
]
