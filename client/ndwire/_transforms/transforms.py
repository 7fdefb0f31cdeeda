"""The base of the functions that `program`, `grad`, `vmap` and the like return."""

import functools
import inspect
import operator
import sys
from abc import abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any

from ndwire._transforms.trees import flatten
from ndwire.errors import Error
from ndwire.ops.spec import invalid


class Transformed:
    """The function that `transform(f, *options)` returns.

    Like a plain function, it has f's name and docstring, binds as a method, and can be pickled.
    """

    __slots__ = ("__dict__", "__weakref__", "_arguments", "_restore", "_transform", "f")
    __qualname__: str

    def __init__(self, transform: Callable[..., Any], f: Callable[..., Any], *options: Any) -> None:
        functools.update_wrapper(self, f)
        self.f, self._transform = f, transform
        arguments = self._arguments = f, *options
        module, name = self.__module__, getattr(self, "__qualname__", "")

        def restore() -> Any:
            found = _find(module, name)
            is_original = getattr(found, "_arguments", None) is arguments
            return found if is_original else transform(*arguments)

        restore.__module__, restore.__qualname__ = module, f"{name}._restore"
        self._restore = restore

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if _find(self.__module__, getattr(self, "__qualname__", "")) is not self:
            return self._transform, self._arguments
        # As a decorator this has taken f's name, so pickle cannot find f. `_restore` goes in its
        # place: pickle sends that by name, and cloudpickle by value if the module cannot be
        # imported.
        return operator.call, (self._restore,)

    def __deepcopy__(self, memo: object) -> "Transformed":
        return self

    def __repr__(self) -> str:
        return f"<ndwire.{self._transform.__name__} of {self.f!r}>"


def _find(module: str, name: str) -> Any:
    """Returns the object with that qualified name in a loaded module, or None."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def argument_name(f: Callable[..., Any], place: int | str) -> str:
    """Describes f's argument at a position, or with a keyword, for an error message."""
    if isinstance(place, int):
        try:
            parameters = inspect.signature(f).parameters.values()
        except ValueError:
            return f"the argument at position {place}"
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if place >= len(names):
            return f"the argument at position {place}"
        place = names[place]
    return f"the argument {place!r}"


def cycle_error(f: Callable[..., Any], place: int | str) -> Error:
    return invalid(f"{argument_name(f, place)} holds itself, or nests too deeply")


def refuse_cycles(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises for the first argument that cannot be flattened."""
    places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for place, argument in places:
        try:
            flatten(argument, [])
        except RecursionError:
            raise cycle_error(f, place) from None
