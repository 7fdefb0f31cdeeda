"""Estimates the memory that a graph's own description takes, for the caches that keep graphs."""

from collections.abc import Sequence

from ndwire.ops.record import Step
from ndwire.ops.subgraph import functions

# Rounded up from measurements of a graph with its plan, and of one with its message.
_GRAPH_BYTES, _STEP_BYTES, _INPUT_BYTES, _OPERAND_BYTES = 16 << 10, 2048, 512, 64


def graph_bytes(steps: Sequence[Step], inputs: int) -> int:
    """Estimates the bytes of these steps and that many inputs, leaving out their tensors."""
    operands = sum([len(step.inputs) for step in steps])
    nested = sum([f.size for step in steps if step.op.parameters for f in functions(step.attrs)])
    return (
        _GRAPH_BYTES
        + _STEP_BYTES * (len(steps) + nested)
        + _INPUT_BYTES * inputs
        + _OPERAND_BYTES * operands
    )
