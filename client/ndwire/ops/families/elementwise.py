"""Makes the records and the gradient rules of ops that work on each element alone."""

from collections.abc import Callable
from functools import partial

from ndwire.ops import batching
from ndwire.ops.costs import blockwise_cost
from ndwire.ops.dtypes import FLOAT16, Dtype, is_inexact, promote
from ndwire.ops.record import Input, Primitive, VjpRule
from ndwire.ops.spec import Spec, broadcast, require_kind, result_dtype
from ndwire.ops.term import Term

ANY, NUMERIC, REAL, INTEGER = "biufc", "iufc", "biuf", "iu"


def floating(dtype: Dtype) -> Dtype:
    """Maps an integer dtype to the smallest float that holds it, as NumPy does. Others stay."""
    return dtype if is_inexact(dtype) else promote((dtype, False), (FLOAT16, False))


def elementwise(
    name: str,
    summary: str,
    doc: str = "",
    *,
    kinds: str = ANY,
    result: Callable[[Dtype], Dtype] = lambda dtype: dtype,
    flops: int = 1,
    ufunc: str | bool = True,
    returns_new_memory: bool = True,
    rereads_complex_operands: bool = False,
    **rules: VjpRule | None,
) -> Primitive:
    """Makes the record of an op whose operands broadcast and promote.

    Each further keyword names an input, and gives its gradient rule or None. The promoted dtype
    must be of one of the `kinds`, and `result` maps it to the output's.

    By default the kernel is NumPy's ufunc of the same name. `ufunc` is another name for that, or
    False for an op that has a kernel of its own.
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
        name,
        summary,
        doc,
        inputs=inputs,
        infer=infer,
        cost=partial(blockwise_cost, flops=flops),
        batching=batching.ELEMENTWISE,
        widens=True,
        returns_new_memory=returns_new_memory,
        is_elementwise=True,
        ufunc=name if ufunc is True else ufunc or None,
        rereads_complex_operands=rereads_complex_operands,
    )


def times(derivative: Callable[..., Term]) -> VjpRule:
    """Makes a holomorphic function's gradient rule from its `derivative(out, *inputs)`."""
    return lambda g, *values: g * derivative(*values).conj()


def over(reciprocal: Callable[..., Term]) -> VjpRule:
    """Makes a holomorphic function's gradient rule from the reciprocal of its derivative."""
    return lambda g, *values: g / reciprocal(*values).conj()


def flat(g: Term, *values: Term) -> Term:
    """Gives zeros: the gradient rule of a function that is constant between its jumps."""
    return g.zeros()
