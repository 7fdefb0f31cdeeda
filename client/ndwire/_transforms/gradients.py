"""Gradients of Python functions of remote arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.array import op
from ndwire._arrays.operands import ValueHolder, session_for, to_source
from ndwire._arrays.session import Session
from ndwire._arrays.values import GradientTape, Source, Value
from ndwire._transforms.bindings import array_maker
from ndwire._transforms.signatures import is_array, is_run_time, value_key
from ndwire._transforms.snapshots import Snapshot
from ndwire._transforms.tracing import stand_in
from ndwire._transforms.transforms import Transformed, argument_name, cycle_error
from ndwire._transforms.trees import Constant, RecordFilter, Structure, flatten, unflatten, unwrap
from ndwire.errors import InvalidArgument, error, quote
from ndwire.graph.blocks import follow_blocks
from ndwire.graph.gradient import differentiate, varying_values
from ndwire.graph.prune import prune
from ndwire.graph.tangents import push_forward
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact, kind
from ndwire.ops.families.control_flow import is_open_ended
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.term import Term

_Wrap = Callable[[Any, Value, Callable[[Value], Any]], Any]
"""Makes the array for a leaf from a value, given the maker for a local leaf."""

_USE_TREES = "keep arrays in lists, tuples, dicts or dataclasses"


def stop_gradient(x: Any) -> Any:
    """Returns x with the same values, but as a constant that no gradient flows through.

    x is an array, or nested containers and dataclasses of arrays.

    Example:
        slope = ndwire.grad(lambda x: x * ndwire.stop_gradient(x))
        assert float(slope(client.put(3.0))) == 3
    """
    leaves: list[Any] = []
    structure = flatten(x, leaves, RecordFilter(is_array))
    return unflatten(structure, map(_stopped, leaves))


def _stopped(leaf: Any) -> Any:
    """Applies `stop_gradient` to one leaf. Raises if it is an object that hides varying arrays."""
    if isinstance(leaf, ValueHolder):
        # A traced Python float is a constant already, and stays weakly typed.
        return leaf if leaf._value.spec.weak else op("stop_gradient", leaf)
    if not (is_run_time(leaf) or value_key(unwrap(leaf))):
        for value in (array._value for array in Snapshot(unwrap(leaf)).arrays):
            if any(value.spec in each.varying for each in tuple(value.session.gradient_tapes)):
                raise invalid(
                    f"stop_gradient cannot reach the arrays in {quote(unwrap(leaf))}; {_USE_TREES}"
                )
    return leaf


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that computes the gradient of f.

    The new function takes f's arguments. A gradient is made of remote arrays, and has the
    structure, shapes and dtypes of its argument.

    Args:
        f: A function of remote arrays that returns a real 0-d remote array.
        argnums: The position of the argument to differentiate for, which may be an array or nested
            containers and dataclasses of arrays. A tuple of positions gives a tuple of gradients.
        has_aux: Whether f returns a pair `(value, aux)`, of which only `value` is differentiated.
            The new function then returns `(gradient, aux)`.

    Example:
        x = client.put(np.array([1.0, 2.0]))
        assert ndwire.grad(lambda x: (x * x).sum())(x).tolist() == [2, 4]

    Apply it again for a higher derivative. An unused argument gets zeros. A gradient that does not
    exist, as for integers or through `argmax`, raises `InvalidArgument`.
    """
    return _Grad(grad, f, argnums, has_aux)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that computes both f's value and its gradient, running f once.

    The arguments are those of `grad`. The new function returns `(value, gradient)`, or with
    `has_aux` `((value, aux), gradient)`.

    Example:
        params = {"w": client.put(3.0)}
        loss, gradient = ndwire.value_and_grad(lambda p: p["w"] ** 2)(params)
        assert (float(loss), float(gradient["w"])) == (9, 6)
    """
    return _ValueAndGrad(value_and_grad, f, argnums, has_aux)


class _Variable(NamedTuple):
    """A leaf that is differentiated, and the value that stands for it."""

    given: Any
    value: Value


@contextmanager
def watching(session: Session, variables: Sequence[Value]) -> Iterator[GradientTape]:
    """Keeps the ops of a `with` block that depend on the variables, for a backward pass."""
    gradient_tape = GradientTape(variables)
    session.gradient_tapes.append(gradient_tape)
    try:
        with recording.scope(session, recording.current.trace):
            yield gradient_tape
    finally:
        session.gradient_tapes.remove(gradient_tape)


class ForwardPass:
    """One call of a function, with a variable for each array in the arguments at `argnums`."""

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        argnums: int | tuple[int, ...],
    ) -> None:
        positions = (argnums,) if isinstance(argnums, int) else argnums
        if len({p % len(args) for p in positions if -len(args) <= p < len(args)}) < len(positions):
            raise invalid(
                f"argnums {quote(argnums)} must pick from {len(args)} arguments, each once"
            )
        everything: list[Any] = []
        # An argument that is not differentiated may hold itself.
        with suppress(RecursionError):
            flatten((args, kwargs), everything, RecordFilter(is_array))
        self.session, self.make = session_for(everything), array_maker(f, everything)
        self._args, self._positions, self._is_single = args, positions, isinstance(argnums, int)
        self._leaves: list[Any] = []
        parts = [self._split(f, position % len(args)) for position in positions]
        self.structure: Structure = tuple, None, tuple(parts)
        """That of a tuple of the arguments that are differentiated."""
        self.variables = [leaf.value for leaf in self._leaves if type(leaf) is _Variable]

    @property
    def slots(self) -> list[Spec | None]:
        """For each leaf of those arguments, its spec if it is a variable."""
        return [leaf.value.spec if type(leaf) is _Variable else None for leaf in self._leaves]

    @contextmanager
    def watching(self) -> Iterator[list[Any]]:
        """Gives the arguments to call the function with, in a `with` block that keeps its ops.

        The block must also read the values of the results, since that is an op for a view.
        """
        arguments = list(self._args)
        for position, tree in zip(self._positions, self._rebuilt(self.variables), strict=True):
            arguments[position] = tree
        with watching(self.session, self.variables) as self._tape:
            yield arguments
        self._args = ()

    def gradients(self, cotangents: Sequence[tuple[Spec, Source]]) -> list[Value]:
        """Records a backward pass from some results, and returns each variable's gradient."""
        return backward(self.session, self._tape, cotangents, self.variables)

    def has_open_loops(self, results: Sequence[Spec]) -> bool:
        """Says whether some results come from the variables through a loop of unknown length."""
        steps = self._tape.steps
        return is_open_ended(steps) and is_open_ended(prune(steps, results, ())[0])

    def tangents(self, results: Sequence[Spec], given: Sequence[Source]) -> list[Value]:
        """Records each result's tangent for one of each variable, through any kind of loop."""
        tape, specs = self._tape, [each.spec for each in self.variables]
        for variable in specs:
            if varying_values(tape.steps, [variable]).isdisjoint(results):
                _require_unused(tape, variable, list(results))
        recorder = recording.GradientRecorder(self.session, dict(tape.sources))
        known = {x: recorder.term(tangent).value for x, tangent in zip(specs, given, strict=True)}
        return list(map(recorder.value, push_forward(tape.steps, recorder, known, results)))

    def trees(self, values: Sequence[Value], wrap: _Wrap = stand_in) -> Any:
        """Arranges a value for each variable as a gradient: one tree, or a tuple of them."""
        trees = self._rebuilt(values, wrap)
        return trees[0] if self._is_single else trees

    def _rebuilt(self, values: Sequence[Value], wrap: _Wrap = stand_in) -> Any:
        supply = iter(values)
        leaves = (
            wrap(leaf.given, next(supply), self.make) if type(leaf) is _Variable else leaf
            for leaf in self._leaves
        )
        return unflatten(self.structure, leaves)

    def _split(self, f: Callable[..., Any], position: int) -> Structure:
        """Flattens an argument, with a variable in place of each leaf that has a gradient."""
        found: list[Any] = []
        try:
            structure = flatten(self._args[position], found, RecordFilter(_is_differentiated))
            self._leaves += [
                leaf
                if leaf is None or type(leaf) is Constant
                else _Variable(leaf, _variable(self.session, leaf))
                for leaf in found
            ]
        except RecursionError:
            raise cycle_error(f, position) from None
        except InvalidArgument as cause:
            place = argument_name(f, position)
            raise InvalidArgument(f"{cause} (in {place})", cause.reason) from None
        return structure


class _ValueAndGrad(Transformed):
    """The function that `value_and_grad` returns.

    A call runs f while a `GradientTape` watches, and then records the backward pass as ordinary
    ops.
    """

    __slots__ = ("_argnums", "_has_aux")

    def __init__(
        self,
        transform: Callable[..., Any],
        f: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool,
    ) -> None:
        self._argnums = argnums if isinstance(argnums, int) else tuple(argnums)
        self._has_aux = has_aux
        super().__init__(transform, f, self._argnums, has_aux)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = ForwardPass(self.f, args, kwargs, self._argnums)
        with forward.watching() as arguments:
            result = self.f(*arguments, **kwargs)
            loss = _loss(split_aux(result, self._has_aux)[0])
        recorder = recording.Recorder(loss.session)
        one = recorder.value(recorder("astype", 1, dtype=loss.spec.dtype))
        return result, forward.trees(forward.gradients([(loss.spec, one)]))


class _Grad(_ValueAndGrad):
    """The function that `grad` returns."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, gradients = super().__call__(*args, **kwargs)
        return (gradients, value[1]) if self._has_aux else gradients


def _is_differentiated(field: Any) -> bool:
    return is_array(field) or isinstance(field, float | complex | np.inexact)


def _variable(session: Session, leaf: Any) -> Value:
    """Makes a fresh value for a leaf that is to be differentiated.

    It is fresh so that other uses of the same array, such as in a closure, count as constants.
    """
    if hasattr(leaf, "__dict__") and not (hasattr(leaf, "__array__") or is_run_time(leaf)):
        raise error("BAD_TENSOR", f"{quote(leaf)} is no array; {_USE_TREES}")
    leaf = np.asarray(leaf) if issubclass(type(leaf), int | float | complex) else leaf
    source = to_source(session, leaf, "an argument to differentiate")
    if not is_inexact(source.spec.dtype):
        raise error("NO_GRADIENT", f"an argument is {source.spec}, which has no gradient")
    return recording.apply(session, find_op("reshape"), [source], {"shape": source.spec.shape})[0]


def split_aux(result: Any, has_aux: bool) -> tuple[Any, tuple[Any, ...]]:
    """Splits a function's result into what is differentiated, and a tuple of any `aux`."""
    if not has_aux:
        return result, ()
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise invalid(f"with has_aux, the function must return (value, aux), not {quote(result)}")
    return result[0], (result[1],)


def _loss(loss: Any) -> Value:
    """Checks the function's result, and returns the scalar to differentiate."""
    spec = loss._value.spec if isinstance(loss, ValueHolder) else None
    if not spec or spec.ndim or kind(spec.dtype) != "f":
        raise error(
            "NO_GRADIENT", f"the function must return a real 0-d remote array, not {quote(loss)}"
        )
    return cast(Value, loss._value)


def backward(
    session: Session,
    gradient_tape: GradientTape,
    cotangents: Sequence[tuple[Spec, Source]],
    variables: Sequence[Value],
    *,
    checks: bool = True,
) -> list[Value]:
    """Records a backward pass, and returns each variable's gradient. The tape can be used again.

    A variable that no gradient reaches gets zeros. With `checks`, that is an error if it is wrong.
    """
    recorder = recording.GradientRecorder(session, dict(gradient_tape.sources))
    seeds = [(value, recorder.term(cotangent).value) for value, cotangent in cotangents]
    wrt = [variable.spec for variable in variables]
    found = differentiate(gradient_tape.steps, recorder, seeds, wrt)
    gradients = []
    for variable, gradient in zip(wrt, found, strict=True):
        if gradient is None and checks:
            _require_unused(gradient_tape, variable, [value for value, _ in cotangents])
        term = Term(recorder, gradient) if gradient else Term(recorder, variable).zeros()
        gradients.append(recorder.value(term))
    return gradients


def _require_unused(gradient_tape: GradientTape, variable: Spec, results: list[Spec]) -> None:
    """Raises `NO_GRADIENT` unless zero is the right gradient for a variable that got none.

    Zero is wrong if the variable affects a result through an op without a gradient, or if it was
    read to the client, where it may have affected anything.
    """
    blocked_at = {variable: ""}
    follow_blocks(gradient_tape.steps, blocked_at)
    reads = [line for value, line in gradient_tape.read.items() if value in blocked_at]
    if blocks := [blocked_at[result] for result in results if result in blocked_at]:
        why = f"it reaches the result only through {blocks[0]}"
    elif reads:
        why = f"it was brought to the client at {reads[0]}"
    else:
        return
    raise error(
        "NO_GRADIENT",
        f"an argument of {variable} has no gradient: {why}; "
        "if it is meant as a constant there, use ndwire.stop_gradient",
    )
