"""Random tensors. Each is a pure function of its seed and shape."""

import numpy as np

from ndwire.ops import itemwise
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import blockwise_cost
from ndwire.ops.dtypes import FLOAT64, INT64, UINT64, Dtype
from ndwire.ops.families.creation import DTYPE, SHAPE, dtype_or
from ndwire.ops.record import Composite, Cost, Input, Primitive, Step
from ndwire.ops.spec import Shape, Spec, invalid, require_kind
from ndwire.ops.term import Term

_SEED = Input("seed", "An integer scalar.")
_PURE = (
    "Element i comes from a SplitMix64 hash of the op, the seed and i, so it is the same on every "
    "device, within rounding, and on every retry. It is not for cryptography."
)


def _cost(step: Step, seed: Spec) -> Cost:
    cost = blockwise_cost(step, seed, flops=800)
    # Each seed's key, and the temporaries of its hash.
    return cost._replace(scratch=cost.scratch + 32 * seed.size)


def _seeded(seed: Spec, dtype: Dtype, kinds: str, shape: Shape) -> Spec:
    if seed.ndim or seed.dtype.kind not in "iu":
        raise invalid(f"seed must be an integer scalar, not {seed}")
    require_kind("dtype", dtype, kinds)
    return Spec(dtype, shape)


def _infer_floats(seed: Spec, *, shape: Shape, dtype: Dtype | None) -> Spec:
    return _seeded(seed, dtype_or(dtype, FLOAT64), "f", shape)


def _infer_integers(seed: Spec, *, shape: Shape, low: int, high: int, dtype: Dtype | None) -> Spec:
    out = _seeded(seed, dtype_or(dtype, INT64), "iu", shape)
    limits = np.iinfo(out.dtype)
    # One past the greatest uint64 can only travel as a float.
    whole = isinstance(low, int) and (isinstance(high, int) or high == 2**64)
    if not whole or not limits.min <= low < high <= limits.max + 1:
        raise invalid(f"low must be below high, within {out.dtype}, not {low} and {high}")
    return out


def _permutation(seed: Term, *, n: int) -> Term:
    return seed.op("random_integers", shape=n, high=2**64 - 1, dtype=UINT64).op("argsort")


def _floats(name: str, summary: str) -> Primitive:
    return itemwise.primitive(
        name,
        summary,
        _PURE,
        inputs=(_SEED,),
        infer=_infer_floats,
        cost=_cost,
        attributes=(SHAPE, DTYPE),
        runs_by_item=False,
        returns_new_memory=True,
    )


OPS = (
    _floats("random_uniform", "Uniform floats, from 0 and below 1."),
    _floats("random_normal", "Standard normal floats."),
    itemwise.primitive(
        "random_integers",
        "Uniform integers, from low and below high.",
        f"{_PURE} Each is 64 bits modulo the range, so its bias is at most the range over 2^64.",
        inputs=(_SEED,),
        infer=_infer_integers,
        cost=_cost,
        attributes=(
            SHAPE,
            Attribute("low", "number", "The least.", default=0),
            Attribute("high", "number", "One past the greatest.", required=True),
            Attribute("dtype", "dtype", "The result's dtype: int64 if unset."),
        ),
        runs_by_item=False,
        returns_new_memory=True,
    ),
    Composite(
        "random_permutation",
        "The integers below n, in a random order.",
        inputs=(_SEED,),
        expand=_permutation,
        attributes=(Attribute("n", "int", "How many.", required=True),),
    ),
)
