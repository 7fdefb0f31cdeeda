"""Values with operators, in which gradient rules and composite ops are written."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from ndwire.ops.dtypes import Dtype, working_dtype
from ndwire.ops.spec import Shape, Spec

Operand: TypeAlias = "Term | complex"


class Emit(Protocol):
    """Adds ops to a graph. A Python number among their inputs is a weak constant."""

    def __call__(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> "Term":
        """Adds an op, and returns its first output."""

    def outputs(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> tuple["Term", ...]:
        """Adds an op, and returns all of its outputs."""

    def read(self, x: "Term") -> Shape:
        """Reads the elements of a short integer vector, after running all that it depends on."""


def _operator(name: str, reflected: bool = False) -> Callable[["Term", Operand], "Term"]:
    if reflected:
        return lambda self, other: self.emit(name, other, self)
    return lambda self, other: self.emit(name, self, other)


class Term(Spec):
    """A value of a graph that is being built. A method adds a step only if it changes something."""

    __slots__ = ("emit", "value")

    def __init__(self, emit: Emit, value: Spec) -> None:
        self.dtype, self.shape, self.weak = self.form = value.form
        self.size = value.size
        self.emit = emit
        self.value = value

    def op(self, name: str, /, *others: "Operand | None", **attrs: Any) -> "Term":
        """Applies an op, with this value as its first input."""
        return self.emit(name, self, *others, **attrs)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __pow__, __matmul__ = _operator("pow"), _operator("matmul")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__ = _operator("logical_and")
    equal = _operator("equal")

    def __neg__(self) -> "Term":
        return self.op("negative")

    def __abs__(self) -> "Term":
        return self.op("abs")

    def choose(self, if_true: Operand, if_false: Operand) -> "Term":
        """Selects `if_true` where this value is non-zero, and `if_false` elsewhere."""
        return self.op("where", if_true, if_false)

    def nonzero_or_one(self) -> "Term":
        """Replaces zeros by ones, for a divisor whose quotient is then unused or zero anyway."""
        return self.equal(0).choose(1, self)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    def conj(self) -> "Term":
        return self.op("conj") if self.is_complex else self

    @property
    def real(self) -> "Term":
        return self.op("real") if self.is_complex else self

    def astype(self, dtype: Dtype) -> "Term":
        return self if self.dtype == dtype and not self.weak else self.op("astype", dtype=dtype)

    def widen(self) -> "Term":
        """Converts half precision to float32, so that several steps round only at their end."""
        return self.astype(working_dtype(self.dtype))

    def zeros(self) -> "Term":
        """Makes zeros of this value's shape and dtype."""
        return self.emit("zeros", shape=self.shape, dtype=self.dtype)

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> "Term":
        return self.op("sum", axis=axis, keepdims=keepdims)

    def reshape(self, shape: Sequence[int]) -> "Term":
        # A 0 in `shape` is safe: x is then empty, so it is a plain zero.
        return self if self.shape == tuple(shape) else self.op("reshape", shape=shape)

    def flatten(self) -> "Term":
        return self.reshape([self.size])

    def with_axis(self, axis: int) -> "Term":
        """Inserts an axis of size 1, at that position in the result."""
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def along(self, axis: int, ndim: int) -> "Term":
        """Lays a vector along one of `ndim` axes, so that it broadcasts along the others."""
        return self.reshape([self.size if each == axis % ndim else 1 for each in range(ndim)])

    def expand(self, shape: Sequence[int]) -> "Term":
        """Broadcasts to a shape."""
        return self if self.shape == tuple(shape) else self.op("expand_as", target_shape=shape)

    def permute(self, axes: Sequence[int]) -> "Term":
        """Reorders the axes, by a reshape if only axes of size 1 move."""
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape([self.shape[axis] for axis in axes])
        return self.op("permute_dims", axes=axes)

    def move(self, source: int, destination: int) -> "Term":
        """Moves one axis, and keeps the others in order."""
        axes = list(range(self.ndim))
        axes.insert(destination % self.ndim, axes.pop(source))
        return self.permute(axes)

    @property
    def mT(self) -> "Term":
        """Transposes each matrix."""
        return self.move(-1, -2)

    @property
    def H(self) -> "Term":
        """Conjugates and transposes each matrix."""
        return self.conj().mT

    def cut(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Term":
        """Slices `start:stop:step` along one axis."""
        return self.sliced([*[slice(None)] * (axis % self.ndim), slice(start, stop, step)])

    def sliced(self, key: Sequence[slice]) -> "Term":
        """Slices each of the leading axes."""
        spans = [range(size)[part] for size, part in zip(self.shape, key, strict=False)]
        if all(span == range(size) for span, size in zip(spans, self.shape, strict=False)):
            return self
        return self.op("slice", **slice_attributes(spans))

    def resize(self, axis: int, size: int) -> "Term":
        """Gives an axis a new size, by cutting it short or padding its end with zeros."""
        shape = list(self.shape)
        shape[axis] = size - shape[axis]
        if shape[axis] <= 0:
            return self.cut(axis, 0, size)
        return self.op("concat", self.emit("zeros", shape=shape, dtype=self.dtype), axis=axis)


def slice_attributes(spans: Sequence[range]) -> dict[str, list[int]]:
    """Converts a range of indices for each axis to the attributes of the `slice` op."""
    # A step may be any Python integer, but only one between two indices has to be kept.
    spans = [s if len(s) > 1 else range(s[0], s[0] + 1) if s else range(0) for s in spans]
    return {
        "start": [span.start for span in spans],
        # As an index, -1 would count from the end.
        "stop": [span.stop if span.stop >= 0 else -(2**63) for span in spans],
        "step": [span.step for span in spans],
    }
