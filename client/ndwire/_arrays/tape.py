"""A thread's unsent ops, and the rule for where one batch of them ends.

The server checks and compiles a graph once, so a loop should give the same batch again and again.
A full tape therefore waits for the start of the loop's next turn. No statement's temporaries are
alive there, so none of them becomes an output.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ndwire._arrays.values import Value
from ndwire.graph.builder import Call
from ndwire.wire.tensors import Number

Place: TypeAlias = int | str | None
"""Where an operand is: at an index in `results`, at its place in `imports`, or else `NUMBER`."""

NUMBER = "the next number"

# A tape is full at this load, to which each step adds its call's weight.
_FULL = 1024
# It waits for a turn to end until it has this many steps.
_MAX_STEPS = 2048


class _Loop(NamedTuple):
    """The step that begins each turn of a loop, and the lines that its turns have been seen at."""

    label: str
    op: object
    has_others: bool
    """Whether a turn has any other step."""
    lines: frozenset[str]


class Tape:
    """Recorded steps that have not been sent, in a form that is quick to write and to compare.

    It holds its inputs strongly, and its results weakly. So when it is sent, a result that nothing
    refers to is known to be an intermediate, which the server need not keep and may not compute.
    """

    __slots__ = ("code", "imports", "last", "limit", "lines", "load", "loop", "numbers", "results")

    def __init__(self, loop: _Loop | None = None) -> None:
        self.code: list[Any] = []
        """For each step, its call, its label, and the place of each operand."""
        self.results: list[weakref.ref[Value]] = []
        self.imports: dict[Value, int] = {}
        """The inputs from outside this tape, with their places, which count down from -1."""
        self.numbers: list[Number] = []
        self.last = 0
        """Where the last step is in `code`."""
        self.load, self.limit = 0, _FULL
        self.loop = loop
        self.lines = loop and loop.lines
        """Those of the loop that it carries on, if it does."""

    def successor(self, call: Call, label: str) -> "Tape | None":
        """Returns the next tape, if this one should end before that step.

        It need be asked only if the load has reached `limit`, or the label is not among `lines`.
        """
        if self.lines and label not in self.lines:
            # The loop is over. An outer loop's batches will now begin alike in each of its turns.
            return Tape()
        if not self.loop:
            self.loop = self._find_loop()
        if not (loop := self.loop):
            self.limit += _FULL // 4
            return Tape() if len(self.results) >= _FULL else None
        if label is loop.label and call.op is loop.op:
            last, last_label = self.code[self.last : self.last + 2]
            if not (loop.has_others and last_label is label and last.op is loop.op):
                return Tape(loop)
        return Tape() if len(self.results) >= _MAX_STEPS else None

    def _find_loop(self) -> _Loop | None:
        """Finds the earliest step that comes round again. Each instruction has its own label."""
        steps = [(call.op, id(label), label) for call, label, _ in entries(self.code)]
        # A step that only repeats the one before it is part of the same expression.
        runs = [step for step, before in zip(steps, [None, *steps], strict=False) if step != before]
        last = {step: index for index, step in enumerate(runs)}
        first = next((step for index, step in enumerate(runs) if last[step] > index), None)
        is_alone = not first and len(steps) > _FULL // 16 and steps[-_FULL // 16] == steps[-1]
        if not (first or is_alone):
            return None
        op, _, label = first or steps[-1]
        return _Loop(label, op, not is_alone, frozenset([step[2] for step in last]))


def entries(code: Sequence[Any]) -> Iterator[tuple[Call, str, Sequence[Place]]]:
    """Yields each step of a tape's code."""
    start = 0
    while start < len(code):
        call = code[start]
        end = start + 2 + call.arity
        yield call, code[start + 1], code[start + 2 : end]
        start = end
