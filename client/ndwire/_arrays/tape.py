"""A thread's unsent ops, and the rule for where one batch of them ends.

The server checks and compiles a graph once, so a loop should give the same batch again and again.
A full tape therefore waits for the start of the loop's next turn. No statement's temporaries are
alive there, so none of them becomes an output.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby, repeat
from operator import sub
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import ref

from ndwire._arrays.values import Scalar, Value, is_strided_view
from ndwire.graph.builder import Call
from ndwire.wire.headers import Headers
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
CLOSED = 1 << 28
"""The load of a tape that is being sent."""

# Like a dead reference, it returns None when it is called.
_NO_VALUE = type(None)


class _Loop(NamedTuple):
    """The instruction that begins each turn of a loop, and the lines that have been seen in it."""

    start: str
    is_alone: bool
    """Whether no other instruction of the loop records anything."""
    lines: frozenset[str]


class Tape:
    """Recorded steps that have not been sent, in a form that is quick to write and to compare.

    It holds its inputs strongly, and its results weakly. So when it is sent, a result that nothing
    refers to is known to be an intermediate, which the server need not keep and may not compute.
    """

    __slots__ = (
        "code",
        "headers",
        "imports",
        "last",
        "limit",
        "lines",
        "load",
        "loop",
        "numbers",
        "results",
    )

    def __init__(self, loop: _Loop | None = None) -> None:
        self.code: list[Any] = []
        """For each step, its call, its label, and the place of each operand."""
        self.results: list[Callable[[], Value | None]] = []
        self.imports: dict[Value, int] = {}
        """The inputs from outside this tape, with their places, which count down from -1."""
        self.numbers: list[Number] = []
        self.headers: Headers | None = None
        """Those that were in force at its first step."""
        self.last = ""
        """The label of the last step."""
        self.load, self.limit = 0, _FULL
        self.loop = loop
        self.lines = loop and loop.lines
        """Those of the loop that it carries on, if it does."""

    def append(
        self, call: Call, inputs: Sequence[Any], label: str, session: "Session"
    ) -> list[Value] | None:
        """Adds a step, and returns its outputs. It is most of an op's cost, so it calls little.

        It takes no lock, and returns None if the tape has meanwhile been closed or added to.
        """
        load, place, weight = self.load, len(self.results), call.weight
        entry: tuple[Any, ...] = (call, label)
        numbers: tuple[Any, ...] = ()
        reads = offsets = results = numbers
        for x in inputs:
            kind = type(x)
            if kind is Value:
                if x.write:
                    x.mark_used()
                at = x.place if x.tape is self else self.imports.get(x) or self._import(x, session)
                entry += (at,)
            elif kind is tuple:
                read, x, offset = x
                at = x.place if x.tape is self else self.imports.get(x) or self._import(x, session)
                reads += (read, label, at, NUMBER)
                offsets += (offset,)
                results += (_NO_VALUE,)
                entry += (place,)
                place += 1
                weight += 1
            elif x is None:
                entry += (None,)
            else:
                entry += (NUMBER,)
                numbers += (x.number if kind is Scalar else x,)
        if like := call.only_output:
            values = [value := Value(like, session, self, place)]
            results += (ref(value),)
            if call.is_view:
                value.is_view = is_strided_view(call.op, inputs[0])
        else:
            values = list(map(Value, call.outputs, repeat(session), repeat(self), count(place)))
            results += tuple(map(ref, values))
        # Python switches threads and delivers Ctrl-C only around calls, so not among these lines.
        if self.load != load or load == CLOSED:
            return None
        self.code += reads + entry
        self.numbers += offsets + numbers
        self.results += results
        self.load, self.last = load + weight, label
        return values

    def _import(self, value: Value, session: "Session") -> int:
        session.hand_over(value)
        place = self.imports[value] = ~len(self.imports)
        return place

    def successor(self, label: str) -> "Tape | None":
        """Returns the next tape, if this one should end before a step with that label.

        It need be asked only if the load has reached `limit`, or the label is not among `lines`.
        """
        if self.load == CLOSED or (self.lines and label not in self.lines):
            # After an inner loop, an outer loop's batches then begin alike in each of its turns.
            return Tape()
        if not self.loop:
            self.loop = _find_loop([label for _, label, _ in entries(self.code)])
        if not (loop := self.loop):
            self.limit += _FULL // 4
            return Tape() if len(self.results) >= _FULL else None
        if label is loop.start and (label is not self.last or loop.is_alone):
            return Tape(loop)
        # A turn that goes on and on is cut between two lines, if that can be done.
        most = _MAX_STEPS if label == self.last else _MAX_STEPS - _FULL // 4
        return Tape() if len(self.results) >= most else None

    def rest_of_turn(self) -> "Tape | None":
        """Gives the tape to follow one that a pause has cut short, if that was in a loop.

        It ends with the turn, so the batches after it are as they were before the pause.
        """
        if not (self.loop and self.code):
            return None
        rest = Tape(self.loop)
        rest.limit = 0
        return rest


def _find_loop(labels: Sequence[str]) -> _Loop | None:
    """Finds the earliest instruction that keeps coming round, given the label of each step."""
    # One instruction may record several steps, which must stay together.
    runs = [list(run) for _, run in groupby(labels, id)]
    visits: dict[int, list[int]] = {}
    for index, run in enumerate(runs):
        visits.setdefault(id(run[0]), []).append(index)
    if len(runs[-1]) > _FULL // 16 and len(visits[id(labels[-1])]) == 1:
        return _Loop(labels[-1], True, frozenset(labels[-1:]))
    for indices in visits.values():
        longest_turn = max(map(sub, indices[1:], indices), default=0)
        if len(runs) - indices[-1] <= 2 * longest_turn:
            seen = [run[0] for run in runs[indices[0] :]]
            return _Loop(seen[0], False, frozenset(seen))
    return None


def entries(code: Sequence[Any]) -> Iterator[tuple[Call, str, Sequence[Place]]]:
    """Yields each step of a tape's code."""
    start = 0
    while start < len(code):
        call = code[start]
        end = start + 2 + call.arity
        yield call, code[start + 1], code[start + 2 : end]
        start = end
