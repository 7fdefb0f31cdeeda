"""A thread's unsent ops, and the rule for where one batch of them ends.

The server checks and compiles a graph once, so a loop should give the same batch again and again.
A full tape therefore waits for the start of the loop's next turn. No statement's temporaries are
alive there, so none of them becomes an output.
"""

from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import ref

from ndwire._arrays.values import Input, Scalar, Value, is_strided_view
from ndwire.graph.builder import Call
from ndwire.wire.tensors import Number

if TYPE_CHECKING:
    from ndwire._arrays.session import Session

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
        self.results: list[ref[Value]] = []
        self.imports: dict[Value, int] = {}
        """The inputs from outside this tape, with their places, which count down from -1."""
        self.numbers: list[Number] = []
        self.last: list[Any] = []
        """The last step's part of `code`."""
        self.load, self.limit = 0, _FULL
        self.loop = loop
        self.lines = loop and loop.lines
        """Those of the loop that it carries on, if it does."""

    def append(
        self, call: Call, inputs: Sequence[Input], label: str, session: "Session"
    ) -> list[Value]:
        """Adds a step, and returns its outputs. It is most of an op's cost, so it calls little."""
        entry: list[Any] = [call, label]
        numbers: tuple[Any, ...] = ()
        for x in inputs:
            if type(x) is Value:
                if x.write:
                    x.mark_used()
                if x.tape is self:
                    entry.append(x.place)
                else:
                    entry.append(self.imports.get(x) or self._import(x, session))
            elif x is None:
                entry.append(None)
            else:
                entry.append(NUMBER)
                numbers += (x.number if type(x) is Scalar else x,)
        forms, place = call.outputs, len(self.results)
        if len(forms) == 1:
            values = [value := Value(forms[0], session, self, place)]
            results = [ref(value)]
            if call.is_view:
                value.is_view = is_strided_view(call.op, inputs[0])
        else:
            values = list(map(Value, forms, repeat(session), repeat(self), count(place)))
            results = list(map(ref, values))
        # Python delivers Ctrl-C only around calls, so it cannot come between these.
        self.code += entry
        self.numbers += numbers
        self.results += results
        self.load += call.weight
        self.last = entry
        return values

    def _import(self, value: Value, session: "Session") -> int:
        session.hand_over(value)
        place = self.imports[value] = ~len(self.imports)
        return place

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
            last, last_label = self.last[:2]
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
