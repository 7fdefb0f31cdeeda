"""If, Loop and Scan, which become our `cond` and `loop` where shapes allow, or are unrolled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import TypeAlias

from onnx import GraphProto

from ndwire.errors import InvalidArgument
from ndwire.graph.builder import NeedsElements
from ndwire.graph.subgraphs import row, with_row
from ndwire.ops.dtypes import INT64
from ndwire.ops.families.control_flow import COUNTER
from ndwire.ops.spec import Spec, invalid, normalise_axis
from ndwire.ops.term import Term
from ndwire_server.onnx.families.sequences import check_length
from ndwire_server.onnx.folding import FoldingGraph, Trace
from ndwire_server.onnx.reading import ELEMENT_TYPES, unsupported
from ndwire_server.onnx.rules import Node, Value, rule

Turn: TypeAlias = Callable[[Term, list[Term]], tuple[Sequence[Value], Sequence[Value]]]
"""`turn(counter, carry)` gives the next carry, and a row for each of the stacked results."""


class _Irregular(NeedsElements, ValueError):
    """Values are not tensors of one form in every turn or branch, as our control flow needs."""


def _tensors(values: Sequence[Value]) -> list[Term]:
    tensors = [x for x in values if isinstance(x, Term)]
    if len(tensors) < len(values):
        raise _Irregular
    return tensors


def _require_same_forms(first: Sequence[Spec], second: Sequence[Spec]) -> None:
    if [x.form[:2] for x in first] != [x.form[:2] for x in second]:
        raise _Irregular


@rule("If")
def _if(
    node: Node, condition: Term, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Value, ...]:
    emit = node.emit
    if not emit.is_constant(condition):
        # A branch may not fit these shapes, which is no fault unless it is taken.
        with suppress(_Irregular, InvalidArgument):
            first = emit.trace(lambda: _tensors(node.call(then_branch, ())))
            second = emit.trace(lambda: _tensors(node.call(else_branch, ())))
            _require_same_forms(first.outputs, second.outputs)
            (if_true, if_false), captured = emit.enclose([first, second], [(), ()], [condition])
            return emit.outputs(
                "cond", condition.reshape(()), *captured, if_true=if_true, if_false=if_false
            )
    return tuple(node.call(then_branch if node.number(condition) else else_branch, ()))


def repeat(
    emit: FoldingGraph, turn: Turn, carry: Sequence[Term], length: int
) -> tuple[Sequence[Term], Sequence[Term]]:
    """Adds a loop of `length` turns. Returns the last carry, and the stacks of the turns' rows."""
    counter, state = emit.parameter(COUNTER), [emit.parameter(x) for x in carry]
    stacks: list[Term] = []

    def body() -> list[Term]:
        new, rows = map(_tensors, turn(counter, state))
        _require_same_forms(carry, new)
        stacks.extend(emit.parameter(Spec(y.dtype, (length, *y.shape))) for y in rows)
        return [*new, *[with_row(x, counter, y) for x, y in zip(stacks, rows, strict=True)]]

    trace = emit.trace(body)
    (function,), captured = emit.enclose([trace], [[counter, *state, *stacks]])
    results: Sequence[Term] = [*carry, *[x.zeros() for x in stacks]]
    if length:
        results = emit.outputs(
            "loop", None, None, *results, *captured, body=function, length=length
        )
    return results[: len(carry)], results[len(carry) :]


@rule("Loop")
def _loop(
    node: Node,
    limit: Term | None = None,
    condition: Term | None = None,
    *carry: Value,
    body: GraphProto,
) -> tuple[Value, ...]:
    if len(body.output) <= len(carry) or not (limit or condition):
        raise invalid("it needs a trip count or a condition, and its body an output for each input")
    with suppress(NeedsElements):
        return _compiled_loop(node, limit, condition, _tensors(carry), body)
    return _unrolled_loop(node, limit, condition, carry, body)


def _compiled_loop(
    node: Node, limit: Term | None, condition: Term | None, carry: list[Term], body: GraphProto
) -> tuple[Term, ...]:
    emit, true = node.emit, node.constant(True)

    def is_true(x: Term) -> bool:
        return emit.is_constant(x) and bool(node.number(x))

    def turn(counter: Term, state: Sequence[Term]) -> list[Term]:
        return _tensors(node.call(body, [counter.astype(INT64), true, *state]))

    def counted_turn(counter: Term, state: list[Term]) -> tuple[list[Term], list[Term]]:
        goes_on, *results = turn(counter, state)
        if condition and not is_true(goes_on):
            raise _Irregular
        return results[: len(carry)], results[len(carry) :]

    has_stacks = len(body.output) > 1 + len(carry)
    if limit and (has_stacks or emit.is_constant(limit)) and is_true(condition or true):
        with suppress(_Irregular):
            last, stacks = repeat(emit, counted_turn, carry, max(node.number(limit), 0))
            return (*last, *stacks)
    if has_stacks:
        raise _Irregular
    initial = [(condition or true).reshape(()), *carry]
    counter, state = emit.parameter(COUNTER), [emit.parameter(x) for x in initial]

    def open_turn() -> list[Term]:
        goes_on, *results = turn(counter, state[1:])
        _require_same_forms(carry, results)
        return [goes_on.reshape(()) if condition else state[0], *results]

    traces = [emit.trace(open_turn), Trace([], [state[0].value])]
    (function, test), captured = emit.enclose(traces, [[counter, *state], state])
    upper = limit and limit.reshape(())
    return emit.outputs("loop", None, upper, *initial, *captured, body=function, cond=test)[1:]


def _unrolled_loop(
    node: Node, limit: Term | None, condition: Term | None, carry: Sequence[Value], body: GraphProto
) -> tuple[Value, ...]:
    stacks: list[list[Term]] = [[] for _ in body.output[1 + len(carry) :]]
    for index in range(node.number(limit)) if limit else count():
        if condition and not node.number(condition):
            break
        check_length(index + 1)
        counter = node.constant(index, INT64)
        goes_on, *results = node.call(body, [counter, node.constant(True), *carry])
        carry, rows = results[: len(carry)], results[len(carry) :]
        if not isinstance(goes_on, Term) or not all(isinstance(y, Term) for y in rows):
            raise invalid("its body's condition and scan outputs must be tensors")
        condition = condition and goes_on
        for stack, y in zip(stacks, _tensors(rows), strict=True):
            stack.append(y)
    declared = [each.type.tensor_type for each in body.output[1 + len(carry) :]]
    return *carry, *[
        node.emit("stack", *stack)
        if stack
        else node.emit(
            "zeros",
            shape=[0, *[dim.dim_value for dim in tensor.shape.dim]],
            dtype=ELEMENT_TYPES[tensor.elem_type],
        )
        for stack, tensor in zip(stacks, declared, strict=True)
    ]


@rule("Scan")
def _scan(
    node: Node,
    *inputs: Term,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> tuple[Term, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise invalid(f"num_scan_inputs is {num_scan_inputs}, with {len(inputs)} inputs")

    def scan(given: Sequence[Term]) -> list[Term]:
        carry, xs = given[:-num_scan_inputs], list(given[-num_scan_inputs:])
        for i, axis in enumerate(scan_input_axes):
            xs[i] = xs[i].move(normalise_axis(axis, xs[i]), 0)
        for i, is_reversed in enumerate(scan_input_directions or directions):
            xs[i] = xs[i].op("flip", axis=0) if is_reversed else xs[i]
        if len({x.shape[0] for x in xs}) > 1:
            raise invalid(f"its scan inputs differ in length: {xs}")

        def turn(counter: Term, state: list[Term]) -> tuple[list[Value], list[Value]]:
            results = node.call(body, [*state, *[row(x, counter) for x in xs]])
            return results[: len(carry)], results[len(carry) :]

        try:
            last, (*ys,) = repeat(node.emit, turn, carry, xs[0].shape[0])
        except _Irregular:
            raise invalid("its state must be tensors that keep their dtypes and shapes") from None
        for i, is_reversed in enumerate(scan_output_directions):
            ys[i] = ys[i].op("flip", axis=0) if is_reversed else ys[i]
        for i, axis in enumerate(scan_output_axes):
            ys[i] = ys[i].move(0, normalise_axis(axis, ys[i]))
        return [*last, *ys]

    if node.opset > 8:
        return tuple(scan(inputs))
    lengths, *batches = inputs
    if lengths:
        raise unsupported("sequence_lens is not supported")
    check_length(size := batches[0].shape[0])
    items = [scan([x.cut(0, i, i + 1).reshape(x.shape[1:]) for x in batches]) for i in range(size)]
    return tuple(node.emit("stack", *parts) for parts in zip(*items, strict=True))
