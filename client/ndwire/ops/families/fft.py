"""Discrete Fourier transforms."""

import math
import sys
from collections.abc import Callable

from ndwire.errors import quote
from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import ROW_BYTES, rowwise_cost
from ndwire.ops.dtypes import FLOAT64, Dtype, complex_dtype, real_dtype
from ndwire.ops.families.creation import DTYPE, dtype_or
from ndwire.ops.families.elementwise import REAL
from ndwire.ops.families.reduction import reduced_axes
from ndwire.ops.record import Composite, Cost, Input, Primitive, Step, VjpRule, X
from ndwire.ops.spec import Shape, Spec, invalid, normalise_axis, require_kind, resized
from ndwire.ops.term import Emit, Term

# The scaling that makes the opposite transform the adjoint.
_ADJOINT = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_NORM = Attribute(
    "norm", "text", "Which direction is divided by n.", default="backward", choices=tuple(_ADJOINT)
)
_ONE_AXIS = (
    Attribute("n", "int", "The signal's length. x is cut short or padded with zeros to suit."),
    Attribute("axis", "int", "The axis.", default=-1),
    _NORM,
)
_PRECISION = "Single precision stays single, half becomes single, and integers become double."


def _length(x: Spec, n: int | None, axis: int, from_half: bool = False) -> int:
    """Finds and checks the signal's length. With `from_half`, x holds half of the spectrum."""
    size = x.shape[normalise_axis(axis, x)]
    if n is None:
        n = 2 * (size - 1) if from_half else size
    if n < 1:
        raise invalid(f"the transform of the shape {list(x.shape)} needs 1 or more points, not {n}")
    return n


def _infer_complex(x: Spec, *, n: int | None, axis: int, norm: str) -> Spec:
    n = _length(x, n, axis)
    return Spec(complex_dtype(x.dtype), resized(x.shape, axis % x.ndim, n))


def _infer_rfft(x: Spec, *, n: int | None, axis: int, norm: str) -> Spec:
    require_kind("x", x.dtype, REAL)
    n = _length(x, n, axis)
    return Spec(complex_dtype(x.dtype), resized(x.shape, axis % x.ndim, n // 2 + 1))


def _infer_irfft(x: Spec, *, n: int | None, axis: int, norm: str) -> Spec:
    n = _length(x, n, axis, from_half=True)
    return Spec(real_dtype(complex_dtype(x.dtype)), resized(x.shape, axis % x.ndim, n))


def _cost(step: Step, x: Spec) -> Cost:
    axis = step.attrs["axis"]
    larger = max(x, step.out, key=lambda each: each.size)
    length = step.attrs["n"] or larger.shape[axis]
    # A length with a large prime factor is done as a convolution, of about twice the size.
    is_smooth = pow(2 * 3 * 5 * 7 * 11, 64, length) == 0
    scratch = (6 if is_smooth else ROW_BYTES // 16) * complex_dtype(x.dtype).itemsize
    return rowwise_cost(larger, larger.shape[axis], 100 * length.bit_length(), scratch)


def _adjoint(op: str) -> VjpRule:
    """Makes the gradient rule that applies the opposite transform, `op`."""

    def vjp(g: Term, out: Term, x: Term, *, n: int | None, axis: int, norm: str) -> Term:
        transformed = g.op(op, n=_length(x, n, axis), axis=axis, norm=_ADJOINT[norm])
        return transformed.resize(axis, x.shape[axis])

    return vjp


def _irfft_vjp(g: Term, out: Term, x: Term, *, n: int | None, axis: int, norm: str) -> Term:
    half = g.op("rfft", axis=axis, norm=_ADJOINT[norm])
    # Every term but the first and the middle one also stands for its mirror image.
    index = g.emit("arange", stop=half.shape[axis]).along(axis, g.ndim)
    mirrored = (index > 0) & (index < g.shape[axis] / 2)
    return mirrored.choose(half * 2, half).resize(axis, x.shape[axis])


def _transform(name: str, summary: str, *, infer: Callable[..., Spec], vjp: VjpRule) -> Primitive:
    """Makes the record of a transform along one axis."""
    inputs = (Input("x", "A tensor.", vjp=vjp),)
    return Primitive(
        name,
        summary,
        _PRECISION,
        inputs=inputs,
        infer=infer,
        cost=_cost,
        attributes=_ONE_AXIS,
        batching=batching.ALONG_AXIS,
        returns_new_memory=True,
    )


def _nd_transform(name: str, last: str, others: str) -> Composite:
    """Makes the record of a transform that is `last` on its last axis, and `others` elsewhere."""

    def expand(x: Term, *, s: Shape | None, axes: Shape | None, norm: str) -> Term:
        if axes is None:
            axes = tuple(range(-len(s), 0) if s is not None else range(x.ndim))
        axes = reduced_axes(x, axes)
        if s is not None and len(s) != len(axes):
            raise invalid(
                f"s {quote(list(s))} must have a length for each of the axes {list(axes)}"
            )
        if not axes and last != others:
            raise invalid("it needs at least one axis")
        lengths = [None] * len(axes) if s is None else s
        plan = [
            (last if axis == axes[-1] else others, axis, x.shape[axis] if n == -1 else n)
            for axis, n in zip(axes, lengths, strict=True)
        ]
        # The real side of a real transform is at its last axis.
        for op, axis, n in plan if last == "irfft" else plan[::-1]:
            x = x.op(op, n=n, axis=axis, norm=norm)
        return x.astype(complex_dtype(x.dtype)) if not axes else x

    rest = "" if last == others else f" on the last, and `{others}` on the others"
    return Composite(
        name,
        f"Over several axes, `{last}`{rest}.",
        "The axes are transformed in turn, and each result must be within the dtype's range.",
        inputs=(X,),
        expand=expand,
        attributes=(
            Attribute("s", "ints", "The signal's length along each axis. -1 is x's own."),
            Attribute("axes", "ints", "The axes: if unset all, or the last ones that s covers."),
            _NORM,
        ),
    )


def _frequencies(name: str, transform: str) -> Composite:
    def expand(emit: Emit, *, n: int, d: float, dtype: Dtype | None) -> Term:
        if n < 1 or not d:
            raise invalid(f"n must be 1 or more, and d not 0, not {n} and {d}")
        require_kind("dtype", dtype := dtype_or(dtype, FLOAT64), "f")
        if transform == "rfft":
            cycles = emit("arange", stop=n // 2 + 1)
        else:
            cycles = emit("arange", start=-(n // 2), stop=n - n // 2).op("ifftshift")
        spacing = 1 / (n * d)
        is_normal = sys.float_info.min <= abs(spacing) < math.inf
        return (cycles * spacing if is_normal else cycles / n / d).astype(dtype)

    attributes = (
        Attribute("n", "int", "The signal's length.", required=True),
        Attribute("d", "float", "The spacing of its samples.", default=1.0),
        DTYPE,
    )
    summary = f"The frequency of each term of `{transform}`."
    return Composite(name, summary, inputs=(), expand=expand, attributes=attributes)


def _shift(name: str, summary: str, sign: int) -> Composite:
    def expand(x: Term, *, axes: Shape | None) -> Term:
        axes = reduced_axes(x, axes)
        return x.op("roll", shift=[sign * (x.shape[axis] // 2) for axis in axes], axis=axes)

    attributes = (Attribute("axes", "ints", "The axes: all if unset."),)
    return Composite(name, summary, inputs=(X,), expand=expand, attributes=attributes)


OPS = (
    _transform("fft", "The Fourier transform.", infer=_infer_complex, vjp=_adjoint("ifft")),
    _transform("ifft", "The inverse of `fft`.", infer=_infer_complex, vjp=_adjoint("fft")),
    _transform(
        "rfft",
        "The first n // 2 + 1 terms of a real x's `fft`.",
        infer=_infer_rfft,
        vjp=_adjoint("ifft"),
    ),
    _transform(
        "irfft", "The inverse of `rfft`. n is even if unset.", infer=_infer_irfft, vjp=_irfft_vjp
    ),
    Composite(
        "hfft",
        "The real transform of a Hermitian signal, from its first half.",
        inputs=(X,),
        expand=lambda x, norm, **attrs: x.conj().op("irfft", norm=_ADJOINT[norm], **attrs),
        attributes=_ONE_AXIS,
    ),
    Composite(
        "ihfft",
        "The inverse of `hfft`.",
        inputs=(X,),
        expand=lambda x, norm, **attrs: x.op("rfft", norm=_ADJOINT[norm], **attrs).conj(),
        attributes=_ONE_AXIS,
    ),
    _nd_transform("fftn", "fft", "fft"),
    _nd_transform("ifftn", "ifft", "ifft"),
    _nd_transform("rfftn", "rfft", "fft"),
    _nd_transform("irfftn", "irfft", "ifft"),
    _frequencies("fftfreq", "fft"),
    _frequencies("rfftfreq", "rfft"),
    _shift("fftshift", "Moves the zero frequency to the middle.", 1),
    _shift("ifftshift", "The inverse of `fftshift`.", -1),
)
