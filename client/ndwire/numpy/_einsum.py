"""Einstein summation."""

import operator
import string
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, numeric, op, result, with_order
from ndwire.numpy._dispatch import implements, stand_in
from ndwire.numpy._layout import column_major
from ndwire.numpy._products import sum_products
from ndwire.ops.dtypes import Dtype, is_half
from ndwire.ops.families.einsum import parse_subscripts
from ndwire.ops.spec import Shape, invalid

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


@lru_cache(1024)
def _shortcut(subscripts: str, first: Shape, second: Shape) -> Callable[..., Any] | None:
    """Finds a quicker way than the op's to combine two operands, if there is one."""
    (a, b), output = parse_subscripts(subscripts, [first, second])
    summed = [label for label in a if label not in output]
    if not summed or len({*a}) < len(a) or len({*b}) < len(b):
        return None
    if a == b and first == second and output == [label for label in a if label in output]:
        # The op would copy both operands, to move the summed axes to the end.
        axes = tuple(map(a.index, summed))
        is_last = a[-len(summed) :] == summed
        return None if is_last else lambda x, y: op("sum", x * y, axis=axes, dtype=x.dtype)
    label, *more = summed
    rest = [each for each in (*a, *b) if each != label]
    if more or label not in b or max(len(a), len(b)) > 2 or rest != output:
        return None
    if first[a.index(label)] != second[b.index(label)]:
        return None
    return partial(op, "matmul", transpose_x=a[-1] != label, transpose_y=b[0] != label)


def _total(subscripts: str, arrays: list[ndarray], dtype: Dtype) -> Any:
    if len(arrays) == 2 and dtype.kind != "b" and not is_half(dtype):
        x, y = arrays
        if shortcut := _shortcut(subscripts, x._shape, y._shape):
            return shortcut(as_array(x, dtype), as_array(y, dtype))
    return sum_products("einsum", *arrays, dtype=dtype, subscripts=subscripts)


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
    total = _total(subscripts, arrays, numeric(dtype))
    if order not in ("K", "k", "C", "c", "F", "f", "A", "a", None):
        raise invalid("the order is unknown")
    if order in ("F", "f") or (order in ("A", "a") and all(x.flags.f_contiguous for x in arrays)):
        total = with_order(total, column_major(total.ndim))
    return result(total, out, casting)


@implements(np.einsum_path)
def einsum_path(*operands: Any, **options: Any) -> Any:
    subscripts, given = _split(operands)
    return np.einsum_path(subscripts, *map(stand_in, given), **options)
