"""Compiled loops give the plain path's results, on seeded random graphs."""

import os
import random
import warnings
from contextlib import suppress

import ml_dtypes
import numpy
import pytest

import ndwire
import ndwire.numpy as np
from ndwire.ops import CATALOGUE
from support.numerics import DTYPES, noting

SEEDS = int(os.environ.get("SEEDS", 40))
ELEMENTWISE = [
    op for op in CATALOGUE.values() if getattr(op, "is_elementwise", False) and not op.attributes
]
COMMON = ["add", "subtract", "multiply", "divide", "maximum", "less", "where", "negative"]
PLAIN = [dtype for dtype in DTYPES if dtype.kind in "biu" or dtype.name in ("float32", "float64")]
REAL = [dtype for dtype in DTYPES if dtype.kind != "c"]
SPECIALS = [numpy.nan, numpy.inf, -numpy.inf, 0.0, 0.5, 1e300, 1e-310, -1]
# NumPy's loops for these depend on their operands' strides, in the last bit or in a zero's sign.
INEXACT = {"pow", "atan2", "fmax", "fmin"}
# These show the sign of a computed NaN, which IEEE 754 leaves open.
OF_SIGNS = {"signbit", "copysign"}
EXACT = [op for op in ELEMENTWISE if op.name not in INEXACT | OF_SIGNS]
GPU_SEEDS = int(os.environ.get("GPU_SEEDS", 2))
# A kernel has these from its compiler's library, where the fake CuPy has NumPy's.
FUNCTIONS = {
    *("exp", "exp2", "expm1", "expit", "log", "log2", "log10", "log1p", "logaddexp", "erf"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh"),
    *("atanh", "cbrt", "hypot"),
}
EXACT_ON_GPU = [op for op in EXACT if op.name not in FUNCTIONS]


def sample(rng, shape, dtype):
    numbers = numpy.random.default_rng(rng.getrandbits(32))
    if dtype.kind in "biu":
        bits = numbers.integers(0, 2**64, shape, "u8") >> numbers.choice([0, 60, 61], shape).astype(
            "u8"
        )
        return numpy.asarray(bits % 2 if dtype.kind == "b" else bits).astype(dtype)
    x = numpy.where(
        numbers.random(shape) < 0.1, numbers.choice(SPECIALS, shape), numbers.normal(size=shape)
    )
    with numpy.errstate(all="ignore"):
        return x.astype(dtype)


class Walk:
    """Applies the same random steps to whichever client is the ambient one."""

    def __init__(self, seed, sizes, ops):
        self.ops = ops
        self.rng = rng = random.Random(seed)
        self.shape = tuple(rng.choice(each) for each in sizes)
        self.dtypes = [rng.choice(DTYPES), *rng.sample(PLAIN, 2), *rng.sample(PLAIN[-2:], 1)]
        self.arrays = [np.array(sample(rng, self.shape, dtype)) for dtype in self.dtypes]
        self.arrays += [np.array(sample(rng, self.shape[::-1], self.dtypes[-1])).T]
        self.arrays += [np.array(sample(rng, [2 * n + 1 for n in self.shape], self.dtypes[-1]))]
        self.sums = []

    def view(self, shape):
        """Takes an awkward view of some array, which broadcasts to the shape."""
        rng = self.rng
        fits = [x for x in self.arrays[::-1] if all(map(int.__ge__, x.shape, shape))]
        x, key = fits[min(rng.randrange(len(fits)), rng.randrange(len(fits)))], []
        for have, want in zip(x.shape, shape, strict=True):
            step = (
                rng.choice([1, 1, 1, 1, -1, 2, -2])
                if have >= 2 * want
                else rng.choice([1] * 7 + [-1])
            )
            span = (want - 1) * abs(step) + 1
            start = rng.randrange(have - span + 1)
            key.append(
                slice(start, start + span, step)
                if step > 0
                else slice(start + span - 1, start - 1 if start else None, step)
            )
        return x[tuple(key)]

    def operand(self, shape):
        chance = self.rng.random()
        if chance < 0.15:
            return self.rng.choice([2, 0.5, -1.5, 3, True])
        return self.view([1 if chance < 0.35 and self.rng.random() < 0.5 else n for n in shape])

    def step(self):
        rng = self.rng
        shape = (
            self.shape
            if rng.random() < 0.7
            else [rng.randint(max(n - 2, 1), n) for n in self.shape]
        )
        x, chance = self.view(shape), rng.random()
        if chance < 0.5:
            op = CATALOGUE[rng.choice(COMMON)] if rng.random() < 0.6 else rng.choice(self.ops)
            first = x > 0 if op.is_selection and x.dtype.kind != "c" else x
            self.keep(ndwire.op(op.name, first, *[self.operand(shape) for _ in op.inputs[1:]]))
        elif chance < 0.55:
            self.keep(
                ndwire.op(
                    "astype",
                    x,
                    dtype=rng.choice([d for d in PLAIN if x.dtype.kind != "f" or d.kind in "fb"]),
                )
            )
        elif chance < 0.68:
            x[...] = self.operand(shape)
        elif chance < 0.8:
            x += self.view(shape) * self.operand(shape)
        elif chance < 0.85:
            self.keep(np.roll(x, 1, rng.randrange(x.ndim)))
        else:
            axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.6)
            name = rng.choice(["sum", "mean", "max", "min", "any", "all"])
            result = ndwire.op(name, x, axis=axes, keepdims=True)
            if name in ("sum", "mean") and result.dtype.kind not in "biu":
                self.sums.append(
                    (result, ndwire.op(name, abs(x.astype(result.dtype)), axis=axes, keepdims=True))
                )
            else:
                self.keep(result)

    def keep(self, x):
        self.arrays.append(x)
        if len(self.arrays) > 9:
            del self.arrays[self.rng.randrange(6, len(self.arrays) - 1)]

    def run(self, count):
        for _ in range(count):
            try:
                self.step()
            except (TypeError, ValueError, OverflowError, ndwire.InvalidArgument):
                continue
        return [outcome(x) for x in self.arrays], [tuple(map(outcome, pair)) for pair in self.sums]


def outcome(x):
    try:
        return x.numpy()
    except ndwire.InvalidArgument as refusal:
        return refusal.reason


def walk(server, seed, sizes, count, ops):
    with ndwire.connect(server.address), warnings.catch_warnings(action="ignore"):
        return Walk(seed, sizes, ops).run(count)


def assert_same_bits(got, want):
    assert type(got) is type(want)
    if not isinstance(want, str):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        wide = [x.astype("f8") if x.dtype.kind == "V" else x for x in (got, want)]
        numpy.testing.assert_array_equal(*wide)
        if want.dtype.kind == "f":
            assert (numpy.signbit(got) == numpy.signbit(want))[want == 0].all()


def compare(compiling, plain, seed, sizes, count, ops=EXACT):
    (got, got_sums), (want, want_sums) = (
        walk(s, seed, sizes, count, ops) for s in (compiling, plain)
    )
    for pair in zip(got, want, strict=True):
        assert_same_bits(*pair)
    for (x, _), (y, scale) in zip(got_sums, want_sums, strict=True):
        if isinstance(y, str) or y.dtype not in PLAIN:
            assert_same_bits(x, y)
            continue
        with numpy.errstate(all="ignore"):
            is_close = (
                abs(x - y) <= 64 * numpy.finfo(y.dtype).eps * scale + numpy.finfo(y.dtype).tiny
            )
        assert (is_close | (x == y) | (numpy.isnan(x) & numpy.isnan(y))).all()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_small_graphs(compiling, plain, seed):
    sizes = [[1, 2, 3, 5], [1, 4, 7], [1, 3, 19, 67]][seed % 3 :]
    before = compiling.metrics()["jit_runs_total",]
    # A few graphs have nothing to compile until they are longer.
    for count in (40, 80, 160):
        compare(compiling, plain, seed, sizes, count)
        if compiling.metrics()["jit_runs_total",] > before:
            return
    pytest.fail("nothing was compiled")


@pytest.mark.parametrize("seed", range(SEEDS // 8))
def test_graphs_that_are_shared_among_cores(compiling, plain, seed):
    sizes = [[[3], [200_003]], [[701], [809]], [[100_003], [5]], [[2], [301], [703]]][seed % 4]
    compare(compiling, plain, seed, sizes, 25)


@pytest.mark.parametrize("seed", range(GPU_SEEDS))
def test_graphs_on_a_gpu(gpus, seed):
    sizes = [[1, 2, 3, 5], [1, 4, 7], [3, 19, 67, 2100]][seed % 3 :]
    before = gpus[0].metrics()["jit_runs_total",]
    for count in (25, 80, 160):
        compare(*gpus, seed, sizes, count, EXACT_ON_GPU)
        if gpus[0].metrics()["jit_runs_total",] > before:
            return
    pytest.fail("nothing was compiled")


def every_op(server, dtype):
    rng, found = random.Random(0), {}
    x, y = (server.client.put(sample(rng, (1031,), numpy.dtype(dtype))) for _ in range(2))
    for op in ELEMENTWISE:
        with suppress(ndwire.InvalidArgument):
            operands = [x > y] * op.is_selection + [x, y]
            found[op.name] = ndwire.op(op.name, *operands[: len(op.inputs)])
    return {name: outcome(result) for name, result in found.items()}


@pytest.mark.parametrize("dtype", REAL if GPU_SEEDS > 2 else ["int8", "float32"], ids=str)
@pytest.mark.slow
def test_every_elementwise_op_on_a_gpu(gpus, dtype):
    got, want = (every_op(server, dtype) for server in gpus)
    assert len(want) > 40
    for name in want:
        with noting(name):
            if name in FUNCTIONS | INEXACT and not isinstance(want[name], str):
                is_float = want[name].dtype.kind not in "biu"
                eps = float(ml_dtypes.finfo(want[name].dtype).eps) if is_float else 0
                wide = [x[name].astype(complex) for x in (got, want)]
                numpy.testing.assert_allclose(*wide, 4 * eps, 1e-37)
            else:
                assert_same_bits(got[name], want[name])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float32", "float64"])
def test_every_elementwise_op(compiling, plain, dtype):
    got, want = every_op(compiling, dtype), every_op(plain, dtype)
    assert len(want) > 60
    for name in want:
        with noting(name):
            assert_same_bits(got[name], want[name])
