"""Loops and branches that run on the server: `fori_loop`, `while_loop`, `scan` and `cond`."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ndwire._arrays import recording
from ndwire._arrays.array import RemoteArray, result_maker
from ndwire._arrays.operands import ValueHolder, session_for, to_source
from ndwire._arrays.recording import Recorder, current
from ndwire._arrays.session import Session
from ndwire._arrays.values import Scalar, Source, Value
from ndwire._transforms.bindings import Bindings, array_maker
from ndwire._transforms.bodies import Body, Maker, Tree, refusal, wrap
from ndwire._transforms.signatures import is_array
from ndwire._transforms.trees import RecordFilter, flatten
from ndwire.errors import quote
from ndwire.graph.subgraphs import row, with_row
from ndwire.ops import find_op
from ndwire.ops.dtypes import BOOL, Dtype, kind, outranks
from ndwire.ops.families.control_flow import COND, COUNTER, LOOP
from ndwire.ops.record import Op
from ndwire.ops.spec import Spec, result_dtype

_ASTYPE, _ZEROS = find_op("astype"), find_op("zeros")


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """Runs `carry = body(i, carry)` for each i in `range(lower, upper)`, as one op on the server.

    `body` is traced, as a `program` is, so it cannot read elements. It may index arrays with `i`,
    and write in place to the carry, which leaves `init` as it was. Returns the last carry.

    Args:
        lower: An integer, or a 0-d integer array.
        upper: The same. There is a gradient only if neither bound is a remote array.
        body: A function that returns a carry of the same structure, shapes and dtypes.
        init: The first carry: an array or a number, or nested containers and dataclasses of them.

    Example:
        x = client.put(np.arange(4.0))
        total = ndwire.fori_loop(0, 4, lambda i, total: total + i * x[i], 0.0)
        assert float(total) == 14
    """
    loop = _Loop("fori_loop", [body], init, [lower, upper])
    first, end = loop.bound("lower", lower), loop.bound("upper", upper)
    turn = loop.trace(lambda counter, carry: body(RemoteArray(counter), carry))
    if type(first) is Scalar and type(end) is Scalar and _may_be_differentiated(loop.session):
        length = max(int(end.number.real) - int(first.number.real), 0)
        return loop.result(loop.record(turn, first, length=length))
    return loop.result(loop.record(turn, first, end))


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Runs `carry = body(carry)` for as long as `cond(carry)` is true, as one op on the server.

    `body` and `init` are as in `fori_loop`, and `cond` returns a 0-d bool. Returns the last carry.
    `jvp` goes through it, but `grad` cannot.

    Example:
        x = client.put(np.array([2.0, 9.0]))
        root = ndwire.while_loop(lambda r: (r * r - x).max() > 1e-9, lambda r: (r + x / r) / 2, x)
        assert np.allclose(root.numpy(), [2**0.5, 3])
    """
    loop = _Loop("while_loop", [cond, body], init, [])
    turn = loop.trace(lambda counter, carry: body(carry))
    test = Body(loop.session)
    with test.tracing():
        answer = cond(loop.carry(test))
        test.outputs = list(map(test.source, Tree(answer).operands))
    specs = [x.spec for x in test.outputs]
    if Tree(answer).structure or [(x.dtype, x.shape) for x in specs] != [(BOOL, ())]:
        found = specs[0] if len(specs) == 1 and not Tree(answer).structure else Tree(answer)
        raise refusal("while_loop", f"cond must return a 0-d bool, not {found}")
    if not loop.sources:
        raise refusal("while_loop", "the carry has no array or number, so it could never end")
    return loop.result(loop.record(turn, test=test))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each x along the first axis of xs, as one op on the server.

    Returns the last carry, and the ys stacked along a new first axis. `init` and the rules for f
    are as in `fori_loop`.

    Args:
        xs: An array or nested containers of arrays, whose first axes have one size. With None, f
            is given None.
        length: The number of turns, which is needed only if xs has no array.
        reverse: Whether to go from the last x to the first. Each y is still at its x's position.

    Example:
        total, sums = ndwire.scan(lambda s, x: (s + x, s + x), 0.0, client.put(np.arange(4.0)))
        assert sums.tolist() == [0, 1, 3, 6]
    """
    given = Tree(xs)
    loop = _Loop("scan", [f], init, given.operands)
    session = loop.session
    stacks = [to_source(session, x, "xs") for x in given.operands]
    count = _scan_length(given, [x.spec for x in stacks], length)
    ys, index, recorder = Tree(None), None, Recorder(session)

    def step(counter: Value, carry: Any) -> Any:
        nonlocal ys, index
        index = count - 1 - recorder.term(counter) if reverse else recorder.term(counter)
        rows = [recorder.value(row(recorder.term(x), index)) for x in stacks]
        pairs = zip(given.operands, rows, strict=True)
        result = f(carry, given.rebuilt([_maker_like(leaf, loop.maker)(x) for leaf, x in pairs]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise refusal("scan", f"f must return a pair (carry, y), not {Tree(result)}")
        ys = Tree(result[1])
        return result[0]

    turn = loop.trace(step)
    assert index
    with turn.tracing():
        for y in map(turn.source, ys.operands):
            stack = recorder.term(turn.parameter(Spec(y.spec.dtype, (count, *y.spec.shape))))
            turn.outputs.append(recorder.value(with_row(stack, index, recorder.term(y))))
    carried = len(loop.sources)
    for x in turn.outputs[carried:]:
        attrs = {"shape": x.spec.shape, "dtype": x.spec.dtype}
        loop.sources += recording.apply(session, _ZEROS, [], attrs)
    values = loop.record(turn, length=count)
    stacked = [
        _maker_like(y, loop.maker)(x) for y, x in zip(ys.operands, values[carried:], strict=True)
    ]
    return loop.result(values[:carried]), ys.rebuilt(stacked)


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Returns `if_true(*operands)` or `if_false(*operands)`, as the server finds `pred` to be.

    Both functions are traced, as a `program` is, but only one is run. Their results must have the
    same structure, shapes and dtypes. Writing to an operand leaves the caller's array as it was.

    Args:
        pred: A number or a 0-d array, which is true if it is not zero.
        operands: Arrays and numbers, or nested containers and dataclasses of them.

    Example:
        x = client.put(np.array([3.0, 4.0]))
        assert ndwire.cond(x.sum() > 1, lambda x: x / 2, lambda x: x, x).tolist() == [1.5, 2]
    """
    given = Tree(operands)
    call = _Call("cond", [if_true, if_false], [pred, *given.operands])
    session = call.session
    choice = call.number("pred", pred, "a number or a 0-d array", "biufc")
    sources = [to_source(session, x, "an operand") for x in given.operands]
    bodies, results = [], []
    for f in (if_true, if_false):
        bodies.append(body := Body(session))
        with body.tracing():
            results.append(result := Tree(f(*call.stand_ins(body, given, sources))))
            if not result.conform(results[0]):
                raise refusal(
                    "cond", f"if_true returns {results[0]}, but if_false returns {result}"
                )
            body.outputs = list(map(body.source, result.operands))
    for index, (a, b) in enumerate(zip(bodies[0].outputs, bodies[1].outputs, strict=True)):
        if (dtype := _common_dtype(a.spec, b.spec)) is None:
            raise refusal(
                "cond",
                f"result{results[0].path(index)} is {a.spec} from if_true, but {b.spec} from "
                "if_false; they must have one dtype and shape",
            )
        for body in bodies:
            _convert_output(body, index, dtype)
    if not bodies[0].outputs:
        return results[0].rebuilt([])
    # The op needs an input besides the predicate.
    captured = bodies[0].captured() | bodies[1].captured()
    captured = captured if captured or sources else {choice.spec: choice}
    first, second = (body.function(list(captured)) for body in bodies)
    inputs = [choice, *sources, *captured.values()]
    values = _apply(session, COND, inputs, if_true=first, if_false=second)
    leaves = zip(results[0].operands, results[1].operands, values, strict=True)
    return results[0].rebuilt(
        [wrap(a if _is_strong(a) else b, x, call.maker) for a, b, x in leaves]
    )


class _Call:
    """One call of a function of this module: its session, and the type of array that it makes."""

    def __init__(self, name: str, functions: Sequence[Any], leaves: Sequence[Any]) -> None:
        for f in functions:
            if not callable(f):
                raise refusal(name, f"{quote(f)} is given where a function is needed")
        if not current.session and not any(isinstance(x, ValueHolder) for x in leaves):
            variables: list[Any] = []
            with suppress(RecursionError):
                flatten(Bindings(functions).values, variables, RecordFilter(is_array))
            leaves = [x for x in variables if isinstance(x, ValueHolder)][:1]
        self.name, self.session = name, session_for(leaves)
        self._functions, self._leaves = functions, leaves
        self._maker: Maker | None = None

    def maker(self) -> Maker:
        """Chooses the type of array that stands for a local array or a number."""
        if not self._maker:
            makers = (array_maker(f, self._leaves) for f in self._functions)
            self._maker = next((each for each in makers if each is not RemoteArray), RemoteArray)
        return self._maker

    def number(self, name: str, given: Any, expected: str, kinds: str) -> Source:
        """Converts an argument that has to be one number, of one of those kinds of dtype."""
        tree = Tree(given)
        if tree.structure or not tree.operands:
            raise refusal(self.name, f"{name} must be {expected}, not {quote(given)}")
        source = to_source(self.session, given, name)
        if source.spec.ndim or kind(source.spec.dtype) not in kinds:
            raise refusal(self.name, f"{name} must be {expected}, not {source.spec}")
        return source

    def stand_ins(self, body: Body, tree: Tree, sources: Sequence[Source]) -> Any:
        """Gives a function an input for each of a tree's operands, and makes the tree of those."""
        pairs = zip(tree.operands, sources, strict=True)
        return tree.rebuilt([wrap(leaf, body.parameter(x.spec), self.maker) for leaf, x in pairs])


class _Loop(_Call):
    """A loop that is being recorded."""

    def __init__(self, name: str, functions: Sequence[Any], init: Any, others: list[Any]) -> None:
        self._init = Tree(init)
        super().__init__(name, functions, [*self._init.operands, *others])
        self.sources = [to_source(self.session, x, "init") for x in self._init.operands]
        """The first carry."""

    def bound(self, name: str, given: Any) -> Source:
        """Converts a bound. A local one becomes a Python integer, so that the length is known."""
        if not isinstance(given, ValueHolder) and hasattr(given, "dtype"):
            given = int(given) if not given.shape and given.dtype.kind in "iu" else given
        return self.number(name, given, "an integer or a 0-d integer array", "iu")

    def carry(self, body: Body) -> Any:
        """Makes the carry that a function is given."""
        return self.stand_ins(body, self._init, self.sources)

    def trace(self, step: Callable[[Value, Any], Any]) -> Body:
        """Traces `step(counter, carry)`, and again whenever that gives a number another type."""
        while True:
            body = Body(self.session)
            with body.tracing():
                result = Tree(step(body.parameter(COUNTER), self.carry(body)))
                if not result.conform(self._init):
                    raise refusal(
                        self.name,
                        f"the carry starts as {self._init}, but a turn makes it {result}; it must "
                        "keep its structure",
                    )
                body.outputs = list(map(body.source, result.operands))
            if self._settle(body):
                return body

    def _settle(self, body: Body) -> bool:
        """Converts the weak side of each part of the carry. False means that `init` changed."""
        is_settled = True
        for index, (first, new) in enumerate(zip(self.sources, body.outputs, strict=True)):
            if (dtype := _common_dtype(first.spec, new.spec)) is None:
                raise refusal(
                    self.name,
                    f"carry{self._init.path(index)} starts as {first.spec}, but a turn makes it "
                    f"{new.spec}; it must keep its dtype and shape",
                )
            if first.spec.weak and (first.spec.dtype != dtype or not new.spec.weak):
                is_settled = False
                if new.spec.weak and type(first) is Scalar:
                    self.sources[index] = Scalar(dtype.type(first.number).item(), dtype)
                else:
                    self.sources[index] = _converted(self.session, first, dtype)
            _convert_output(body, index, dtype)
        return is_settled

    def record(
        self,
        turn: Body,
        lower: Source | None = None,
        upper: Source | None = None,
        test: Body | None = None,
        length: int | None = None,
    ) -> list[Value]:
        """Records the op, and returns the last carry."""
        if not self.sources:
            return []
        captured = turn.captured() | (test.captured() if test else {})
        body, goes_on = turn.function(list(captured)), test and test.function(list(captured))
        inputs = [lower, upper, *self.sources, *captured.values()]
        return _apply(self.session, LOOP, inputs, body=body, cond=goes_on, length=length)

    def result(self, values: Sequence[Value]) -> Any:
        """Makes the tree of the last carry."""
        pairs = zip(self._init.operands, values, strict=True)
        return self._init.rebuilt([wrap(leaf, value, self.maker) for leaf, value in pairs])


def _apply(session: Session, op: Op, inputs: Sequence[Source | None], **attrs: Any) -> list[Value]:
    return recording.apply(session, op.taking(len(inputs), attrs), inputs, attrs)


def _may_be_differentiated(session: Session) -> bool:
    """Says whether a gradient may be asked of what is recorded now, even by a later replay."""
    traces = (*current.trace.enclosing, current.trace) if current.trace else ()
    return bool(session.gradient_tapes) or not all(each.is_body for each in traces)


def _common_dtype(first: Spec, second: Spec) -> Dtype | None:
    """Finds the dtype for two values that must have one form, where only a weak one may change."""
    if first.shape != second.shape:
        return None
    if first.weak and second.weak:
        return result_dtype(first, second)
    strong, other = (second, first) if first.weak else (first, second)
    fits = not outranks(other.dtype, strong.dtype) if other.weak else other.dtype == strong.dtype
    return strong.dtype if fits else None


def _converted(session: Session, source: Source, dtype: Dtype) -> Value:
    return recording.apply(session, _ASTYPE, [source], {"dtype": dtype})[0]


def _convert_output(body: Body, index: int, dtype: Dtype) -> None:
    if body.outputs[index].spec.dtype != dtype:
        with body.tracing():
            body.outputs[index] = _converted(body.session, body.outputs[index], dtype)


def _is_strong(leaf: Any) -> bool:
    return isinstance(leaf, ValueHolder) and not leaf._storage._value.spec.weak


def _maker_like(leaf: Any, default: Callable[[], Maker]) -> Maker:
    """Chooses the type for a part or a stack of a leaf, which has another number of axes."""
    return result_maker([leaf]) if _is_strong(leaf) else default()


def _scan_length(xs: Tree, specs: Sequence[Spec], length: Any) -> int:
    """Finds the number of turns, and requires all that give it to agree."""
    sizes = {}
    if length is not None:
        if not hasattr(type(length), "__index__") or operator.index(length) < 0:
            raise refusal("scan", f"length must be an integer of 0 or more, not {quote(length)}")
        sizes[operator.index(length)] = "length"
    for index, spec in enumerate(specs):
        if not spec.ndim:
            raise refusal("scan", f"xs{xs.path(index)} is {spec}, which has no axis to scan")
        if spec.shape[0] not in sizes:
            sizes[spec.shape[0]] = f"xs{xs.path(index)}"
    if len(sizes) > 1:
        found = ", and ".join(f"{name} gives {size}" for size, name in sizes.items())
        raise refusal("scan", f"the number of turns is unclear: {found}")
    if not sizes:
        raise refusal("scan", "it needs xs or length")
    return next(iter(sizes))
