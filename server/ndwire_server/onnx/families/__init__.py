"""The rules that lower ONNX's ops, one family to a module. Importing a module registers them."""

from ndwire_server.onnx.families import (
    activations,
    arithmetic,
    constants,
    control_flow,
    detection,
    indexing,
    normalisation,
    products,
    quantisation,
    recurrent,
    reductions,
    regions,
    resampling,
    sequences,
    shapes,
    signals,
    transformer,
    windows,
)
from ndwire_server.onnx.rules import EXPANDED, RULES, expanded

__all__ = ["DTYPE_ATTRIBUTES", "EXPANDED", "FAMILIES", "RULES"]

FAMILIES = (
    activations,
    arithmetic,
    constants,
    control_flow,
    detection,
    indexing,
    normalisation,
    products,
    quantisation,
    recurrent,
    reductions,
    regions,
    resampling,
    sequences,
    shapes,
    signals,
    transformer,
    windows,
)

expanded(
    *("AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad"),
    *("DynamicQuantizeLinear", "GeGLU", "GroupedMatMul", "HammingWindow"),
    *("HannWindow", "LinearAttention", "LogCumSumExp", "NegativeLogLikelihoodLoss"),
    *("Pack", "SequenceMap", "SoftmaxCrossEntropyLoss", "SwiGLU"),
    "Unpack",
)
expanded("FlexAttention", domain="ai.onnx.preview")

DTYPE_ATTRIBUTES = frozenset({"output_datatype", "output_type", "softmax_precision", "stash_type"})
"""The attributes of expanded ops that name a dtype."""
