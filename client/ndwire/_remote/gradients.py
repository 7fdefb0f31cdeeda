"""Gradients of Python functions of remote arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndwire._remote import recording
from ndwire._remote.array import RemoteArray, op
from ndwire._remote.operands import session_for, to_source
from ndwire._remote.session import Session
from ndwire._remote.trees import flatten, unflatten
from ndwire._remote.values import History, Value
from ndwire.errors import error, quote
from ndwire.graph.gradient import GRADIENT_OF, differentiate
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact, kind
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.term import Term


def stop_gradient(x: Any) -> Any:
    """An array, or nested lists, tuples and dicts of them, as constants."""
    leaves: list[Any] = []
    structure = flatten(x, leaves)
    # A traced Python float is a constant already, and stays weakly typed.
    stopped = (
        op("stop_gradient", v) if isinstance(v, RemoteArray) and not v._value.spec.weak else v
        for v in leaves
    )
    return unflatten(structure, stopped)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but it returns the gradients alone, or `(gradients, aux)`."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def gradients(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradients


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns f's value, and its gradient for the arguments at `argnums`.

    f returns a real 0-d remote array, or with `has_aux` a pair of that and anything. Each argument
    may be nested lists, tuples and dicts of arrays, and its gradient has the same structure.
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> Any:
        if len({p % len(args) for p in positions if -len(args) <= p < len(args)}) < len(positions):
            raise invalid(
                f"argnums {quote(argnums)} must pick from {len(args)} arguments, each once"
            )
        everything: list[Any] = []
        flatten((args, kwargs), everything)
        session = session_for(everything)
        leaves: list[Any] = []
        structure = flatten([args[position] for position in positions], leaves)
        variables = [_variable(session, leaf) for leaf in leaves]
        arguments = list(args)
        trees = unflatten(structure, map(RemoteArray, variables))
        for position, tree in zip(positions, trees, strict=True):
            arguments[position] = tree

        history = History(variables)
        session.histories.append(history)
        try:
            with recording.inside(session, recording.current.trace):
                result = f(*arguments, **kwargs)
        finally:
            session.histories.remove(history)
        trees = unflatten(structure, iter(_backward(history, _loss(result, has_aux), variables)))
        return result, trees[0] if isinstance(argnums, int) else tuple(trees)

    return both


def _variable(session: Session, leaf: Any) -> Value:
    """A value of its own, so that other uses of the same array count as constants."""
    leaf = np.asarray(leaf) if isinstance(leaf, int | float | complex) else leaf
    source = to_source(session, leaf, "an argument to differentiate")
    if not is_inexact(source.spec.dtype):
        raise error("NO_GRADIENT", f"an argument is {source.spec}, which has no gradient")
    return recording.apply(session, find_op("reshape"), [source], {"shape": source.spec.shape})[0]


def _loss(result: Any, has_aux: bool) -> Value:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise invalid(f"with has_aux, the function must return (value, aux), not {quote(result)}")
    loss = result[0] if has_aux else result
    if not isinstance(loss, RemoteArray) or loss.ndim or kind(loss.dtype) != "f":
        raise error(
            "NO_GRADIENT", f"the function must return a real 0-d remote array, not {quote(loss)}"
        )
    return loss._value


def _backward(history: History, loss: Value, variables: Sequence[Value]) -> list[RemoteArray]:
    recorder = recording.GradientRecorder(loss.session, history.sources)
    one = recorder("ones", shape=(), dtype=loss.spec.dtype)
    wrt = [variable.spec for variable in variables]
    found = differentiate(history.steps, recorder, [(loss.spec, recorder.keep(one))], wrt)
    gradients = []
    for variable, gradient in zip(wrt, found, strict=True):
        if gradient is None:
            _require_unused(history, variable, loss.spec)
        term = Term(recorder, gradient) if gradient else Term(recorder, variable).zeros()
        gradients.append(RemoteArray(recorder.value(term)))
    return gradients


def _require_unused(history: History, variable: Spec, loss: Spec) -> None:
    """No gradient reached the variable. That is a true zero only if it could not sway the loss."""
    blocked_at = {variable: ""}
    for step in history.steps:
        # A rule uses masks and indices as the constants that they are, wherever it is smooth.
        is_rule = step.label.startswith(GRADIENT_OF)
        reached = [
            (port, v)
            for port, v in zip(step.op.inputs, step.inputs, strict=True)
            if v and v in blocked_at and not (is_rule and not is_inexact(v.dtype))
        ]
        if reached and step.op.name != "stop_gradient":
            port, source = reached[0]
            for output, value in zip(step.op.outputs, step.outputs, strict=True):
                flows = port.vjp and not output.constant and is_inexact(value.dtype)
                here = "" if flows else f"{step.op.name} at {step.label}"
                blocked_at[value] = blocked_at[source] or here
    reads = [line for value, line in history.read.items() if value in blocked_at]
    if loss in blocked_at:
        why = f"it reaches the result only through {blocked_at[loss]}"
    elif reads:
        why = f"it was brought to the client at {reads[0]}"
    else:
        return
    raise error(
        "NO_GRADIENT",
        f"an argument of {variable} has no gradient: {why}; "
        "if it is meant as a constant there, use ndwire.stop_gradient",
    )
