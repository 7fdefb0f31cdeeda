"""The attention and the activation of a transformer."""

import math

from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import BOOL, Dtype, working_dtype
from ndwire.ops.families.normalisation import float_result
from ndwire.ops.record import Composite, Input, X
from ndwire.ops.spec import invalid, require_fits, require_kind, require_matrices
from ndwire.ops.term import Term


def _gelu(x: Term, *, approximate: str) -> Term:
    dtype = float_result(x=x)
    x = x.astype(working_dtype(dtype))
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        odd = (x * (x * x * (0.044715 * slope) + slope)).op("tanh")
    else:
        odd = (x * math.sqrt(0.5)).op("erf")
    return (x * 0.5 * (odd + 1)).astype(dtype)


def by_heads(x: Term, shared: Term, **attrs: object) -> Term:
    """Multiplies each head of x by its head of `shared`, which may have one for several of x's."""
    if min(x.ndim, shared.ndim) < 3 or x.shape[-3] == 1 or shared.shape[-3] in (1, x.shape[-3]):
        return x.op("matmul", shared, **attrs)
    (heads, rows, columns), groups = x.shape[-3:], shared.shape[-3]
    if not groups or heads % groups:
        raise invalid(f"the {groups} heads of key and value must divide the {heads} of query")
    # The heads of a group make one taller matrix, so nothing is repeated.
    tall = x.reshape((*x.shape[:-3], groups, heads // groups * rows, columns))
    out = tall.op("matmul", shared, **attrs)
    return out.reshape((*out.shape[:-3], heads, rows, out.shape[-1]))


def additive(mask: Term, dtype: Dtype) -> Term:
    """Converts a mask to what it adds to the scores: a bool one adds -inf where it is false."""
    if mask.dtype != BOOL:
        return mask.astype(dtype)
    return mask.choose(mask.emit("zeros", shape=(), dtype=dtype), -math.inf)


def attend(scores: Term, bias: Term | None) -> tuple[Term, Term | None]:
    """Gives the softmax of `scores + bias`, and which rows the bias leaves no key.

    The softmax of such a row is finite, and is to be replaced by zeros.
    """
    if not bias or not scores.size:
        return scores.op("softmax", axis=-1), None
    blind = bias.equal(-math.inf).op("all", axis=-1 if bias.ndim else None, keepdims=True)
    return (scores + blind.choose(0, bias)).op("softmax", axis=-1), blind


def _attention(
    query: Term, key: Term, value: Term, mask: Term | None, *, causal: bool, scale: float | None
) -> Term:
    operands = {"query": query, "key": key, "value": value}
    dtype = float_result(**operands)
    for name, x in operands.items():
        require_matrices(name, x)
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise invalid(
            "key must have the last size of query and as many rows as value, but query, key and "
            f"value are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    query, key, value = (x.astype(working_dtype(dtype)) for x in operands.values())
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    scores, bias = by_heads(query * scale, key, transpose_y=True), None
    if mask:
        require_kind("mask", mask.dtype, "bf")
        require_fits("mask", mask, scores.shape)
        bias = additive(mask, scores.dtype)
    if causal:
        rows, columns = (query.emit("arange", stop=size) for size in scores.shape[-2:])
        is_seen = columns <= rows.with_axis(1)
        bias = is_seen.choose(bias, -math.inf) if bias else additive(is_seen, scores.dtype)
    weights, blind = (
        attend(scores, bias) if mask else attend(scores + bias if bias else scores, None)
    )
    out = by_heads(weights, value)
    return (blind.choose(0, out) if blind else out).astype(dtype)


OPS = (
    Composite(
        "gelu",
        "x times the standard normal distribution function of x.",
        "It is `x / 2 * (1 + erf(x / sqrt(2)))`, so far below 0 its error is small beside x, and "
        "not beside the result.",
        inputs=(X,),
        attributes=(
            Attribute(
                "approximate",
                "text",
                "`tanh` puts `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))` in place of erf.",
                default="none",
                choices=("none", "tanh"),
            ),
        ),
        expand=_gelu,
    ),
    Composite(
        "attention",
        "softmax(scale * query @ key.T + mask) @ value.",
        "The leading axes broadcast. Key and value may also have fewer heads than query, and each "
        "then serves that many consecutive ones. A query that may see no key gives zeros. Half "
        "precision is computed in float32.",
        inputs=(
            Input("query", "Its shape is `[..., heads, queries, features]`.", flows=True),
            Input("key", "Its shape is `[..., heads, keys, features]`.", flows=True),
            Input("value", "Its shape is `[..., heads, keys, results]`.", flows=True),
            Input(
                "mask",
                "It broadcasts to `[..., heads, queries, keys]`. A bool mask is true where a query "
                "may see a key, and a float one is added to the scores.",
                optional=True,
                flows=True,
            ),
        ),
        attributes=(
            Attribute("causal", "bool", "Query i sees only keys 0 to i.", default=False),
            Attribute("scale", "float", "If unset, `1 / sqrt(features)`."),
        ),
        expand=_attention,
    ),
)
