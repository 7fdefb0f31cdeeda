"""Ops that combine elements along axes."""

from ndwire.ops.attributes import Attribute
from ndwire.ops.compose import reshape
from ndwire.ops.dtypes import INT64, UINT64, Dtype
from ndwire.ops.record import Cost, Emit, Input, Op, Step
from ndwire.ops.spec import Shape, Spec, invalid, normalise_axes


def reduced_axes(x: Spec, axis: Shape | None) -> Shape:
    return tuple(range(x.ndim)) if axis is None else normalise_axes(axis, x, "axis")


def kept_shape(x: Spec, axes: Shape) -> Shape:
    """x's shape with a 1 in place of each reduced axis."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _infer(x: Spec, *, axis: Shape | None, keepdims: bool, dtype: Dtype | None) -> Spec:
    axes = reduced_axes(x, axis)
    if dtype is None:
        dtype = {"b": INT64, "i": INT64, "u": UINT64}.get(x.dtype.kind, x.dtype)
    elif x.dtype.kind == "c" and dtype.kind != "c":
        raise invalid(f"x is {x.dtype} and dtype is {dtype}; take its real part first")
    if keepdims:
        return Spec(dtype, kept_shape(x, axes))
    return Spec(dtype, [size for index, size in enumerate(x.shape) if index not in axes])


def _cost(step: Step, x: Spec) -> Cost:
    out = step.out
    return Cost(
        flops=x.size,
        bytes=x.nbytes + out.nbytes,
        # Each core holds a tile of totals and one of terms, in double precision.
        scratch=min(32 * out.size, 32 << 20),
    )


def _vjp(emit: Emit, step: Step, g: Spec, x: Spec) -> Spec:
    g = reshape(emit, g, kept_shape(x, reduced_axes(x, step.attrs["axis"])))
    return emit("expand_as", g, target_shape=x.shape)


OPS = (
    Op(
        "sum",
        "Adds up elements along axes.",
        "Signed integers and bool give int64, and unsigned integers give uint64. Floats are "
        "summed in double precision and rounded once. The sum of no elements is 0.",
        (Input("x", "A tensor.", vjp=_vjp),),
        _infer,
        _cost,
        (
            Attribute("axis", "ints", "The axes to sum over: all if unset, none if empty."),
            Attribute("keepdims", "bool", "Keep each summed axis, with size 1.", False),
            Attribute("dtype", "dtype", "The result's dtype, in place of the rule above."),
        ),
    ),
)
