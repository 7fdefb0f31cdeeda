"""Einstein summation."""

import operator
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, numeric, result, with_order
from ndwire.numpy._dispatch import implements, stand_in
from ndwire.numpy._layout import column_major
from ndwire.numpy._products import sum_products
from ndwire.ops.families.einsum import parse_subscripts
from ndwire.ops.spec import invalid

# These sort as their indices do, and an implicit output's labels are sorted.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def _spelled(sublist: Sequence[Any]) -> str:
    """Converts a list of axis numbers and `...` to subscripts."""
    if not all(each is ... or 0 <= operator.index(each) < len(_LETTERS) for each in sublist):
        raise invalid(f"a subscript must be below {len(_LETTERS)}")
    return "".join("..." if each is ... else _LETTERS[each] for each in sublist)


def _split(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Separates the subscripts from the operands, in either form of a call."""
    if len(arguments) < 2:
        raise invalid("it needs subscripts and an operand")
    if isinstance(first := arguments[0], str | bytes):
        return first if isinstance(first, str) else first.decode(), arguments[1:]
    output = f"->{_spelled(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(_spelled, arguments[1::2])) + output, arguments[:-1:2]


def _view(subscripts: str, x: ndarray) -> ndarray | None:
    """Gives the transpose or the diagonal that subscripts describe, or None if they sum."""
    (labels,), output = parse_subscripts(subscripts, [x.shape])
    if set(labels) != set(output):
        return None
    sizes, strides = dict(zip(labels, x.shape, strict=True)), dict.fromkeys(output, 0)
    for label, size, stride in zip(labels, x.shape, x._strides, strict=True):
        if size != sizes[label]:
            raise invalid("the axes of a diagonal differ in size")
        strides[label] += stride
    return x._view(tuple(sizes[label] for label in output), tuple(strides.values()))


@implements(np.einsum)
def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Any:
    subscripts, given = _split(operands)
    arrays = list(map(as_array, given))
    if optimize not in (False, True, "greedy", "optimal"):
        # The op chooses its own order of contraction, so a path is only checked.
        einsum_path(subscripts, *arrays, optimize=optimize)
    if len(arrays) == 1 and out is None and (view := _view(subscripts, arrays[0])) is not None:
        return np.einsum(subscripts, *given) if type(given[0]) is np.ndarray else result(view)
    if dtype is None:
        dtype = np.result_type(*[x.dtype for x in (arrays if out is None else [*arrays, out])])
    elif not all(np.can_cast(x.dtype, dtype, casting) for x in arrays):
        raise invalid("an operand cannot be cast to the dtype")
    total = sum_products("einsum", *arrays, dtype=numeric(dtype), subscripts=subscripts)
    if order not in ("K", "k", "C", "c", "F", "f", "A", "a", None):
        raise invalid("the order is unknown")
    if order in ("F", "f") or (order in ("A", "a") and all(x.flags.f_contiguous for x in arrays)):
        total = with_order(total, column_major(total.ndim))
    return result(total, out, casting)


@implements(np.einsum_path)
def einsum_path(*operands: Any, **options: Any) -> Any:
    subscripts, given = _split(operands)
    return np.einsum_path(subscripts, *map(stand_in, given), **options)
