"""How the namespace's functions reach the catalogue."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.device import ClientDevice, placed, session_on
from ndwire._arrays.operands import apply_op, session_for, to_source
from ndwire._arrays.recording import strong
from ndwire._outputs import named_outputs
from ndwire.ops import CATALOGUE

Axes: TypeAlias = int | Sequence[int] | None
DeviceLike: TypeAlias = ClientDevice | str | None
"""A client's device, or the name of one of its server's workers."""

Function = TypeVar("Function", bound=Callable[..., Any])


def call(name: str, /, *inputs: Any, device: DeviceLike = None, **attrs: object) -> RemoteArray:
    """Records an op with one output, on `device` if that is given."""
    (value,) = apply_op(CATALOGUE[name], inputs, attrs, session_on(device))
    return RemoteArray(placed(strong(value, value.session), device))


def call_for_tuple(name: str, /, *inputs: Any, **attrs: object) -> Any:
    """Records an op with several outputs, and returns them as a named tuple."""
    op = CATALOGUE[name]
    return named_outputs(op.output_names, tuple(map(RemoteArray, apply_op(op, inputs, attrs))))


def to_remote(*arguments: Any) -> list[RemoteArray]:
    """Converts each argument to a remote array, all on one client."""
    session = session_for(arguments)
    return [
        RemoteArray(strong(to_source(session, each, "an array"), session)) for each in arguments
    ]


def documented(function: Function, name: str = "") -> Function:
    """Gives a function the docs of the op that it is named after."""
    op = CATALOGUE[name or function.__name__]
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"{op.summary}\n\n{op.doc}".strip()
    return function


def set_public_module(*modules: ModuleType) -> None:
    """Sets the `__module__` of each function made here to the first module that exports it.

    That is where pickle looks for it.
    """
    for module in modules:
        for name in module.__all__:
            if getattr(member := getattr(module, name), "__module__", None) == __name__:
                member.__module__ = module.__name__


def unary(name: str) -> Callable[[Any], RemoteArray]:
    """Makes the function for an op of one input."""

    def function(x: Any, /) -> RemoteArray:
        return call(name, x)

    return documented(function, name)


def binary(name: str) -> Callable[[Any, Any], RemoteArray]:
    """Makes the function for an op of two inputs."""

    def function(x1: Any, x2: Any, /) -> RemoteArray:
        return call(name, x1, x2)

    return documented(function, name)


def multi_output(name: str) -> Callable[[Any], Any]:
    """Makes the function for an op of one input and several outputs."""

    def function(x: Any, /) -> Any:
        return call_for_tuple(name, x)

    return documented(function, name)
