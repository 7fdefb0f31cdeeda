"""Creation, views, joining and indexing."""

import statistics
import zlib
from functools import partial

import numpy as np

from support.numerics import REALS
from support.op_table.row import INEXACT, Row, small

CUBE = [(2, 3, 4)]
REPEATED = np.array([[2, 0], [-1, 1]])
SLICE = {"start": [0, -1, 1], "stop": [2, -9, 4], "step": [1, -2, 2]}
WINDOW = {"shape": [2, 2, 2], "strides": [12, -8, 2]}
SEED = np.array(7)


def numpy(op, inputs, **attrs):
    return Row(op, inputs, partial(getattr(np, op), **attrs), attrs)


def replaced(key):
    def reference(x, *rest):
        x = x.astype(np.result_type(x, rest[-1]))
        x[key] = rest[-1]
        return x

    return reference


def added(x, indices, values):
    x = x.astype(np.result_type(x, values))
    for index in np.ndindex(indices.shape):
        x[:, indices[index]] += values[index]
    return x


def splitmix(state):
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def random(op, finish, stream=None, **attrs):
    """The documented generator, in Python's integers."""

    def reference(seed):
        key = splitmix((splitmix(int(seed)) + zlib.crc32((stream or op).encode())) % 2**64)
        return finish([splitmix((key + i * 0x9E3779B97F4A7C15) % 2**64) for i in range(1, 7)])

    return Row(op, [SEED], reference, attrs)


def normal(words):
    return np.array([statistics.NormalDist().inv_cdf(((w >> 12) + 0.5) / 2**52) for w in words])


ROWS = [
    Row("constant", [], lambda: np.array(2 + 1j), {"value": 2 + 1j}),
    numpy("zeros", [], shape=(2, 3)),
    numpy("ones", [], shape=(2,), dtype="int8"),
    Row("empty", [], lambda: np.zeros((0, 3)), {"shape": (0, 3)}),
    Row("zeros_like", CUBE, np.zeros_like, constant=(0,)),
    Row("ones_like", CUBE, np.ones_like, constant=(0,)),
    Row("empty_like", [(3, 0)], np.zeros_like, constant=(0,)),
    Row("full", [()], lambda x: np.full((2, 3), x), {"shape": (2, 3)}),
    Row("full_like", [(2, 3), ()], np.full_like, constant=(0,)),
    numpy("arange", [], start=7, stop=-5, step=-3),
    numpy("arange", [], start=0.5, stop=2, step=0.3),
    numpy("arange", [], start=2**64 - 3, stop=2**64 - 1, dtype="uint64"),
    Row(
        "linspace",
        [(), ()],
        lambda a, b: a + (b - a) * np.arange(5) / 4,
        {"num": 5},
        [REALS[-1], INEXACT[-1]],
    ),
    Row("eye", [], lambda: np.eye(2, 4, 1), {"n_rows": 2, "n_cols": 4, "k": 1}),
    numpy("tril", CUBE, k=-1),
    numpy("triu", CUBE),
    random("random_uniform", lambda words: np.array([(w >> 11) / 2**53 for w in words]), shape=6),
    random("random_normal", lambda words: normal(words).reshape(2, 3), shape=(2, 3)),
    random(
        "random_integers",
        lambda words: np.array([w % 9 - 4 for w in words]),
        shape=6,
        low=-4,
        high=5,
    ),
    random(
        "random_permutation",
        lambda words: np.argsort(np.array(words, "u8")),
        "random_integers",
        n=6,
    ),
    Row("permute_dims", CUBE, lambda x: x.transpose(1, 2, 0), {"axes": [1, -1, 0]}),
    Row("reshape", CUBE, lambda x: x.reshape(2, 6, 2), {"shape": [0, -1, 2]}),
    Row("expand_as", [(3, 1), (2, 3, 4)], lambda x, t: np.broadcast_to(x, t.shape), constant=(1,)),
    Row("stop_gradient", [(2, 3)], lambda x: x, constant=(0,)),
    Row("concat", [(2, 1), (2, 0), (2, 3)], lambda *parts: np.concat(parts, -1), {"axis": -1}),
    Row("stack", [(2, 3), (2, 3)], lambda *parts: np.stack(parts, 1), {"axis": 1}),
    numpy("expand_dims", [(2, 3)], axis=(0, -1)),
    numpy("squeeze", [(1, 3, 1)], axis=2),
    numpy("broadcast_to", [(3, 1)], shape=(2, 3, 4)),
    numpy("moveaxis", CUBE, source=(0, 1), destination=(-1, 0)),
    numpy("matrix_transpose", CUBE),
    numpy("flip", CUBE, axis=(0, 2)),
    numpy("roll", CUBE, shift=(1, -5), axis=(1, 2)),
    numpy("roll", CUBE, shift=7),
    Row("tile", [(2, 1, 3)], lambda x: np.tile(x, (2, 1, 3, 2)), {"repetitions": (2, 1, 3, 2)}),
    numpy("repeat", [(2, 3), np.array([2, 0, 3])], axis=1),
    numpy("repeat", [(2, 3), np.array(2)]),
    Row("slice", CUBE, lambda x: x[:, ::-2, 1::2], SLICE),
    Row("slice_put", [*CUBE, (2, 1)], replaced(np.s_[:, ::-2, 1::2]), SLICE),
    Row("as_strided", [*CUBE, np.array(9)], lambda x, offset: x[:, ::-2, 1::2], WINDOW),
    Row(
        "as_strided",
        [(5,)],
        partial(np.lib.stride_tricks.sliding_window_view, window_shape=2),
        {"shape": [4, 2], "strides": [1, 1]},
    ),
    Row(
        "strided_put",
        [*CUBE, (2, 1), np.array(9)],
        lambda x, values, offset: replaced(np.s_[:, ::-2, 1::2])(x, values),
        WINDOW,
    ),
    Row(
        "bitcast",
        CUBE,
        lambda x: x.reshape(-1).view("f8"),
        {"dtype": "float64"},
        [np.dtype("f8"), np.dtype("c16")],
    ),
    Row("copy", CUBE, np.copy),
    numpy("take", [*CUBE, REPEATED], axis=1),
    numpy("take", [*CUBE, np.array(-7, "int8")]),
    Row("take_along_axis", [(2, 3), REPEATED], partial(np.take_along_axis, axis=-1)),
    Row("index_put", [*CUBE, REPEATED, (2, 2, 4)], replaced(np.s_[:, REPEATED]), {"axis": 1}),
    Row("index_add", [*CUBE, REPEATED, (2, 2, 4)], added, {"axis": -2}, INEXACT),
    Row(
        "ravel_index",
        [REPEATED, np.array([4, -5])],
        lambda *indices: np.ravel_multi_index(indices, (3, 5), mode="wrap"),
        {"shape": (3, 5)},
    ),
    Row("flatnonzero", [REPEATED], np.flatnonzero, {"size": 3}),
    Row("nonzero", [small((2, 3, 4))], lambda x: np.array(np.nonzero(x))),
]
