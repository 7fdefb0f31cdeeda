"""The one validator: every step of every graph is checked here."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ndwire.errors import Error, within
from ndwire.ops import find_op
from ndwire.ops.record import Input, Op, Reads, Step
from ndwire.ops.spec import MAX_RANK, Shape, Spec, invalid


def check_step(
    op: Op,
    inputs: Sequence[Spec | None],
    given: Mapping[str, object],
    read_sizes: Callable[[Spec], Shape],
    label: str = "",
) -> Step:
    """An op applied to values. `read_sizes` gives the elements of one that decides a shape."""
    try:
        check_count(op, len(inputs))
        inputs = (*inputs, *[None] * (len(op.inputs) - len(inputs)))
        attrs = op.with_defaults(given)
        arguments = [
            value if value and port.reads is not Reads.SIZES else _argument(port, value, read_sizes)
            for port, value in zip(op.inputs, inputs, strict=True)
        ]
        inferred = op.infer(*arguments, **attrs)
    except Error as cause:
        raise within(op.name, cause) from None
    outputs = inferred if isinstance(inferred, tuple) else (inferred,)
    return Step(op, inputs, attrs, outputs, (True,) * len(outputs), label)


def check_count(op: Op, count: int) -> None:
    if count > len(op.inputs):
        raise invalid(f"{count} inputs were given, but it takes only {', '.join(op.input_names)}")


def _argument(port: Input, value: Spec | None, read_sizes: Callable[[Spec], Shape]) -> Shape | None:
    if value is None:
        if not port.optional:
            raise invalid(f"the input {port.name} is missing")
        return None
    if value.ndim != 1 or value.dtype.name not in ("int32", "int64") or value.size > MAX_RANK:
        raise invalid(
            f"{port.name} must be 1-D int32 or int64 with at most {MAX_RANK} entries, not {value}"
        )
    return read_sizes(value)


class Graph:
    """Checked steps, each after the steps that it reads from.

    `read_sizes` is also handed the steps so far, since it may have to run some of them.
    """

    def __init__(self, read_sizes: Callable[[Sequence[Step], Spec], Shape]) -> None:
        self.steps: list[Step] = []
        self._read_sizes = partial(read_sizes, self.steps)

    def add(
        self, op: Op, inputs: Sequence[Spec | None], given: Mapping[str, object], label: str = ""
    ) -> Step:
        self.steps.append(check_step(op, inputs, given, self._read_sizes, label))
        return self.steps[-1]

    def emit(self, op: str, /, *inputs: Spec, **attrs: Any) -> Spec:
        return self.add(find_op(op), inputs, attrs).out


def no_sizes(*arguments: object) -> Shape:
    """The `read_sizes` of a graph whose shapes must all be known before it runs."""
    raise invalid("here a shape cannot come from a tensor; give the attribute instead")
