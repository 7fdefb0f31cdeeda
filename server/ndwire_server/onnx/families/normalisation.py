"""Normalisation layers. Their statistics are in float32 or better, whatever `stash_type` says."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ndwire.ops.dtypes import Dtype, working_dtype
from ndwire.ops.families.normalisation import centre, inverse_rms
from ndwire.ops.families.pooling import window_sums
from ndwire.ops.term import Term
from ndwire.ops.windows import window_over
from ndwire_server.onnx.rules import Node, rule


def _stashed(x: Term, stash_type: Dtype | None) -> Term:
    """Converts x to float64 if the statistics are to be in that."""
    is_wider = stash_type is not None and stash_type.itemsize > working_dtype(x.dtype).itemsize
    return x.astype(stash_type) if stash_type is not None and is_wider else x


@rule("LayerNormalization")
def _layer_normalization(
    node: Node,
    x: Term,
    scale: Term,
    bias: Term | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Dtype,
) -> tuple[Term, ...]:
    wide = _stashed(x, stash_type)
    out = wide.op("layer_norm", scale, bias, axis=axis, eps=epsilon).astype(x.dtype)
    if not (node.wants(1) or node.wants(2)):
        return (out,)
    axes = range(axis % x.ndim, x.ndim)
    centred, mean = centre(wide.widen(), axes)
    return out, mean.astype(stash_type), inverse_rms(centred, axes, epsilon).astype(stash_type)


@rule("RMSNormalization")
def _rms_normalization(
    node: Node, x: Term, scale: Term, *, axis: int, epsilon: float, stash_type: Dtype
) -> Term:
    return _stashed(x, stash_type).op("rms_norm", scale, axis=axis, eps=epsilon).astype(scale.dtype)


@rule("GroupNormalization")
def _group_normalization(
    node: Node,
    x: Term,
    scale: Term,
    bias: Term,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: Dtype | None = None,
) -> Term:
    if scale.size == num_groups and node.opset < 21:
        # These opsets have a scale and a bias for each group.
        shape = num_groups, x.shape[1] // num_groups
        scale, bias = (each.with_axis(1).expand(shape).flatten() for each in (scale, bias))
    wide = _stashed(x, stash_type)
    return wide.op("group_norm", scale, bias, groups=num_groups, eps=epsilon).astype(x.dtype)


@rule("InstanceNormalization")
def _instance_normalization(
    node: Node, x: Term, scale: Term, bias: Term, *, epsilon: float
) -> Term:
    return x.op("group_norm", scale, bias, groups=x.shape[1], eps=epsilon)


def _check_training(attributes: Mapping[str, Any], outputs: int) -> str | None:
    is_old_training = outputs > 1 and not attributes.get("training_mode")
    return "statistics as outputs, but no training_mode" if is_old_training else None


@rule("BatchNormalization", check=_check_training)
def _batch_normalization(
    node: Node,
    x: Term,
    scale: Term,
    bias: Term,
    mean: Term,
    variance: Term,
    *,
    epsilon: float,
    momentum: float,
    training_mode: Literal[0, 1] = 0,
) -> tuple[Term, ...]:
    images = x.with_axis(1) if x.ndim == 1 else x
    given = () if training_mode else (mean, variance)
    out = images.op("batch_norm", scale, bias, *given, eps=epsilon).astype(x.dtype).reshape(x.shape)
    if not training_mode:
        return (out,)
    axes = (0, *range(2, images.ndim))
    running = (
        (old * momentum + images.widen().op(name, axis=axes) * (1 - momentum)).astype(old.dtype)
        for name, old in (("mean", mean), ("var", variance))
    )
    return (out, *running)


@rule("LpNormalization")
def _lp_normalization(node: Node, x: Term, *, axis: int, p: Literal[1, 2]) -> Term:
    norm = x.widen().op("vector_norm", axis=axis, keepdims=True, ord=p)
    return (x / norm.nonzero_or_one()).astype(x.dtype)


@rule("MeanVarianceNormalization")
def _mean_variance_normalization(
    node: Node, x: Term, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Term:
    axes = axes or range(x.ndim)
    centred, _ = centre(x.widen(), axes)
    deviation = x.widen().op("std", axis=axes, keepdims=True)
    return (centred / (deviation + epsilon)).astype(x.dtype)


@rule("LRN")
def _local_response(
    node: Node, x: Term, *, size: int, alpha: float, beta: float, bias: float
) -> Term:
    count, channels = x.shape[:2]
    # The channels become a spatial axis, for a window to slide along.
    squares = (
        x.widen().op("square").reshape((count, 1, channels, x.size // max(count * channels, 1)))
    )
    window = window_over(squares, (size, 1), None, None, ((size - 1) // 2, 0, size // 2, 0))
    sums = window_sums(squares, window, squares.shape[2:]).reshape(x.shape)
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)
