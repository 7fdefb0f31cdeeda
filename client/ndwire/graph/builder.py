"""The one validator: every step of every graph is added here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ndwire.errors import Error, within
from ndwire.ops import find_op
from ndwire.ops.record import Input, Op, Reads, Step
from ndwire.ops.spec import MAX_RANK, Shape, Spec, invalid


class Graph:
    """Checked steps, each after the steps that it reads from.

    `read_sizes` gives the elements of a value that decides a shape. It is handed the steps so
    far, since it may have to run some of them.
    """

    def __init__(self, read_sizes: Callable[[Sequence[Step], Spec], Shape]) -> None:
        self.steps: list[Step] = []
        self._read_sizes = read_sizes

    def add(self, op: Op, inputs: Sequence[Spec | None], given: Mapping[str, object]) -> Step:
        try:
            check_count(op, len(inputs))
            inputs = (*inputs, *[None] * (len(op.inputs) - len(inputs)))
            attrs = op.with_defaults(given)
            inferred = op.infer(*map(self._argument, op.inputs, inputs), **attrs)
        except Error as cause:
            raise within(op.name, cause) from None
        outputs = inferred if isinstance(inferred, tuple) else (inferred,)
        step = Step(op, inputs, attrs, outputs, (True,) * len(outputs))
        self.steps.append(step)
        return step

    def emit(self, op: str, /, *inputs: Spec, **attrs: Any) -> Spec:
        return self.add(find_op(op), inputs, attrs).out

    def _argument(self, port: Input, value: Spec | None) -> Spec | Shape | None:
        if value is None:
            if not port.optional:
                raise invalid(f"the input {port.name} is missing")
            return None
        if port.reads is not Reads.SIZES:
            return value
        if value.ndim != 1 or value.dtype.name not in ("int32", "int64") or value.size > MAX_RANK:
            raise invalid(
                f"{port.name} must be 1-D int32 or int64 with at most {MAX_RANK} entries, "
                f"not {value}"
            )
        return self._read_sizes(self.steps, value)


def check_count(op: Op, count: int) -> None:
    if count > len(op.inputs):
        raise invalid(f"{count} inputs were given, but it takes only {', '.join(op.input_names)}")
