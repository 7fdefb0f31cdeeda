"""The normalisation layers of neural networks."""

import math
from collections.abc import Sequence

from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import Dtype, inexact_dtype, working_dtype
from ndwire.ops.families.elementwise import REAL
from ndwire.ops.record import Composite, Input, X
from ndwire.ops.spec import Spec, invalid, normalise_axis, require_fits, require_kind, result_dtype
from ndwire.ops.term import Term

_EPS = Attribute("eps", "float", "It is added under the square root.", default=1e-5)
_AXIS = Attribute("axis", "int", "This axis and all after it are normalised together.", default=-1)
_WEIGHT = Input("weight", "A factor that broadcasts to x.", optional=True, flows=True)
_BIAS = Input("bias", "A term that broadcasts to x.", optional=True, flows=True)
_CHANNELS = (
    Input("weight", "A factor for each channel.", optional=True, flows=True),
    Input("bias", "A term for each channel.", optional=True, flows=True),
)
_IMAGES = Input("x", "Its shape is `[batch, channels, ...]`.", flows=True)
_PRECISION = "Half precision is computed in float32, and rounded once."


def float_result(**operands: Spec | None) -> Dtype:
    """Requires real operands, and finds the float dtype that those present promote to."""
    present = {name: x for name, x in operands.items() if x}
    for name, x in present.items():
        require_kind(name, x.dtype, REAL)
    return inexact_dtype(result_dtype(*present.values()))


def centre(x: Term, axes: Sequence[int]) -> tuple[Term, Term]:
    """Gives x less its mean along the axes, and that mean."""
    mean = x.op("mean", axis=axes, keepdims=True)
    return x - mean, mean


def inverse_rms(x: Term, axes: Sequence[int], eps: float) -> Term:
    """Computes `1 / sqrt(mean(x ** 2) + eps)` along the axes, which it keeps."""
    return 1 / ((x * x).op("mean", axis=axes, keepdims=True) + eps).op("sqrt")


def affine(x: Term, weight: Term | None, bias: Term | None, dtype: Dtype) -> Term:
    """Computes `x * weight + bias` in x's dtype, and rounds that to `dtype`."""
    for name, each in (("weight", weight), ("bias", bias)):
        if each:
            require_fits(name, each, x.shape)
    x = x * weight.astype(x.dtype) if weight else x
    return (x + bias.astype(x.dtype) if bias else x).astype(dtype)


def _per_channel(x: Term, **vectors: Term | None) -> list[Term | None]:
    """Lays each vector along x's channels."""
    if x.ndim < 2:
        raise invalid(f"x needs a batch axis and a channel axis, but its shape is {list(x.shape)}")
    for name, each in vectors.items():
        if each and each.shape != x.shape[1:2]:
            raise invalid(f"{name} must have the shape [{x.shape[1]}], not {list(each.shape)}")
    return [each and each.along(1, x.ndim) for each in vectors.values()]


def _layer_norm(x: Term, weight: Term | None, bias: Term | None, *, axis: int, eps: float) -> Term:
    dtype = float_result(x=x, weight=weight, bias=bias)
    axes = range(normalise_axis(axis, x), x.ndim)
    centred, _ = centre(x.astype(working_dtype(dtype)), axes)
    return affine(centred * inverse_rms(centred, axes, eps), weight, bias, dtype)


def _rms_norm(x: Term, weight: Term | None, *, axis: int, eps: float) -> Term:
    dtype = float_result(x=x, weight=weight)
    axes, x = range(normalise_axis(axis, x), x.ndim), x.astype(working_dtype(dtype))
    return affine(x * inverse_rms(x, axes, eps), weight, None, dtype)


def _group_norm(
    x: Term, weight: Term | None, bias: Term | None, *, groups: int, eps: float
) -> Term:
    dtype = float_result(x=x, weight=weight, bias=bias)
    weight, bias = _per_channel(x, weight=weight, bias=bias)
    if groups < 1 or x.shape[1] % groups:
        raise invalid(f"groups must divide the {x.shape[1]} channels, and {groups} does not")
    grouped = x.reshape((x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    normal = grouped.astype(working_dtype(dtype)).op("layer_norm", eps=eps)
    return affine(normal.reshape(x.shape), weight, bias, dtype)


def _batch_norm(
    x: Term,
    weight: Term | None,
    bias: Term | None,
    mean: Term | None,
    variance: Term | None,
    *,
    eps: float,
) -> Term:
    vectors = {"weight": weight, "bias": bias, "mean": mean, "variance": variance}
    dtype = float_result(x=x, **vectors)
    weight, bias, mean, variance = _per_channel(x, **vectors)
    x = x.astype(working_dtype(dtype))
    if mean and variance:
        centred, factor = x - mean.astype(x.dtype), 1 / (variance.astype(x.dtype) + eps).op("sqrt")
    elif mean or variance:
        raise invalid("give both mean and variance, or neither")
    else:
        axes = (0, *range(2, x.ndim))
        centred, _ = centre(x, axes)
        factor = inverse_rms(centred, axes, eps)
    return affine(centred, factor * weight.astype(x.dtype) if weight else factor, bias, dtype)


OPS = (
    Composite(
        "layer_norm",
        "(x - mean) / sqrt(variance + eps) * weight + bias, over x's last axes.",
        _PRECISION,
        inputs=(X, _WEIGHT, _BIAS),
        attributes=(_AXIS, _EPS),
        expand=_layer_norm,
    ),
    Composite(
        "rms_norm",
        "x / sqrt(mean(x ** 2) + eps) * weight, over x's last axes.",
        _PRECISION,
        inputs=(X, _WEIGHT),
        attributes=(_AXIS, _EPS),
        expand=_rms_norm,
    ),
    Composite(
        "group_norm",
        "Normalises each group of channels of each item to mean 0 and variance 1.",
        f"With a group for each channel, this is instance normalisation. {_PRECISION}",
        inputs=(_IMAGES, *_CHANNELS),
        attributes=(Attribute("groups", "int", "It divides the channels.", required=True), _EPS),
        expand=_group_norm,
    ),
    Composite(
        "batch_norm",
        "(x - mean) / sqrt(variance + eps) * weight + bias, for each channel.",
        f"Without `mean` and `variance`, it uses those of the batch, as in training. {_PRECISION}",
        inputs=(
            _IMAGES,
            *_CHANNELS,
            Input("mean", "Each channel's mean.", optional=True, flows=True),
            Input("variance", "Each channel's variance.", optional=True, flows=True),
        ),
        attributes=(_EPS,),
        expand=_batch_norm,
    ),
)
