"""`ndarray`: an array on the server that has NumPy's meaning, views included."""

import math
import operator
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.labels import caller
from ndwire._arrays.recording import current
from ndwire._arrays.values import Source, Value
from ndwire._deadline import Deadline
from ndwire.numpy._cell import Cell, Offset
from ndwire.numpy._flags import flagsobj
from ndwire.numpy._flat import flatiter
from ndwire.numpy._layout import basic_index, dense_strides, memory_order
from ndwire.numpy._operators import Operators, numpy_function, power_call
from ndwire.numpy._registry import SERVER
from ndwire.numpy._scalar import scalar
from ndwire.ops.dtypes import Dtype, real_dtype
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array

_ITERATED_BYTES = 1 << 20
_DLPACK_CPU = (1, 0)
_new, _SETITEM = object.__new__, np.ndarray.__setitem__


class _ArrayType(type):
    """Lets NumPy's own arrays count as `ndarray`s, since programs meet both kinds."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, np.ndarray)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, np.ndarray)

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        """A program's subclass of `ndarray` becomes a subclass of NumPy's, and so stays local."""
        if not any(type(base) is cls for base in bases):
            return super().__new__(cls, name, bases, namespace)
        return type(name, tuple(np.ndarray if type(b) is cls else b for b in bases), namespace)


def _in_place(reference: np.ufunc) -> Callable[["ndarray", Any], "ndarray"]:
    return lambda self, other: SERVER[reference].operate_in_place(self, other, caller())


def _delegated(name: str) -> Callable[..., Any]:
    """Makes a method that another module has registered under NumPy's own."""
    reference = getattr(np.ndarray, name)

    def method(self: "ndarray", /, *args: Any, **kwargs: Any) -> Any:
        return SERVER[reference](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, reference.__doc__
    return method


class ndarray(Operators, metaclass=_ArrayType):
    """An array on the server, which acts as NumPy's does.

    Its ops are recorded and sent in batches, so only reading its elements waits. `numpy()` and
    `numpy.asarray` download it, and `wait()` waits without downloading.

    Example:
        import ndwire.numpy

        a = ndwire.numpy.zeros((2, 2))
        a.T[0] += 1
        assert a.numpy().tolist() == [[1, 0], [1, 0]]
    """

    __slots__ = ("_cell", "_dtype", "_offset", "_shape", "_strides", "_writeable", "base")
    __hash__ = None  # type: ignore[assignment]
    _cell: Cell
    _offset: Offset
    _shape: Shape
    _strides: Shape
    """In elements."""
    _dtype: Dtype
    _writeable: bool
    base: "ndarray | None"

    def __new__(cls, shape: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is not ndarray or args or kwargs.keys() - {"order"}:
            local: Any = np.ndarray if cls is ndarray else cls
            return np.ndarray.__new__(local, shape, dtype, *args, **kwargs)
        return SERVER[np.empty](shape, dtype, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has made the array."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets pandas' test for a mask pass. It would otherwise take booleans as rows 0 and 1."""
        is_asked = self._dtype.kind == "b" and sys._getframe(1).f_code.co_name == "is_bool_indexer"
        return np.ndarray if is_asked else ndarray

    def __class_getitem__(cls, item: Any) -> Any:
        return np.ndarray.__class_getitem__(item)

    @classmethod
    def _of(cls, value: Value, order: Shape | None = None) -> "ndarray":
        """Makes an array that owns the value, with its axes in that order in memory."""
        return owning(value, dense_strides(value.like.shape, order))

    def _view(
        self, shape: Shape, strides: Shape, moved: int = 0, *, writeable: bool = True
    ) -> "ndarray":
        """Makes a view of the same memory, whose first element is `moved` from this one's."""
        view = _new(ndarray)
        view._cell, view._dtype = self._cell, self._dtype
        view._offset = self._offset + moved if moved else self._offset
        view._shape, view._strides = shape, strides
        view._writeable = self._writeable and writeable
        view.base = self if self.base is None else self.base
        return view

    def _alias(self) -> Any:
        return self._view(self._shape, self._strides)

    @property
    def _value(self) -> Value:
        """The elements as they are now. Reading this for a view records an op."""
        return self._cell.read(self._offset, self._shape, self._strides, self._dtype)

    @_value.setter
    def _value(self, new: Source) -> None:
        if not self._writeable:
            raise ValueError("assignment destination is read-only")
        self._cell.write(self._offset, self._shape, self._strides, self._dtype, new)

    @property
    def _storage(self) -> Cell:
        return self._cell

    @property
    def _window(self) -> Hashable:
        return self._offset, self._shape, self._strides, self._dtype

    def _peek(self) -> Array | None:
        """Returns the elements if they are known here, and otherwise None. Do not change them."""
        return self._cell.peek(self._offset, self._shape, self._strides, self._dtype)

    @property
    def shape(self) -> Shape:
        if recording.TRACES:
            recording.require_sized(self._cell._value)
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = self.reshape(shape)
        if view._cell is not self._cell:
            raise AttributeError(
                "Incompatible shape for in-place modification. "
                "Use `.reshape()` to make a copy with the desired shape."
            )
        self._shape, self._strides = view._shape, view._strides

    @property
    def dtype(self) -> Dtype:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        view = self.view(dtype)
        if type(view) is not ndarray or view._cell is not self._cell:
            raise AttributeError(f"a remote array of {self._dtype} cannot become {view.dtype}")
        self._offset, self._shape, self._strides, self._dtype = view._window  # type: ignore[misc]

    @property
    def size(self) -> int:
        if recording.TRACES:
            recording.require_sized(self._cell._value)
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        if recording.TRACES:
            recording.require_sized(self._cell._value)
        return super().nbytes

    @property
    def T(self) -> Any:
        return self._view(self._shape[::-1], self._strides[::-1])

    @property
    def strides(self) -> Shape:
        return tuple(stride * self._dtype.itemsize for stride in self._strides)

    @property
    def flags(self) -> flagsobj:
        return flagsobj(self)

    def setflags(self, write: Any = None, align: Any = None, uic: Any = None) -> None:
        if uic:
            raise ValueError("cannot set WRITEBACKIFCOPY flag to True")
        if write is not None:
            self.flags.writeable = write

    @property
    def flat(self) -> flatiter:
        return flatiter(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        flatiter(self)[:] = values

    def _part(self, index: int) -> "ndarray":
        """Views the real parts of a complex array, or for the index 1 its imaginary parts."""
        view = self._view(self._shape, tuple(2 * stride for stride in self._strides))
        view._offset, view._dtype = 2 * self._offset + index, real_dtype(self._dtype)
        return view

    @property
    def real(self) -> "ndarray":
        return self._part(0) if self._dtype.kind == "c" else self

    @real.setter
    def real(self, values: Any) -> None:
        self.real[...] = values

    @property
    def imag(self) -> "ndarray":
        if self._dtype.kind == "c":
            return self._part(1)
        zeros: ndarray = SERVER[np.zeros_like](self)
        zeros._writeable = False
        return zeros

    @imag.setter
    def imag(self, values: Any) -> None:
        if self._dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = values

    def __getitem__(self, key: Any) -> Any:
        items = key if type(key) is tuple else (key,)
        found = basic_index(self._shape, self._strides, items)
        if found is None or (recording.TRACES and recording.is_unsized(self._cell._value)):
            return SERVER[np.ndarray.__getitem__](self, items)
        moved, shape, strides = found
        if shape or ... in items:
            return self._view(shape, strides, moved)
        cell, offset = self._cell, self._offset + moved if moved else self._offset
        cell.note_read()
        if (
            cell.mirror is not None
            and (known := cell.peek(offset, (), (), self._dtype)) is not None
        ):
            return scalar._of_number(known[()], cell._value.session)
        return scalar._of(cell.read(offset, (), (), self._dtype, caller()))

    def __setitem__(self, key: Any, values: Any) -> None:
        items = key if type(key) is tuple else (key,)
        if recording.TRACES and any(type(x) is slice and x != slice(None) for x in items):
            recording.require_sized(self._cell._value, even_for_us=True)
        SERVER[_SETITEM](self, items, values, caller())

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of unsized object")
        if recording.TRACES:
            recording.require_sized(self._cell._value)
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self._shape:
            raise TypeError("iteration over a 0-d array")
        recording.require_sized(self._cell._value, even_for_us=True)
        if len(self._shape) > 1 or current.trace or self._cell._value.session.gradient_tapes:
            return map(self.__getitem__, range(len(self)))
        return self._numbers()

    def __reversed__(self) -> Iterator[Any]:
        yield from self[::-1]

    def _numbers(self) -> Iterator[Any]:
        """Yields a vector's elements, which are fetched a block at a time. It sees later writes."""
        cell, count = self._cell, _ITERATED_BYTES // self.itemsize
        if cell.mirror is None and cell._value.like.nbytes <= min(self.nbytes, _ITERATED_BYTES):
            cell.fetch_mirror(Deadline())
        for start in range(0, len(self), count):
            version = cell.version
            for index, number in enumerate(self[start : start + count].numpy(), start):
                yield number if cell.version == version else self[index]

    def __contains__(self, value: object) -> bool:
        return bool(numpy_function("any")(self == value))

    def numpy(self, timeout: float | None = None) -> Array:
        """Waits for the elements, and returns them as a new NumPy array.

        After `timeout` seconds it cancels the computation, and raises `DeadlineExceeded`.
        """
        cell, deadline = self._cell, Deadline(timeout)
        if cell.mirror is None and cell.is_small:
            cell.fetch_mirror(deadline)
        elif self.nbytes < cell._value.like.nbytes and timeout is None:
            cell.note_read()
        order = memory_order(self._shape, self._strides)
        ordered = self if order == tuple(sorted(order)) else self.transpose(order)
        known = ordered._peek()
        elements = recording.read([ordered._value], deadline)[0] if known is None else known.copy()
        return elements if ordered is self else elements.transpose(np.argsort(order))

    def item(self, *index: Any) -> Any:
        if not index and self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        key = index[0] if len(index) == 1 else index or 0
        return (self[key] if isinstance(key, tuple) else self.flat[key]).numpy().item()

    def _number(self) -> Any:
        if self._shape:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return self.numpy()

    def __bool__(self) -> bool:
        return bool(self.numpy() if self.size == 1 else np.empty(min(self.size, 2)))

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.numpy())

    def __bytes__(self) -> bytes:
        return bytes(self.numpy())

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self._shape else format(self.numpy(), spec)

    def __repr__(self) -> str:
        return str(SERVER[np.array_repr](self))

    def __str__(self) -> str:
        return str(SERVER[np.array_str](self))

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce__(self) -> tuple[Any, ...]:
        return numpy_function("asarray"), (self.numpy(),)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        """Downloads the array, and exports that copy."""
        if copy is False:
            raise BufferError("a remote array cannot be exported without a copy")
        return np.asarray(self).__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device
        )

    def dumps(self) -> bytes:
        return pickle.dumps(self)

    def dump(self, file: Any) -> None:
        self.numpy().dump(file)

    def tofile(self, *args: Any, **kwargs: Any) -> None:
        self.numpy().tofile(*args, **kwargs)

    def copy(self, order: str = "C") -> Any:
        return SERVER[np.copy](self, order)

    def fill(self, value: Any) -> None:
        self[...] = value

    def put(self, indices: Any, values: Any, mode: str = "raise") -> None:
        numpy_function("put")(self, indices, values, mode)

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = numpy_function("sort")(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = numpy_function("partition")(self, kth, operator.index(axis), *args, **kwargs)

    astype, view = _delegated("astype"), _delegated("view")
    resize, byteswap = _delegated("resize"), _delegated("byteswap")

    def __ipow__(self, other: Any) -> Any:
        reference, operands = power_call(self, other)
        return SERVER[reference](*operands, out=self)

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)
    __ixor__, __imatmul__ = _in_place(np.bitwise_xor), _in_place(np.matmul)


def owning(value: Value, strides: Shape) -> ndarray:
    """Makes an array that owns the value, which has these strides in memory."""
    array, spec = _new(ndarray), value.like
    array._shape, array._dtype, array._strides = spec.shape, spec.dtype, strides
    array._cell = Cell(value, strides)
    array._offset, array._writeable, array.base = 0, True, None
    return array


SERVER[np.ndarray], SERVER[np.flatiter] = ndarray, flatiter
