"""The rules that lower ONNX's ops, one family to a module. Importing a module registers them."""

from ndwire_server.onnx.families import (
    activations,
    arithmetic,
    constants,
    control_flow,
    detection,
    indexing,
    products,
    quantisation,
    recurrent,
    reductions,
    regions,
    sequences,
    shapes,
    signals,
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
    products,
    quantisation,
    recurrent,
    reductions,
    regions,
    sequences,
    shapes,
    signals,
)

expanded(
    *("AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad"),
    *("DynamicQuantizeLinear", "GeGLU", "Gelu", "GroupNormalization", "GroupedMatMul"),
    *("HammingWindow", "HannWindow", "LayerNormalization", "LinearAttention", "LogCumSumExp"),
    *("MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "Pack", "RMSNormalization"),
    *("RotaryEmbedding", "SequenceMap", "SoftmaxCrossEntropyLoss", "SwiGLU", "Unpack"),
)
expanded("FlexAttention", domain="ai.onnx.preview")

DTYPE_ATTRIBUTES = frozenset({"output_datatype", "output_type", "softmax_precision", "stash_type"})
"""The attributes of expanded ops that name a dtype."""
