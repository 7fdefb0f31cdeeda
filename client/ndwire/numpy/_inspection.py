"""Functions that describe arrays, dtypes and settings, and so need no elements from the server."""

from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ndwire._arrays.device import ClientDevice
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.recording import require_sized
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, default_session, holds_remote
from ndwire.numpy._dispatch import on_client, stand_in, to_local
from ndwire.numpy._registry import CLIENT
from ndwire.ops.spec import MAX_RANK

# These look only at their arguments' shapes and dtypes.
_OF_FORMS = (
    *("ndim", "result_type", "can_cast", "promote_types", "common_type"),
    *("iscomplexobj", "isrealobj", "isscalar", "issubdtype", "isdtype", "iterable", "mintypecode"),
)
# These take a few numbers at most.
_OF_NUMBERS = (
    *("broadcast_shapes", "min_scalar_type", "binary_repr", "base_repr", "typename"),
    *("format_float_positional", "format_float_scientific"),
)
# These have nothing to do with remote arrays.
_UNCHANGED = (
    *("set_printoptions", "get_printoptions", "printoptions", "geterr", "seterrcall"),
    *("geterrcall", "setbufsize", "getbufsize", "show_config", "show_runtime", "get_include"),
    *("info", "test", "busday_count", "busday_offset", "is_busday", "datetime_as_string"),
    *("datetime_data", "isnat", "nested_iters"),
)


def _form(x: Any) -> Any:
    return stand_in(as_array(x) if isinstance(x, list | tuple) and holds_remote(x) else x)


def _sized_form(x: Any) -> Any:
    if isinstance(x, ValueHolder):
        require_sized(x._storage._value, even_for_us=True)
    return _form(x)


def _with_arguments(reference: Any, convert: Any) -> None:
    @on_client(reference)
    @wraps(reference)
    def function(*args: Any, **kwargs: Any) -> Any:
        return reference(*map(convert, args), **{key: convert(x) for key, x in kwargs.items()})


for _name in _OF_FORMS:
    _with_arguments(getattr(np, _name), _form)
for _name in ("shape", "size"):
    _with_arguments(getattr(np, _name), _sized_form)
for _name in _OF_NUMBERS:
    _with_arguments(getattr(np, _name), to_local)
CLIENT.update((getattr(np, name), getattr(np, name)) for name in _UNCHANGED)


def _local_device(device: Any) -> Any:
    return None if isinstance(device, ClientDevice) else device


@on_client(np.__array_namespace_info__)
class _NamespaceInfo:
    """The array API's inspection: NumPy's answers, with the ambient client as the device."""

    _numpy: Any = np.__array_namespace_info__()

    def capabilities(self) -> Any:
        return self._numpy.capabilities() | {"max dimensions": MAX_RANK}

    def default_device(self) -> ClientDevice:
        return ClientDevice(default_session())

    def devices(self) -> Any:
        return type(self._numpy.devices())([self.default_device()])

    def default_dtypes(self, *, device: Any = None) -> Any:
        return self._numpy.default_dtypes(device=_local_device(device))

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        return self._numpy.dtypes(device=_local_device(device), kind=kind)


@on_client(np.isfortran)
def isfortran(a: Any) -> bool:
    return bool(a.flags.fnc)


def _overlap(reference: Any) -> None:
    @on_client(reference)
    @wraps(reference)
    def function(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
        if not isinstance(a, ValueHolder) and not isinstance(b, ValueHolder):
            return bool(reference(a, b, *args, **kwargs))
        if type(a) is not ndarray or type(b) is not ndarray or a._cell is not b._cell:
            return False
        # These point outside their memory, and NumPy only compares their addresses.
        byte, nbytes = np.empty(1, np.uint8), a._cell._value.spec.nbytes
        return bool(
            reference(
                *[
                    np.ndarray(
                        x.shape,
                        x.dtype,
                        as_strided(byte, [nbytes], [1]),
                        x._offset * x.itemsize,
                        x.strides,
                    )
                    for x in (a, b)
                ],
                *args,
                **kwargs,
            )
        )


_overlap(np.shares_memory)
_overlap(np.may_share_memory)
