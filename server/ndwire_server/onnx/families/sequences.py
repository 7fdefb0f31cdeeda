"""Sequences and optional values, which exist only while a model is lowered: as lists, and None."""

from ndwire.ops.dtypes import INT64, Dtype
from ndwire.ops.spec import invalid, normalise_axis, out_of_range
from ndwire.ops.term import Term
from ndwire_server.onnx.families.shapes import concatenated, pieces
from ndwire_server.onnx.limits import MAX_SEQUENCE
from ndwire_server.onnx.reading import too_large
from ndwire_server.onnx.rules import Node, Value, rule


def check_length(length: int) -> None:
    if length > MAX_SEQUENCE:
        raise too_large(f"a sequence, or a loop that is unrolled, is longer than {MAX_SEQUENCE:,}")


def _position(node: Node, sequence: list[Term], position: Term, extra: int = 0) -> int:
    index: int = node.number(position)
    if not -len(sequence) <= index < len(sequence) + extra:
        raise out_of_range(f"the position {index} is out of range for {len(sequence)} tensors")
    return index if index >= 0 else index + len(sequence)


@rule("SequenceEmpty")
def _sequence_empty(node: Node, *, dtype: Dtype | None = None) -> list[Term]:
    return []


@rule("SequenceConstruct")
def _sequence_construct(node: Node, *tensors: Term) -> list[Term]:
    check_length(len(tensors))
    return list(tensors)


@rule("SequenceLength")
def _sequence_length(node: Node, sequence: list[Term]) -> Term:
    return node.constant(len(sequence), INT64)


@rule("SequenceAt")
def _sequence_at(node: Node, sequence: list[Term], position: Term) -> Term:
    return sequence[_position(node, sequence, position)]


@rule("SequenceInsert")
def _sequence_insert(
    node: Node, sequence: list[Term], x: Term, position: Term | None = None
) -> list[Term]:
    check_length(len(sequence) + 1)
    node.emit.spend(len(sequence))
    index = _position(node, sequence, position, extra=1) if position else len(sequence)
    return [*sequence[:index], x, *sequence[index:]]


@rule("SequenceErase")
def _sequence_erase(node: Node, sequence: list[Term], position: Term | None = None) -> list[Term]:
    node.emit.spend(len(sequence))
    index = _position(node, sequence, position or node.constant(-1))
    return [*sequence[:index], *sequence[index + 1 :]]


@rule("SplitToSequence")
def _split_to_sequence(
    node: Node, x: Term, split: Term | None = None, *, axis: int, keepdims: int
) -> list[Term]:
    axis = normalise_axis(axis, x)
    if split and split.ndim:
        check_length(split.size)
        return pieces(x, axis, node.ints(split))
    size, each = x.shape[axis], node.number(split) if split else 1
    if each < 1:
        raise invalid(f"split must be positive, not {each}")
    check_length(-(-size // each))
    parts = [x.cut(axis, start, start + each) for start in range(0, size, each)]
    return parts if split or keepdims else [part.op("squeeze", axis=axis) for part in parts]


@rule("ConcatFromSequence")
def _concat_from_sequence(node: Node, sequence: list[Term], *, axis: int, new_axis: int) -> Term:
    return node.emit("stack", *sequence, axis=axis) if new_axis else concatenated(sequence, axis)


@rule("Optional")
def _optional(node: Node, x: Value = None, *, type: object = None) -> Value:
    return x


@rule("OptionalHasElement")
def _optional_has_element(node: Node, x: Value = None) -> Term:
    return node.constant(x is not None)


@rule("OptionalGetElement")
def _optional_get_element(node: Node, x: Value = None) -> Value:
    if x is None:
        raise invalid("the optional value is absent")
    return x
