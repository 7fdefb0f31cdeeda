"""Functions that make an array from data or from nothing, and that copy and convert one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.device import ClientDevice, session_on
from ndwire._arrays.operands import ValueHolder, is_held_by, is_plain_number
from ndwire._arrays.recording import current
from ndwire.numpy._array import ndarray
from ndwire.numpy._cell import detached, number_source
from ndwire.numpy._convert import (
    as_array,
    cast,
    default_session,
    holds_remote,
    numeric,
    op,
    order_like,
    upload,
    with_order,
)
from ndwire.numpy._dispatch import implements, is_foreign, to_local
from ndwire.numpy._indexing import assign
from ndwire.numpy._layout import chosen_order, column_major, is_contiguous, to_shape
from ndwire.numpy._ragged import is_ragged
from ndwire.numpy._registry import NotNumeric
from ndwire.numpy._scalar import scalar
from ndwire.ops import CATALOGUE
from ndwire.ops.spec import Shape, invalid

# A range of up to this many elements is made here, so that the program can read it at once.
MAX_LOCAL_RANGE = 1024


def on_device(device: Any) -> Any:
    """Returns the `with` block in which new arrays belong to a `device` argument's client."""
    if device is not None and device != "cpu" and not isinstance(device, ClientDevice):
        raise ValueError(f'Device not understood. Only "cpu" is allowed, but received: {device}')
    session = session_on(device) if isinstance(device, ClientDevice) else current.session
    return recording.scope(session, current.trace)  # type: ignore[arg-type]


def _copied(array: ndarray, order: Any) -> ndarray:
    """Makes an independent array. It shares the value, unless that would keep more alive."""
    value = detached(array._value, array._cell._value)
    new = ndarray._of(value, chosen_order(order, array._shape, array._strides))
    if (local := array._peek()) is not None and new._cell.is_small and new.flags.c_contiguous:
        new._cell.mirror = local.flatten()
    return new


def _satisfies(array: ndarray, order: Any) -> bool:
    """Says whether an array's memory is in the order that an `order` argument asks for."""
    if order in (None, "K", "k", "A", "a"):
        return True
    return is_contiguous(array._shape, array._strides, chosen_order(order, array._shape, ()))


@implements(np.array, converts=True)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Any:
    if subok and isinstance(object, np.ndarray) and is_foreign(object):
        raise NotNumeric
    found = as_array(object, dtype)
    if ndmax and max(found.ndim, ndmin) > ndmax:
        raise ValueError(f"the array would exceed the maximum number of dimensions of {ndmax}")
    is_new = found is not object
    if copy is False and not (
        isinstance(object, ValueHolder) and found.dtype == object.dtype and _satisfies(found, order)
    ):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if (copy and not is_new) or not _satisfies(found, order):
        found = _copied(found, order)
    return found[(None,) * (ndmin - found.ndim)] if ndmin > found.ndim else found


@implements(np.asarray, converts=True)
def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: Any = None,
    like: Any = None,
) -> Any:
    if isinstance(device, ClientDevice) and isinstance(a, ValueHolder) and device != a.device:
        a = np.asarray(a)
    with on_device(device):
        return array(a, dtype, copy=copy, order=order)


@implements(np.asanyarray, converts=True)
def asanyarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: Any = None,
    like: Any = None,
) -> Any:
    with on_device(device):
        return array(a, dtype, copy=copy, order=order, subok=True)


@implements(np.ascontiguousarray, converts=True)
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray, converts=True)
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite, converts=True)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    found = asarray(a, dtype, order)
    if not op("all", op("isfinite", found)):
        raise ValueError("array must not contain infs or NaNs")
    return found


@implements(np.require, converts=True)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Any:
    np.require(np.empty(0), None, requirements)
    flags = {each.upper()[0] for each in requirements or ()}
    order = "F" if "F" in flags else "C" if "C" in flags else "A"
    found = array(a, dtype, copy=None, order=order)
    return found if all(found.flags[flag] for flag in flags - {"E"}) else _copied(found, order)


@implements(np.from_dlpack, converts=True)
def from_dlpack(x: Any, /, *, device: Any = None, copy: Any = None) -> Any:
    source = x if isinstance(x, ValueHolder) else np.from_dlpack(x)
    return asarray(source, device=device, copy=copy)


@implements(np.copy, converts=True)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return array(a, order=order, subok=subok)


@implements(np.ndarray.astype, converts=True)
def _astype(
    a: ndarray,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    dtype = numeric(dtype)
    if casting == "same_value":
        found = _astype(a, dtype, order, "unsafe", subok, copy)
        if not op("all", (found == a) | ((found != found) & (a != a))):
            raise ValueError(f"could not cast 'same_value' {a.dtype} to {dtype}")
        return found
    if not np.can_cast(a.dtype, dtype, casting):
        raise invalid("the cast is not allowed")
    if dtype == a.dtype:
        return _copied(a, order) if copy or not _satisfies(a, order) else a
    return ndarray._of(cast(a._value, dtype), chosen_order(order, a._shape, a._strides))


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    if type(x) is scalar or isinstance(x, np.generic):
        return x.astype(dtype)
    if not isinstance(x, ValueHolder | np.ndarray):
        raise invalid("x must be an array")
    return asarray(x, device=device).astype(dtype, copy=copy)


def _filled(shape: Shape, fill: Any, dtype: Any, order: Shape | None, device: Any) -> ndarray:
    if min(shape, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    dtype = numeric(dtype)
    with on_device(device):
        if type(fill) not in (int, float) and (holds_remote(fill) or np.ndim(fill)):
            new = with_order(op("zeros", shape=shape, dtype=dtype), order)
            assign(new, fill)
            return with_order(new, order)
        number = fill if is_held_by(fill, dtype) else np.full((), fill, dtype).item()
        source = number if is_plain_number(number) else number_source(dtype.type(number))
        attrs = {"shape": shape, "dtype": dtype}
        (value,) = recording.apply(default_session(), CATALOGUE["full"], [source], attrs)
        return ndarray._of(value, order)


def _new_order(order: Any, shape: Shape) -> Shape | None:
    is_row_major = order == "C" or np.empty((2, 2), order=order).flags.c_contiguous
    return None if is_row_major else column_major(len(shape))


@implements(np.full, converts=True)
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    if dtype is None:
        dtype = (as_array if holds_remote(fill_value) else np.asarray)(fill_value).dtype
    shape = to_shape(shape)
    return _filled(shape, fill_value, dtype, _new_order(order, shape), device)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    model = as_array(a) if holds_remote(a) else np.asarray(a)
    if shape is None and is_ragged(model):
        one = full((), fill_value, model.dtype if dtype is None else dtype)
        return op("expand_as", one, model).copy()
    shape = model.shape if shape is None else to_shape(shape)
    if len(shape) == model.ndim:
        strides = tuple(stride // (model.itemsize or 1) for stride in model.strides)
        axes = chosen_order(order, model.shape, strides)
    else:
        axes = _new_order("F" if order == "F" else "C", shape) or tuple(range(len(shape)))
    return _filled(shape, fill_value, model.dtype if dtype is None else dtype, axes, device)


def _constant(reference: Any, like_reference: Any, number: int) -> tuple[Callable[..., Any], ...]:
    """Implements a function that fills an array with one number, and its `_like` form."""

    @implements(reference, converts=True)
    def make(
        shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
    ) -> Any:
        return full(shape, number, np.dtype(dtype), order, device=device)

    @implements(like_reference)
    def make_like(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        return full_like(a, number, dtype, order, subok, shape, device=device)

    return make, make_like


zeros, zeros_like = _constant(np.zeros, np.zeros_like, 0)
ones, ones_like = _constant(np.ones, np.ones_like, 1)
empty, empty_like = _constant(np.empty, np.empty_like, 0)


@implements(np.arange, converts=True)
def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    if start is None or stop is None:
        start, stop = 0, start if stop is None else stop
    start, stop, step = to_local((start, stop, 1 if step is None else step))
    kinds = {np.asarray(x).dtype.kind for x in (start, stop, step)}
    with on_device(device):
        if (
            not kinds <= set("iuf")
            or not step
            or not (float(stop) - float(start)) / float(step) > MAX_LOCAL_RANGE
        ):
            return upload(np.arange(start, stop, step, dtype=dtype))
        if kinds <= set("iu"):
            start, stop, step = (
                x if isinstance(x, np.uint64) else int(x) for x in (start, stop, step)
            )
        count = math.ceil((stop - start) / step)
        # NumPy steps by the difference between the first two elements, in the result's dtype.
        default = np.result_type(int, *[np.asarray(x).dtype for x in (start, stop, step)])
        dtype = numeric(default if dtype is None else dtype)
        if dtype.kind == "b":
            raise invalid("a range of bools has at most two elements")
        first, second = np.array([start, start + step]).astype(dtype)
        wide = np.promote_types(dtype, np.float32) if dtype.kind == "f" else dtype
        if dtype.kind in "iu" and (first, second) == (0, 1):
            return op("arange", stop=count, dtype=np.int64).astype(dtype, copy=False)
        index = op("arange", stop=count, dtype=np.int64).astype(wide, copy=False)
        return (index * np.subtract(second, first, dtype=wide) + first).astype(dtype, copy=False)


@implements(np.where)
def where(condition: Any, x: Any = ..., y: Any = ..., /) -> Any:
    choices = [choice for choice in (x, y) if choice is not ...]
    if not choices:
        return as_array(condition).nonzero()
    if len(choices) != 2:
        raise invalid("give both x and y, or neither")
    given = [x if type(x) in (int, float, complex) else as_array(x) for x in choices]
    dtype = np.result_type(*[getattr(x, "dtype", x) for x in given])
    x, y = [
        np.array(x).astype(dtype).item() if type(x) in (int, float, complex) else x for x in given
    ]
    mask = as_array(condition)
    chosen = as_array(op("where", mask, x, y), dtype)
    return with_order(chosen, order) if (order := order_like(mask, x, y)) else chosen
