"""Tells when two values are computed alike, as the two masks of `x[x > 0] = f(x[x > 0])` are."""

from collections.abc import Hashable
from typing import Any
from weakref import ref

from ndwire._arrays.tape import NUMBER, Tape
from ndwire._arrays.values import Value
from ndwire.graph.builder import Call

_MAX_STEPS = 12


def expression(value: Value) -> Hashable | None:
    """Describes how a value that has just been recorded follows from values that are alive.

    Ops are pure, so values with equal descriptions are equal. None of them is kept alive by it.
    It returns None unless the value, and the temporaries that lead to it, end an unsent tape.
    """
    if type(tape := value.tape) is not Tape:
        return None
    load, code, results = tape.load, tape.code, tape.results
    end, place, unread = len(code), len(results), len(tape.numbers)
    if value.place != place - 1:
        return None
    wanted, found = {value.place}, list[Hashable]()
    while wanted and len(found) < _MAX_STEPS:
        start = end - 1
        while type(code[start]) is not Call:
            start -= 1
        place -= 1
        if not code[start].only_output:
            return None
        wanted.discard(place)
        step: list[Any] = [code[start]]
        for at in code[end - 1 : start + 1 : -1]:
            if at is NUMBER:
                unread -= 1
                step.append(repr(tape.numbers[unread]))
            elif at is None:
                step.append(None)
            elif at < 0:
                step.append(_import(tape, at))
            elif operand := results[at]():
                step.append(ref(operand))
            else:
                wanted.add(at)
                step.append(place - at)
        found.append(tuple(step))
        end = start
    # Another thread may have sent the tape, or added to it.
    return None if wanted or tape.load != load else tuple(found)


def negated(description: Any) -> Value | None:
    """Finds the live value whose negation is all that an `expression` describes."""
    call, *operands = description[0]
    is_negation = call.op.name in ("logical_not", "bitwise_invert") and type(operands[0]) is ref
    return operands[0]() if is_negation else None


def _import(tape: Tape, place: int) -> object:
    imports = list(tape.imports)
    return ref(imports[~place]) if ~place < len(imports) else object()
