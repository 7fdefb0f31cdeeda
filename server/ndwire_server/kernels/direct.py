"""What a direct call is: one call of the array library that stands in for a small step's kernel.

A family of kernels may list, in `DIRECT_CALLS`, a function for an op that chooses the call. The
compiler asks it once for each step of a plan, and then makes the call in every run.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ndwire.ops.dtypes import Dtype, is_half
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels.device import Device, DeviceArray

_MAX_ELEMENTS = 1 << 16


class DirectCall(NamedTuple):
    """A function that gives the same result as a step's kernel.

    If it raises an `Error`, it must have changed nothing, since the kernel is then run instead.
    """

    function: Callable[..., DeviceArray]
    """It takes an array for each input whose elements are read, three at most, and returns the
    step's one output as an array. It outlives the run, so it must not hold the `Device`."""
    conversions: Sequence[tuple[int, Dtype]] = ()
    """The index of each operand that has to be converted first, and its new dtype."""
    needs_row_major: bool = False
    """It is of use only if the first operand is row-major, and touches only a part of that."""


Chooser: TypeAlias = Callable[..., DirectCall | None]
"""`choose(device, step, *input_specs)` picks a step's direct call, or None to use its kernel."""

DirectCalls: TypeAlias = dict[str, Chooser]


def is_small(step: Step) -> bool:
    """Says whether a step needs no tiling and no widening: it is small, and not half precision."""
    for value in (*step.inputs, step.outputs[0]):
        if value and (value.size > _MAX_ELEMENTS or is_half(value.dtype)):
            return False
    return True


def when_small(choose: Chooser) -> Chooser:
    """Limits a chooser to the steps that are small."""

    def limited(device: Device, step: Step, *inputs: Spec | None) -> DirectCall | None:
        return choose(device, step, *inputs) if is_small(step) else None

    return limited
