"""The formula of each elementwise op, which gives the bits that its kernel gives."""

import math
from collections.abc import Callable, Hashable
from functools import reduce

import numpy as np

from ndwire._cache import SizedCache
from ndwire.ops.dtypes import BOOL, FLOAT32, FLOAT64, Dtype, is_half, kind
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.loops.accesses import Formula
from ndwire_server.compiler.loops.cuda.ops import has_expression
from ndwire_server.compiler.loops.llvm_ops import is_inline
from ndwire_server.compiler.loops.ufunc_loops import inner_loop
from ndwire_server.kernels.elementwise import operand_dtypes
from ndwire_server.kernels.vectorised import erf_formula, vectorised

Constant = Callable[[float, Dtype], Formula]

_CONVERSIONS = ("astype", "positive", "conj", "real")
_ROUNDING = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
# The ufuncs of the ops whose records name none, since their kernels do more for some dtypes.
_UFUNCS = {
    **_ROUNDING,
    "expm1": "expm1",
    "floor_divide": "floor_divide",
    "pow": "power",
    "where": "where",
}
_WORKING_DTYPES: SizedCache[Hashable, list[Dtype]] = SizedCache(4096)


def is_plain(dtype: Dtype, on_gpu: bool) -> bool:
    """Says whether loops can hold a dtype. None holds complex numbers, nor a CPU's a half."""
    return dtype.kind in "biu" or dtype in (FLOAT32, FLOAT64) or (on_gpu and is_half(dtype))


def can_cast(source: Dtype, target: Dtype) -> bool:
    """Says whether a loop can convert. A float out of an integer's range has no agreed result."""
    return not (kind(source) == "f" and target.kind in "iu")


def _converts(step: Step) -> bool:
    return step.op.name in _CONVERSIONS or (
        step.op.name in _ROUNDING and kind(step.out.dtype) != "f"
    )


def working_dtypes(step: Step) -> list[Dtype]:
    """Gives the dtype that each input is converted to."""
    key = step.op, step.out.dtype, *[(x.dtype, x.weak) for x in step.inputs if x]
    if not (dtypes := _WORKING_DTYPES.get(key)):
        dtypes = [step.out.dtype] if _converts(step) else operand_dtypes(step)
        if not step.op.is_selection:
            # Integers of different dtypes are compared in one that holds both.
            dtypes = [reduce(np.promote_types, dtypes)] * len(dtypes)
        _WORKING_DTYPES.put(key, dtypes, 1)
    return dtypes


def has_formula(step: Step, on_gpu: bool) -> bool:
    """Says whether a loop can compute an elementwise step, whose dtypes are plain."""
    name, inputs = step.op.name, [x for x in step.inputs if x]
    ufunc = _UFUNCS.get(name, step.op.ufunc)
    if not (ufunc or _converts(step)):
        return False
    dtypes = working_dtypes(step)
    if not all(
        is_plain(dtype, on_gpu) and can_cast(x.dtype, dtype)
        for x, dtype in zip(inputs, dtypes, strict=True)
    ):
        return False
    if _converts(step):
        return True
    is_inexact_comparison = (
        dtypes[0].kind == "f"
        and all(x.dtype.kind in "iu" for x in inputs)
        and step.out.dtype == BOOL
    )
    # Integer powers can fail, and the kernels of the others do not just call a ufunc.
    is_special = name == "gammaln" or (name == "pow" and kind(dtypes[0]) != "f")
    if is_inexact_comparison or is_special:
        return False
    assert ufunc
    if on_gpu:
        return has_expression(ufunc, dtypes[0])
    if vectorised(step) and name not in ("erf", "expit"):
        return False
    return is_inline(ufunc, dtypes[0]) or bool(inner_loop(ufunc, tuple(dtypes), step.out.dtype))


def narrowed(step: Step) -> list[tuple[Spec, Dtype]]:
    """Lists the Python integers that a step converts to a dtype which may not hold them."""
    if not any(x and x.weak for x in step.inputs):
        return []
    pairs = zip(filter(None, step.inputs), working_dtypes(step), strict=True)
    return [(x, dtype) for x, dtype in pairs if may_not_fit(x, dtype)]


def may_not_fit(x: Spec, dtype: Dtype) -> bool:
    return x.weak and x.dtype != dtype and x.dtype.kind in "iu" and dtype.kind in "iu"


def formula(step: Step, operands: list[Formula], constant: Constant, on_gpu: bool) -> Formula:
    """Builds an elementwise step's formula from those of its inputs."""
    args = [x.cast(dtype) for x, dtype in zip(operands, working_dtypes(step), strict=True)]
    name, dtype, x = step.op.name, step.out.dtype, args[0]
    if _converts(step):
        return x

    def same(op: str, *args: Formula) -> Formula:
        return Formula(op, dtype, *args)

    def test(op: str, *args: Formula) -> Formula:
        return Formula(op, BOOL, *args)

    if name == "square" and dtype != BOOL:
        return same("multiply", x, x)
    if kind(dtype) == "f":
        match name:
            case "reciprocal":
                return same("divide", constant(1, dtype), x)
            case "expit" if vectorised(step) and not on_gpu:
                one = constant(1, dtype)
                return same("divide", one, same("add", same("exp", same("negative", x)), one))
            case "erf" if vectorised(step) and not on_gpu:

                def apply(op: str, *operands: Formula | float) -> Formula:
                    args = [constant(n, dtype) if isinstance(n, float) else n for n in operands]
                    return (test if op == "less" else same)(op, *args)

                return erf_formula(apply, x)
            case "floor_divide":
                is_infinite = test("logical_or", *[test("isinf", each) for each in args])
                return same("where", is_infinite, same("divide", *args), same(name, *args))
            case "pow" if not on_gpu:
                # NumPy may take a square root instead, which differs at -inf and -0.
                edges = [test("equal", x, constant(edge, dtype)) for edge in (-math.inf, 0)]
                is_root = test("equal", args[1], constant(0.5, dtype))
                differs = test("logical_and", is_root, test("logical_or", *edges))
                args[0] = same("where", differs, same("abs", x), x)
    return same(_UFUNCS.get(name) or str(step.op.ufunc), *args)
