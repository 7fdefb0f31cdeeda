"""The bounds on a model, and on the work of lowering it."""

MAX_MODEL_BYTES = 2**31 - 1
MAX_FIELDS = 1_000_000
"""Protobuf fields, each of which may take a hundred times its size once it is parsed."""
MAX_NODES = 100_000
"""With every call of a function expanded, and every turn of an unrolled loop."""
MAX_STEPS = 200_000
MAX_NESTING = 24
"""Of subgraphs and calls of functions, together."""
MAX_SEQUENCE = 10_000
"""The tensors in a sequence, and the turns of a loop that is unrolled."""
MAX_SECONDS = 20.0
"""Of processor time, for one lowering."""
MAX_FOLDED_BYTES = 128 << 20
"""All that one lowering computes ahead of the run."""
MAX_FOLDED_FLOPS = 1e10
SMALL_BYTES = 1024
"""A tensor of up to this size stays in the model's structure."""
