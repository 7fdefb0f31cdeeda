"""Traces a function whose shapes may depend on elements, for a graph that the server keeps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ndwire._arrays import recording
from ndwire._arrays.ragged import GUESSES, Ragged
from ndwire._arrays.session import Session
from ndwire._arrays.values import Scalar, Source, Value
from ndwire._deadline import Deadline
from ndwire._transforms.tracing import Traced, trace
from ndwire._transforms.trees import Structure
from ndwire.ops.spec import invalid

_UNKNOWN = (
    "a size that depends on elements, which is not known while the function is traced; keep the "
    "array whole and use `where`, and count with `mask.sum()`"
)


def trace_ragged(
    f: Callable[..., Any],
    session: Session,
    structure: Structure,
    leaves: Sequence[Any],
    sources: Sequence[Source],
) -> Traced:
    """As `trace`, but f may use masks. If it does, it is traced with two guesses at their sizes.

    The two must give the same graph, which shows that it holds neither.
    """
    attempt = partial(trace, f, session, structure, leaves, sources)
    ragged = Ragged(GUESSES[0])
    try:
        first = attempt(ragged=ragged)
    except (ValueError, IndexError) as cause:
        if str(ragged.guess) not in str(cause):
            raise
        raise invalid(f"{cause}, where {ragged.guess} stands for {_UNKNOWN}") from None
    place = _first_difference(first, attempt(ragged=Ragged(GUESSES[1]))) if ragged.values else None
    if place is not None:
        raise invalid(f"{place or 'the function'}: this needs {_UNKNOWN}")
    return first


def _first_difference(first: Traced, second: Traced) -> str | None:
    """Returns the label of the first step that differs, which may be empty. None if none does."""
    pairs = zip(first.captured, second.captured, strict=False)
    changed = {one.spec for one, other in pairs if not _is_same(one, other)}
    ones, others = (each.definition.message.graph.nodes for each in (first, second))
    for step, one, other in zip(first.steps, ones, others, strict=False):
        if (one.op, one.attributes) != (other.op, other.attributes) or changed & {*step.inputs}:
            return step.label
    is_same = first.definition.hash == second.definition.hash and not changed
    return None if is_same and repr(first.leaves) == repr(second.leaves) else ""


def _is_same(one: Source, other: Source) -> bool:
    if one is other:
        return True
    if isinstance(one, Scalar) and isinstance(other, Scalar):
        return repr(one.number) == repr(other.number)
    if not (isinstance(one, Value) and isinstance(other, Value)) or one.like is not other.like:
        return False
    # Each trace uploads the local arrays that it meets, and a small one may hold a size.
    if one.like.size > 1 << 10:
        return True
    arrays = recording.read([one, other], Deadline())
    return arrays[0].tobytes() == arrays[1].tobytes()
