"""Pieces that gradient rules are built from. Each adds a step only if it changes something."""

from ndwire.ops.dtypes import Dtype, working_dtype
from ndwire.ops.record import Emit
from ndwire.ops.spec import Shape, Spec, stretched_axes


def reshape(emit: Emit, x: Spec, shape: Shape) -> Spec:
    # A 0 in `shape` is safe: x is then empty, so it is a plain zero.
    return x if x.shape == shape else emit("reshape", x, shape=shape)


def permute(emit: Emit, x: Spec, axes: tuple[int, ...]) -> Spec:
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(emit, x, tuple(x.shape[axis] for axis in axes))
    return emit("permute_dims", x, axes=axes)


def conj(emit: Emit, x: Spec) -> Spec:
    return emit("conj", x) if x.dtype.kind == "c" else x


def cast(emit: Emit, x: Spec, dtype: Dtype) -> Spec:
    return x if x.dtype == dtype and not x.weak else emit("astype", x, dtype=dtype)


def widen(emit: Emit, x: Spec) -> Spec:
    """Half precision as float32, so that a rule of several steps rounds only at its end."""
    return cast(emit, x, working_dtype(x.dtype))


def fit(emit: Emit, gradient: Spec, x: Spec) -> Spec:
    """Undoes broadcasting and promotion, which gives a gradient its input's shape and dtype."""
    if gradient.dtype.kind == "c" and x.dtype.kind != "c":
        gradient = emit("real", gradient)
    if axes := stretched_axes(x.shape, gradient.shape):
        gradient = emit("sum", gradient, axis=axes)
    return cast(emit, reshape(emit, gradient, x.shape), x.dtype)


def passthrough(emit: Emit, step: object, g: Spec, *inputs: Spec | None) -> Spec:
    """The rule of an op that only broadcasts or converts, which `fit` undoes."""
    return g
