"""Special functions, with SciPy's names and conventions."""

import math
from functools import partial

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import blockwise_cost
from ndwire.ops.dtypes import inexact_dtype, is_half
from ndwire.ops.families.elementwise import REAL, elementwise, times
from ndwire.ops.families.reduction import AXES, KEEPDIMS, reduced_axes, reduced_shape
from ndwire.ops.record import Composite, Cost, Input, Primitive, Step, X
from ndwire.ops.spec import Shape, Spec, invalid, require_kind
from ndwire.ops.term import Term

_function = partial(elementwise, kinds=REAL, result=inexact_dtype, flops=400)


def _infer_polygamma(x: Spec, *, n: int) -> Spec:
    require_kind("x", x.dtype, REAL)
    if not 0 <= n <= 170:
        raise invalid(f"n must be from 0 to 170, not {n}")
    return Spec(inexact_dtype(x.dtype), x.shape)


def _with_peak(x: Term, axis: Shape | None) -> tuple[Term, Term]:
    """Converts x to its working dtype, and finds its largest element, as a constant."""
    require_kind("x", x.dtype, REAL)
    x = x.astype(inexact_dtype(x.dtype)).widen()
    return x, x.op("stop_gradient").op("max" if x.size else "sum", axis=axis, keepdims=True)


def _logsumexp(x: Term, *, axis: Shape | None, keepdims: bool) -> Term:
    wide, peak = _with_peak(x, axis)
    is_infinite = peak.op("isinf")
    total = (wide - is_infinite.choose(0, peak)).op("exp").sum(axis, keepdims=True)
    # An infinite peak is the result. Adding 1 keeps the 0 / 0 of a row of -inf from its gradient.
    out = ((total + is_infinite).op("log") + peak).astype(inexact_dtype(x.dtype))
    return out.reshape(reduced_shape(x, reduced_axes(x, axis), keepdims))


def _infer_softmax(x: Spec, *, axis: Shape | None) -> Spec:
    require_kind("x", x.dtype, REAL)
    reduced_axes(x, axis)
    return Spec(inexact_dtype(x.dtype), x.shape)


def _softmax_cost(step: Step, x: Spec) -> Cost:
    rows = math.prod(reduced_shape(x, reduced_axes(x, step.attrs["axis"])))
    widened = 4 * x.size if is_half(x.dtype) else 0
    scratch = widened + 32 * rows + min(32 * rows, 32 << 20)
    return Cost(flops=24 * x.size, bytes=6 * step.out.nbytes, launches=6, scratch=scratch)


def _softmax_vjp(g: Term, out: Term, x: Term, *, axis: Shape | None) -> Term:
    # A row that is all -inf is NaN, which is kept from the gradient.
    weights = x.equal(-math.inf).choose(0, out)
    return weights * (g - (g * weights).sum(axis, keepdims=True))


def _log_softmax(x: Term, *, axis: Shape | None) -> Term:
    wide, peak = _with_peak(x, axis)
    shifted = wide - peak.op("isfinite").choose(peak, 0)
    total = shifted.op("exp").sum(axis, keepdims=True)
    # A row that is all -inf has a total of 0. This keeps the logarithm's 0 / 0 from its gradient.
    return (shifted - total.equal(0).choose(0, total).op("log")).astype(inexact_dtype(x.dtype))


def _i1_derivative(out: Term, x: Term) -> Term:
    return x.equal(0).choose(0.5, x.op("i0") - out / x.nonzero_or_one())


OPS = (
    _function(
        "erf", "The error function.", x=times(lambda out, x: (-x * x).op("exp") * 2 / math.pi**0.5)
    ),
    _function("expit", "1 / (1 + exp(-x)).", x=times(lambda out, x: out * (-x).op("expit"))),
    _function(
        "gammaln",
        "The logarithm of the gamma function's magnitude.",
        x=times(lambda out, x: x.op("polygamma", n=0)),
    ),
    _function(
        "i0",
        "The modified Bessel function of the first kind, of order 0.",
        x=times(lambda out, x: x.op("i1")),
    ),
    _function(
        "i1", "The modified Bessel function of the first kind, of order 1.", x=times(_i1_derivative)
    ),
    Primitive(
        "polygamma",
        "Derivative n + 1 of gammaln.",
        inputs=(
            Input("x", "A real tensor.", vjp=lambda g, out, x, n: g * x.op("polygamma", n=n + 1)),
        ),
        infer=_infer_polygamma,
        cost=partial(blockwise_cost, flops=4000),
        widens=True,
        attributes=(Attribute("n", "int", "0 gives the digamma function.", default=0),),
        batching=batching.ELEMENTWISE,
        is_elementwise=True,
        returns_new_memory=True,
    ),
    Primitive(
        "softmax",
        "exp(x) / sum(exp(x)), without overflow.",
        inputs=(Input("x", "A tensor.", vjp=_softmax_vjp),),
        infer=_infer_softmax,
        cost=_softmax_cost,
        widens=True,
        attributes=(AXES,),
        batching=batching.REDUCTION,
        returns_new_memory=True,
    ),
    Composite(
        "log_softmax", "x - logsumexp(x).", inputs=(X,), expand=_log_softmax, attributes=(AXES,)
    ),
    Composite(
        "logsumexp",
        "log(sum(exp(x))), without overflow.",
        "No elements give -inf.",
        inputs=(X,),
        expand=_logsumexp,
        attributes=(AXES, KEEPDIMS),
    ),
)
