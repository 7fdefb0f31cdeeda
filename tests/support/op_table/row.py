from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.numerics import COMPLEXES, DTYPES, HALVES, INTEGERS, REALS, double, sample

NUMBERS = DTYPES[1:]
INEXACT = [*REALS, *COMPLEXES]
ORDERED = [DTYPES[0], *INTEGERS, *REALS]
BITS = [DTYPES[0], *INTEGERS]


class Row(NamedTuple):
    op: str
    inputs: list
    """Each is a shape to sample, a function of (rng, dtype), or an array to use as it is."""
    reference: Callable
    """NumPy's way to the first output, or to a tuple of them all."""
    attrs: dict = {}  # noqa: RUF012
    dtypes: list = DTYPES
    constant: tuple = ()
    """The positions of inputs that have no gradient, besides the arrays."""
    slack: float = 1
    """A factor on the tolerances, for what is ill-conditioned."""

    @property
    def varying(self):
        fixed = [i for i, each in enumerate(self.inputs) if isinstance(each, np.ndarray)]
        return [i for i in range(len(self.inputs)) if i not in (*fixed, *self.constant)]

    def draw(self, dtype):
        rng = np.random.default_rng(2)
        return [
            sample(rng, each, dtype)
            if isinstance(each, tuple)
            else each(rng, np.dtype(dtype))
            if callable(each)
            else each
            for each in self.inputs
        ]

    def outputs(self, *inputs):
        with np.errstate(all="ignore"):
            result = self.reference(*inputs)
        return [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]

    def expected(self, inputs):
        """Half precision is worked in float32, and rounded once."""
        half = next((x.dtype for x in inputs if x.dtype in HALVES), None)
        wants = self.outputs(*(x.astype("f4") if x.dtype in HALVES else x for x in inputs))
        rounds = half is not None and self.op not in ("irfft", "irfftn", "hfft")
        return [want.astype(half) if rounds and want.dtype == "f4" else want for want in wants]


def shaped(shape, change):
    """Floats that are changed to suit a function's domain. Integers are left as they are."""

    def draw(rng, dtype):
        x = sample(rng, shape, dtype)
        return x if dtype.kind in "biu" else np.asarray(change(double(x))).astype(dtype)

    return draw


def positive(shape):
    return shaped(shape, lambda x: x - x.real + np.abs(x.real) + 0.5)


def small(shape):
    """Integers from 0 to 4, so that they repeat and nothing overflows."""
    return lambda rng, dtype: rng.integers(0, 5, shape).astype(dtype)


def distinct(shape):
    """No two are equal, even in half precision, so that an order has a gradient."""

    def draw(rng, dtype):
        x = rng.permutation(np.prod(shape)).reshape(shape)
        return (x if dtype.kind in "biu" else x / 4 - 2.125).astype(dtype)

    return draw
