"""NumPy's random generators, with methods that take and give arrays on the server."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire._arrays.operands import ValueHolder
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array
from ndwire.numpy._dispatch import on_client, run_locally, to_local
from ndwire.numpy._registry import CLIENT

Method = Callable[..., Any]

# These set or give a generator's state, which stays local.
_OF_STATE = ("seed", "get_state", "set_state", "spawn", "get_bit_generator", "set_bit_generator")


@cache
def _needs_local_arrays(module_name: str | None) -> bool:
    """Says whether a module is part of an installed library that knows nothing of ndwire.

    Such a library, when it is given a generator, may pass what it draws to compiled code.
    """
    names = getattr(sys.modules.get(module_name or ""), "__dict__", {})
    if {"site-packages", "dist-packages"}.isdisjoint(PurePath(names.get("__file__") or "").parts):
        return False
    origins = (
        x.__name__ if type(x) is ModuleType else getattr(x, "__module__", None)
        for x in list(names.values())
        if type(x) is ModuleType or callable(x)
    )
    return not any(str(origin).partition(".")[0] == "ndwire" for origin in origins)


def _is_remote_array(x: Any) -> bool:
    return isinstance(x, ValueHolder) and getattr(x, "ndim", 0) > 0


def _draw(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return run_locally(method, args, kwargs, uploads=True)


def _along(axis: int, ndim: int, indices: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * normalize_axis_index(axis, ndim), indices)


# The next four draw positions, which takes the same numbers from the stream as moving the elements
# would, so that the elements stay on the server.


def _shuffle(method: Method, /, x: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_remote_array(x):
        method(x, *args, **kwargs)
        return
    if type(x) is ndarray and not x.flags.writeable:
        raise ValueError("array is read-only")
    # NumPy checks the arguments, on an array that has no elements to shuffle.
    method(np.empty((0,) * x.ndim), *args, **kwargs)
    axis = args[0] if args else kwargs.get("axis", 0)
    positions = np.arange(x.shape[axis])
    if x.size:
        method(positions)
        x[...] = x[_along(axis, x.ndim, positions)]


def _permutation(method: Method, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_remote_array(x):
        return _draw(method, x, *args, **kwargs)
    method(np.empty((0,) * x.ndim), *args, **kwargs)
    axis = args[0] if args else kwargs.get("axis", 0)
    return as_array(x)[_along(axis, x.ndim, method(x.shape[axis]))]


def _permuted(method: Method, /, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
    if not _is_remote_array(x) or not (out is None or type(out) is ndarray):
        return _draw(method, x, axis=axis, out=out)
    x = as_array(x)
    if out is not None and out.shape != x.shape:
        raise ValueError("out must have the same shape as x")
    # With no axis, NumPy shuffles the elements in the order of the result's memory.
    is_fortran = (x if out is None else out).flags.fnc
    positions = np.arange(x.size).reshape(x.shape).copy("F" if is_fortran else "C")
    moved = x.reshape(-1)[method(positions, axis=axis, out=positions)]
    if out is None:
        return moved.copy("F") if is_fortran else moved
    if not np.can_cast(x.dtype, out.dtype):
        raise TypeError(f"Cannot cast from {x.dtype!r} to {out.dtype!r} by the rule 'safe'")
    out[...] = moved
    return out


def _choice(method: Method, /, a: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_remote_array(a) or not a.size:
        return _draw(method, a, *args, **kwargs)
    if a.ndim > 1 and isinstance(method.__self__, np.random.RandomState):  # type: ignore[attr-defined]
        raise ValueError("a must be 1-dimensional")
    axis = normalize_axis_index(args[3] if len(args) > 3 else kwargs.get("axis", 0), a.ndim)
    positions = method(a.shape[axis], *to_local(args), **to_local(kwargs))
    chosen = as_array(a)[_along(axis, a.ndim, positions)]
    # An integer index gives a view, and the size () asks for an array.
    is_array = a.ndim > 1 or isinstance(positions, np.ndarray)
    return as_array(chosen).copy() if is_array else chosen


def _with_state(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return method(*to_local(args), **to_local(kwargs))


_SPECIAL: dict[str, Method] = {
    "shuffle": _shuffle,
    "permutation": _permutation,
    "permuted": _permuted,
    "choice": _choice,
    **dict.fromkeys(_OF_STATE, _with_state),
}


def _overriding(reference: Any, name: str) -> Method:
    """Wraps a method of one of NumPy's generators."""
    run = _SPECIAL.get(name, _draw)

    @wraps(reference)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = reference.__get__(self)
        caller = sys._getframe(1).f_globals.get("__name__")
        # NumPy's compiled methods call each other, and have no frames, so their caller is ours.
        if caller in (__name__, run_locally.__module__):
            return bound(*args, **kwargs)
        if _needs_local_arrays(caller) and not any(map(_is_remote_array, args)):
            return bound(*args, **kwargs)
        return run(bound, *args, **kwargs)

    return method


class _GeneratorType(type):
    """Overrides the methods of one of NumPy's classes, and lets its instances count as ours."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        if not isinstance(base := bases[0], _GeneratorType) and namespace["__module__"] == __name__:
            cls.__module__ = "ndwire.numpy.random"
            CLIENT[base] = cls
            for key, member in vars(base).items():
                if callable(member) and not key.startswith("_"):
                    setattr(cls, key, _overriding(member, key))

    def __instancecheck__(cls, instance: object) -> bool:
        base = cls.__bases__[0]
        return type.__instancecheck__(base if CLIENT.get(base) is cls else cls, instance)


class Generator(np.random.Generator, metaclass=_GeneratorType):
    """NumPy's `Generator`, which gives the same numbers, in arrays on the server.

    An installed library that does not import ndwire, such as SciPy, gets local arrays from it.
    """

    def __reduce__(self) -> Any:
        return type(self), (self.bit_generator,)


class RandomState(np.random.RandomState, metaclass=_GeneratorType):
    """NumPy's legacy `RandomState`, with the same changes as `Generator`."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(to_local(seed))

    def __reduce__(self) -> Any:
        return type(self), *super().__reduce__()[1:]


@on_client(np.random.default_rng)
def default_rng(seed: Any = None) -> Generator:
    """Makes a `Generator` from whatever NumPy's `default_rng` takes."""
    if issubclass(type(seed), Generator):
        return seed  # type: ignore[no-any-return]
    return Generator(np.random.default_rng(to_local(seed)).bit_generator)


def _legacy_function(name: str) -> None:
    """Registers the counterpart of a function that draws from NumPy's global state."""
    reference = getattr(np.random, name)
    run = partial(_SPECIAL.get(name, _draw), reference)

    @on_client(reference)
    def function(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "ndwire.numpy.random", reference.__doc__


for _name in np.random.mtrand.__all__:
    if _name != "RandomState":
        _legacy_function(_name)
