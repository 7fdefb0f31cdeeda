"""How the record of an op that works on each element alone is made."""

from collections.abc import Callable
from functools import partial

from ndwire.ops.dtypes import FLOAT16, Dtype, is_inexact, promote
from ndwire.ops.record import Input, Primitive, Rule, blockwise
from ndwire.ops.spec import Spec, broadcast, require_kind, result_dtype
from ndwire.ops.term import Term

ANY, NUMERIC, REAL, INTEGER = "biufc", "iufc", "biuf", "iu"


def floating(dtype: Dtype) -> Dtype:
    """The dtype itself, or as in NumPy the smallest float that holds an integer one."""
    return dtype if is_inexact(dtype) else promote((dtype, False), (FLOAT16, False))


def elementwise(
    name: str,
    summary: str,
    doc: str = "",
    *,
    kinds: str = ANY,
    result: Callable[[Dtype], Dtype] = lambda dtype: dtype,
    flops: int = 1,
    **rules: Rule | None,
) -> Primitive:
    """An op whose operands broadcast and promote. Each further keyword is an input, with its rule.

    The promoted dtype must be of one of the `kinds`, and `result` maps it to the output's.
    """
    names = " and ".join(rules)

    def infer(*operands: Spec) -> Spec:
        first, last = operands[0], operands[-1]
        dtype = result_dtype(*operands)
        require_kind(names, dtype, kinds)
        # Arithmetic on Python scalars alone gives another, as in `1 - rate`.
        weak = first.weak and last.weak
        return Spec(result(dtype), broadcast(first.shape, last.shape, names), weak)

    inputs = tuple(Input(port, "A tensor or scalar.", vjp=rule) for port, rule in rules.items())
    return Primitive(
        name, summary, doc, inputs, infer, partial(blockwise, flops=flops), widens=True
    )


def times(derivative: Callable[..., Term]) -> Rule:
    """The rule of a holomorphic function, from `derivative(out, *inputs)`."""
    return lambda g, *values: g * derivative(*values).conj()


def over(reciprocal: Callable[..., Term]) -> Rule:
    """The same, from one over the derivative."""
    return lambda g, *values: g / reciprocal(*values).conj()


def flat(g: Term, *values: Term) -> Term:
    """The rule of a function that is constant between its jumps."""
    return g.zeros()
