"""RNN, GRU and LSTM, as one product for the inputs at all times, and a loop for the state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from ndwire.errors import quote
from ndwire.graph.subgraphs import row
from ndwire.ops.spec import invalid, require_kind
from ndwire.ops.term import Term
from ndwire_server.onnx.families.control_flow import repeat
from ndwire_server.onnx.families.indexing import reversed_within
from ndwire_server.onnx.families.shapes import pieces
from ndwire_server.onnx.rules import RULES, Node, rule

_Activation: TypeAlias = Callable[[Term], Term]
_Cell: TypeAlias = Callable[[Term, list[Term]], list[Term]]
"""`cell(projected input, state)` gives the next state, whose first part is also the output."""

# Each activation's op, if it has one, and the defaults of the coefficients that it takes.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    name.lower(): (name, coefficients)
    for name, coefficients in {
        **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
        "LeakyRelu": {"alpha": 0.01},
        "ThresholdedRelu": {"alpha": 1.0},
        "Elu": {"alpha": 1.0},
        "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
        "Affine": {"alpha": 1.0, "beta": 0.0},
        "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    }.items()
}


class _Kind(NamedTuple):
    gates: int
    activations: tuple[str, ...]


_KINDS = {
    "RNN": _Kind(1, ("Tanh",)),
    "GRU": _Kind(3, ("Sigmoid", "Tanh")),
    "LSTM": _Kind(4, ("Sigmoid", "Tanh", "Tanh")),
}


def _check(attributes: Mapping[str, Any], outputs: int) -> str | None:
    unknown = [x for x in attributes.get("activations", ()) if x.lower() not in _ACTIVATIONS]
    return f"the activation {quote(unknown[0])}" if unknown else None


def _activation(node: Node, name: str, given: Mapping[str, Iterator[float]]) -> _Activation:
    op_type, defaults = _ACTIVATIONS[name.lower()]
    values = {key: next(given[key], default) for key, default in defaults.items()}
    if op_type == "Affine":
        return lambda x: x * values["alpha"] + values["beta"]
    if op_type == "ScaledTanh":
        return lambda x: (x * values["beta"]).op("tanh") * values["alpha"]
    return partial(RULES["", op_type].lower, node._replace(op_type=op_type), **values)


def _times(h: Term, weights: Term) -> Term:
    return h.op("matmul", weights, transpose_y=True)


def _gates(x: Term, count: int) -> list[Term]:
    return pieces(x, x.ndim - 1, [x.shape[-1] // count] * count)


def _rnn_cell(r: Term, f: _Activation) -> _Cell:
    return lambda x, state: [f(x + _times(state[0], r))]


def _gru_cell(r: Term, bias: Term, is_linear_first: bool, f: _Activation, g: _Activation) -> _Cell:
    size = r.shape[1]
    r_gates, r_hidden = pieces(r, 0, [2 * size, size])

    def cell(x: Term, state: list[Term]) -> list[Term]:
        (h,), (x_gates, x_hidden) = state, pieces(x, 1, [2 * size, size])
        update, reset = _gates(f(x_gates + _times(h, r_gates)), 2)
        if is_linear_first:
            candidate = g(x_hidden + reset * (_times(h, r_hidden) + bias))
        else:
            candidate = g(x_hidden + _times(reset * h, r_hidden) + bias)
        return [(1 - update) * candidate + update * h]

    return cell


def _lstm_cell(
    r: Term,
    peepholes: Term | None,
    is_coupled: bool,
    activations: Sequence[_Activation],
    squash: _Activation,
) -> _Cell:
    f, g = activations

    def gate(x: Term, c: Term, index: int) -> Term:
        return f(x + c * _gates(peepholes, 3)[index] if peepholes else x)

    def cell(x: Term, state: list[Term]) -> list[Term]:
        h, c = state
        enter, leave, forget, candidate = _gates(x + _times(h, r), 4)
        enter = gate(enter, c, 0)
        c = (1 - enter if is_coupled else gate(forget, c, 2)) * c + enter * g(candidate)
        return [gate(leave, c, 1) * squash(c), c]

    return cell


def _run(
    node: Node, cell: _Cell, xs: Term, state: list[Term], lengths: Term | None, backwards: bool
) -> list[Term]:
    """Runs one direction. Returns the output at each time, and then the last state."""

    def ordered(x: Term) -> Term:
        if not backwards:
            return x
        return reversed_within(x, lengths, 0, 1) if lengths else x.op("flip", axis=0)

    def turn(time: Term, old: list[Term]) -> tuple[list[Term], list[Term]]:
        new = cell(row(inputs, time), old)
        if not lengths:
            return new, new[:1]
        is_live = time < lengths.with_axis(1)
        return [is_live.choose(*pair) for pair in zip(new, old, strict=True)], [
            is_live.choose(new[0], 0)
        ]

    inputs = ordered(xs)
    last, (ys,) = repeat(node.emit, turn, state, xs.shape[0])
    return [ordered(ys), *last]


@rule(*_KINDS, check=_check)
def _recurrent(
    node: Node,
    x: Term,
    w: Term,
    r: Term,
    b: Term | None = None,
    lengths: Term | None = None,
    initial_h: Term | None = None,
    initial_c: Term | None = None,
    peepholes: Term | None = None,
    *,
    direction: Literal["forward", "reverse", "bidirectional"],
    layout: Literal[0, 1] = 0,
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> tuple[Term, ...]:
    require_kind("X", x.dtype, "f")
    kind, dtype, ways = _KINDS[node.op_type], x.dtype, 1 + (direction == "bidirectional")
    x = (x.move(1, 0) if layout else x).widen()
    (_, batch, features), size = x.shape, hidden_size or r.shape[-1]
    width = kind.gates * size
    states = [initial_h, initial_c][: 1 + (node.op_type == "LSTM")]
    states = [each.move(1, 0) if each and layout else each for each in states]
    for name, given, shape in (
        *(("W", w, (ways, width, features)), ("R", r, (ways, width, size))),
        *(("B", b, (ways, 2 * width)), ("P", peepholes, (ways, 3 * size))),
        ("sequence_lens", lengths, (batch,)),
        *[("the initial state", each, (ways, batch, size)) for each in states],
    ):
        if given and given.shape != shape:
            raise invalid(f"{name} must have the shape {list(shape)}, but is {given}")
    names = iter(activations or kind.activations * ways)
    coefficients = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}

    def clipped(f: _Activation) -> _Activation:
        return f if clip is None else lambda x: f(x.op("clip", -clip, clip))

    def one_way(way: int) -> list[Term]:
        def own(both: Term | None, *absent: int) -> Term:
            if not both:
                return node.emit("zeros", shape=absent, dtype=x.dtype)
            return both.cut(0, way, way + 1).reshape(both.shape[1:]).widen()

        fs = [_activation(node, next(names, ""), coefficients) for _ in kind.activations]
        gates = list(map(clipped, fs))
        bias, recurrent_bias = _gates(own(b, 2 * width), 2)
        if node.op_type == "GRU":
            early, late = pieces(recurrent_bias, 0, [2 * size, size])
            recurrent_bias = early.resize(0, width)
            cell = _gru_cell(own(r), late, bool(linear_before_reset), *gates)
        elif node.op_type == "LSTM":
            own_peepholes = peepholes and own(peepholes)
            cell = _lstm_cell(own(r), own_peepholes, bool(input_forget), gates[:2], fs[2])
        else:
            cell = _rnn_cell(own(r), *gates)
        xs = _times(x, own(w)) + (bias + recurrent_bias)
        state = [own(each, batch, size) for each in states]
        return _run(node, cell, xs, state, lengths, direction == "reverse" or way == 1)

    ys, *lasts = zip(*map(one_way, range(ways)), strict=True)
    y = node.emit("stack", *ys, axis=1)
    results = [y.move(2, 0) if layout else y]
    results += [node.emit("stack", *last, axis=layout) for last in lasts]
    return tuple(each.astype(dtype) for each in results)
