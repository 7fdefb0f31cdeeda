"""Attention, rotary embeddings and gelu."""

import math
from functools import reduce
from typing import Literal

from ndwire.ops.dtypes import BOOL, Dtype
from ndwire.ops.families.transformer import additive, attend, by_heads
from ndwire.ops.spec import invalid, require_fits
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule


@rule("Gelu")
def _gelu(node: Node, x: Term, *, approximate: Literal["none", "tanh"]) -> Term:
    return x.op("gelu", approximate=approximate)


def _split_heads(x: Term, heads: int | None) -> Term:
    """Gives x the axes `[batch, heads, sequence, features]`, if it lacks the second."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise invalid(f"{x} needs 4 axes, or 3 and a number of heads that divides the last")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).move(2, 1)


def _join_heads(x: Term, ndim: int) -> Term:
    count, heads, length, features = x.shape
    return x if ndim == 4 else x.move(1, 2).reshape((count, length, heads * features))


def _lengthened(mask: Term, keys: int) -> Term:
    """Hides the keys that a mask is too short for."""
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    hidden = False if mask.dtype == BOOL else -math.inf
    shape = (*mask.shape[:-1], keys - mask.shape[-1])
    return mask.op("concat", mask.emit("full", hidden, shape=shape, dtype=mask.dtype), axis=-1)


@rule("Attention")
def _attention(
    node: Node,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    lengths: Term | None = None,
    *,
    is_causal: Literal[0, 1],
    softcap: float,
    qk_matmul_output_mode: Literal[0, 1, 2, 3],
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: Dtype | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Term, ...]:
    ndim, dtype, query = query.ndim, query.dtype, _split_heads(query, q_num_heads)
    key, value = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise invalid("it takes past_key and past_value, or nonpad_kv_seqlen, or neither")
    if past_key and past_value:
        key, value = past_key.op("concat", key, axis=2), past_value.op("concat", value, axis=2)
    queries, keys = query.shape[2], key.shape[2]
    query = query.widen()
    if softmax_precision is not None and softmax_precision.itemsize > query.dtype.itemsize:
        query = query.astype(softmax_precision)

    # Each query's position among the keys decides which of them it sees.
    own, other = node.emit("arange", stop=queries).with_axis(1), node.emit("arange", stop=keys)
    own = own + (lengths.along(0, 4) - queries if lengths else past_key.shape[2] if past_key else 0)
    seen = [other < lengths.along(0, 4)] if lengths else []
    if is_causal or right_window_size >= 0:
        seen.append(other - own <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        seen.append(own - other <= left_window_size)
    if mask:
        mask = additive(
            _lengthened(mask if mask.dtype == BOOL else mask.astype(query.dtype), keys), query.dtype
        )
    if seen:
        is_seen = reduce(Term.__and__, seen)
        mask = is_seen.choose(mask, -math.inf) if mask else additive(is_seen, query.dtype)

    if softcap <= 0 and not node.wants(3):
        out = query.op("attention", key, value, mask, scale=scale)
        return _join_heads(out.astype(dtype), ndim), key, value
    scaled = query * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = by_heads(scaled, key.astype(query.dtype), transpose_y=True)
    capped = (scores / softcap).op("tanh") * softcap if softcap > 0 else scores
    if mask:
        require_fits("attn_mask", mask, scores.shape)
    weights, blind = attend(capped, mask)
    weights = blind.choose(0, weights) if blind else weights
    out = _join_heads(by_heads(weights, value.astype(query.dtype)).astype(dtype), ndim)
    stages = scores, capped, capped + mask if mask else capped, weights
    return out, key, value, stages[qk_matmul_output_mode].astype(dtype)


@rule("RotaryEmbedding")
def _rotary_embedding(
    node: Node,
    x: Term,
    cos: Term,
    sin: Term,
    positions: Term | None = None,
    *,
    interleaved: Literal[0, 1] = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int | None = None,
) -> Term:
    heads = _split_heads(x, num_heads).widen()
    size = rotary_embedding_dim or heads.shape[3]
    if size > heads.shape[3] or {2 * cos.shape[-1], 2 * sin.shape[-1]} != {size}:
        raise invalid(f"the caches {cos} and {sin} cannot rotate {size} features of {x}")
    cos, sin = (
        (each.op("take", positions, axis=0) if positions else each).with_axis(-3)
        for each in (cos, sin)
    )
    if interleaved:
        real, imaginary = heads.cut(3, 0, size, 2), heads.cut(3, 1, size, 2)
    else:
        real, imaginary = heads.cut(3, 0, size // 2), heads.cut(3, size // 2, size)
    pair = cos * real - sin * imaginary, sin * real + cos * imaginary
    out = node.emit("stack", *pair, axis=3 + interleaved).reshape((*heads.shape[:3], size))
    if size < heads.shape[3]:
        out = out.op("concat", heads.cut(3, size, None), axis=3)
    return _join_heads(out.astype(x.dtype), x.ndim)
