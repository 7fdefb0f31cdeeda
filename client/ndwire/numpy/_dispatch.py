"""Decides where a call runs: on the server, or in local NumPy with or without a warning.

A function joins `ndwire.numpy`, and NumPy's own dispatch, by `@implements(np.name)` in a module
that `__init__.py` imports. Its body converts arguments with `as_array`, computes with other such
functions, operators or `op`, and ends with `result`, all from `_convert.py`. It may raise:

- `Unsupported("why")` for arguments that the server cannot take. The call then falls back.
- `TypeError`, or `InvalidArgument` as the ops' own checks and `invalid` do, for arguments whose
  shapes or dtypes are wrong. The call is then repeated in NumPy on stand-ins that have no elements,
  so the program gets NumPy's own exception. If NumPy has no objection, the call falls back.
- Any other exception, such as a `ValueError` about elements, which reaches the program as it is.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from importlib import import_module
from types import ModuleType, NoneType
from typing import Any, TypeVar, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ndwire._arrays.connection import any_connection
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.recording import current
from ndwire._strict import fall_back
from ndwire.errors import InvalidArgument
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import holds_remote, upload
from ndwire.numpy._flat import flatiter
from ndwire.numpy._registry import CLIENT, DEFERRED, OF_DEFERRED, SERVER, NotNumeric, Unsupported
from ndwire.numpy._scalar import scalar
from ndwire.wire.tensors import is_supported

Function = TypeVar("Function", bound=Callable[..., Any])

RECOVERABLE = NotNumeric, Unsupported, TypeError, InvalidArgument
_NUMBERS = frozenset({bool, int, float, complex})
_ORDINARY = _NUMBERS | {ndarray, scalar, np.ndarray, np.memmap, list, tuple, str, type, NoneType}
_SIMPLE = _ORDINARY - {list, tuple}
_MAX_FOLDED = 64


class _ThreadState(threading.local):
    is_inside = False
    """Whether one of our functions is running, so that only the outermost one falls back."""


_state = _ThreadState()


def is_foreign(x: Any) -> bool:
    """Says whether NumPy lets an object handle calls itself, as pandas and masked arrays do."""
    kind = type(x)
    if kind in _ORDINARY or issubclass(kind, ValueHolder | type):
        return False
    return hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")


def _mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """Applies a function to each item in nested lists, tuples and dicts."""
    if type(nested) is dict:
        return {key: _mapped(function, item) for key, item in nested.items()}
    if not isinstance(nested, list | tuple):
        return function(nested)
    items = [_mapped(function, item) for item in nested]
    return nested._make(items) if hasattr(nested, "_make") else type(nested)(items)


def to_remote(nested: Any) -> Any:
    """Uploads each numeric NumPy array in nested lists and tuples. Anything else stays as it is."""

    def convert(x: Any) -> Any:
        is_numeric = type(x) is np.ndarray and x.dtype.isnative and is_supported(x.dtype)
        return upload(x) if is_numeric else x

    return _mapped(convert, nested)


def _download(x: Any) -> Any:
    if not isinstance(x, ValueHolder | flatiter):
        return x
    return np.asarray(x)[()] if type(x) is scalar else np.asarray(x)


def to_local(nested: Any) -> Any:
    """Downloads each remote array in nested lists, tuples and dicts."""
    return _mapped(_download, nested)


def stand_in(x: Any) -> Any:
    """Replaces an array with a local one of its shape and dtype, whose elements share one 1."""
    if type(x) is scalar:
        return x.dtype.type(1) if x._known is None else x._known
    if isinstance(x, ValueHolder) or (type(x) is np.ndarray and x.dtype.kind in "biufc"):
        array: Any = x
        elements = array._peek() if type(x) is ndarray else x if type(x) is np.ndarray else None
        if elements is not None and elements.size <= _MAX_FOLDED:
            return elements.copy()
        return as_strided(np.ones(1, array.dtype), array.shape, [0] * array.ndim)
    return x


def run_locally(reference: Callable[..., Any], args: Any, kwargs: Any, uploads: bool) -> Any:
    """Calls NumPy on downloaded copies, and writes back those that it changed."""
    copies: dict[int, tuple[Any, Any, bytes]] = {}

    def copy(x: Any) -> Any:
        if type(x) is not ndarray:
            return _download(x)
        if id(x) not in copies:
            copies[id(x)] = x, (local := np.asarray(x)), local.tobytes()
            local.flags.writeable = x._writeable
        return copies[id(x)][1]

    outcome = reference(*_mapped(copy, args), **_mapped(copy, kwargs))
    originals = {id(x): x for x in (*args, *kwargs.values()) if isinstance(x, np.ndarray)}
    for array, local, before in copies.values():
        originals[id(local)] = array
        if local.tobytes() != before:
            array[...] = local
    convert = to_remote if uploads else lambda x: x
    return _mapped(lambda x: originals[id(x)] if id(x) in originals else convert(x), outcome)


def name_of(reference: Any) -> str:
    """Names a NumPy function or method for a message."""
    if isinstance(owner := getattr(reference, "__self__", None), np.ufunc):
        return f"{name_of(owner)}.{reference.__name__}"
    name: str = getattr(reference, "__qualname__", reference.__name__)
    module = getattr(reference, "__module__", None)
    # Another library's ufunc does not say where it is from.
    is_anonymous = not module and isinstance(reference, np.ufunc) and not hasattr(np, name)
    return name if is_anonymous else f"{module or 'numpy'}.{name}"


def falling_back(name: str, why: str, args: Any, kwargs: Any) -> AbstractContextManager[object]:
    """Warns of a fallback, and returns the context to run it in, so that a profile shows it."""
    fall_back(name, why)
    session = _session_in((*args, *kwargs.values())) or current.session
    probe = (session or any_connection()).transfers.transport.probe
    return probe.span("fallback", name) if probe else nullcontext()


def recover(reference: Callable[..., Any], args: Any, kwargs: Any, cause: Exception) -> Any:
    """Finishes a call whose implementation raised one of `RECOVERABLE`."""
    if _state.is_inside or getattr(cause, "reason", "BAD_ARGUMENT") != "BAD_ARGUMENT":
        raise cause
    if isinstance(cause, NotNumeric):
        return run_locally(reference, args, kwargs, uploads=False)
    if not isinstance(cause, Unsupported):
        try:
            with warnings.catch_warnings(action="ignore"):
                reference(*_mapped(stand_in, args), **_mapped(stand_in, kwargs))
        except np.linalg.LinAlgError as objection:
            # A stand-in is singular, which says nothing about the real matrix.
            if "must be" in str(objection) or "dimension" in str(objection):
                raise objection from None
        except Exception as objection:
            raise objection from None
        if current.trace or isinstance(cause, IndexError) or "different clients" in str(cause):
            raise cause
    with falling_back(name_of(reference), str(cause), args, kwargs):
        return run_locally(reference, args, kwargs, uploads=True)


def call(reference: Any, implementation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls an implementation, in the session of its first remote argument, and recovers."""
    if _state.is_inside:
        return implementation(*args, **kwargs)
    outer = current.session
    try:
        current.session = _session_in((*args, *kwargs.values())) or outer
        try:
            _state.is_inside = True
            return implementation(*args, **kwargs)
        except RECOVERABLE as cause:
            _state.is_inside = False
            return recover(reference, args, kwargs, cause)
    finally:
        _state.is_inside, current.session = False, outer


def _session_in(arguments: Iterable[Any]) -> Any:
    for x in arguments:
        if type(x) is ndarray:
            return x._cell._value.session
        if type(x) is scalar:
            return x._session
        if isinstance(x, ValueHolder):
            return x._storage._value.session
        if type(x) in (list, tuple) and (session := _session_in(x[:_MAX_FOLDED])):
            return session
    return None


def call_foreign(reference: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Leaves a call to NumPy, which hands it to the foreign object among its arguments."""
    found: list[Any] = []
    _mapped(found.append, (args, kwargs))
    if any(is_foreign(x) and not isinstance(x, np.ndarray) for x in found):
        return reference(*args, **kwargs)
    return run_locally(reference, args, kwargs, uploads=False)


def has_foreign(arguments: Sequence[Any]) -> bool:
    """Says whether an argument is foreign, or is a list that starts with a foreign object."""
    if _SIMPLE.issuperset(map(type, arguments)):
        return False
    return any(is_foreign(x[0] if type(x) in (list, tuple) and x else x) for x in arguments)


def _is_literal(x: Any) -> bool:
    if type(x) in (list, tuple):
        return len(x) <= _MAX_FOLDED and _NUMBERS.issuperset(map(type, x))
    return type(x) in _NUMBERS or issubclass(type(x), np.generic)


def implements(
    *references: Any,
    aliases: bool = False,
    folds: bool = False,
    converts: bool = False,
    calls_back: bool = False,
) -> Callable[[Function], Function]:
    """Registers a function as the counterpart of one or more of NumPy's.

    Args:
        aliases: It returns a view of its first argument, or changes that. So for a local array
            there, NumPy's function is called, and nothing is uploaded.
        folds: For a Python number or a short list of them, and nothing remote, NumPy's function is
            called. `np.prod(shape)` then takes no round trip, and can be read in a program.
        converts: It takes foreign objects, such as pandas', as plain arrays.
        calls_back: It calls a function of the program's, so it is never repeated, and its errors
            are left alone. It calls `falling_back` itself where it has to.
    """
    reference = references[0]

    def decorate(implementation: Function) -> Function:
        @wraps(implementation)
        def function(*args: Any, **kwargs: Any) -> Any:
            if calls_back or _state.is_inside:
                return implementation(*args, **kwargs)
            if (
                DEFERRED
                and reference in OF_DEFERRED
                and len(args) == 1
                and not kwargs
                and (found := OF_DEFERRED[reference](*args)) is not None
            ):
                return found
            if not converts and has_foreign((*args, *kwargs.values())):
                return call_foreign(reference, args, kwargs)
            if args and type(args[0]) is not ndarray:
                if aliases and isinstance(args[0], np.ndarray):
                    return run_locally(reference, args, kwargs, uploads=False)
                if folds and _is_literal(args[0]) and not holds_remote([*args, *kwargs.values()]):
                    return to_remote(reference(*args, **kwargs))
            return call(reference, implementation, args, kwargs)

        _adopt(function, reference)
        SERVER.update(dict.fromkeys(references, function))
        return cast(Function, function)

    return decorate


def _adopt(function: Any, reference: Any) -> None:
    """Gives a function NumPy's name and help, in our namespace, where pickle will look for it."""
    module = getattr(reference, "__module__", None) or "numpy"
    function.__module__ = f"ndwire.{module}"
    function.__name__ = function.__qualname__ = reference.__name__
    function.__doc__ = reference.__doc__
    # `inspect.signature` follows this.
    vars(function).setdefault("__wrapped__", reference)


def on_client(*references: Any) -> Callable[[Function], Function]:
    """Registers a counterpart that belongs in this process, and so is no fallback."""

    def decorate(function: Function) -> Function:
        CLIENT.update(dict.fromkeys(references, function))
        return function

    return decorate


def downloading(
    reference: Any,
    finish: Callable[[Any], Any] = lambda x: x,
    unless: Callable[..., bool] | None = None,
) -> None:
    """Registers NumPy's own function, on downloaded arguments. `finish` converts its result.

    The function does nothing if `unless` is true of the arguments.
    """

    def function(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if unless and unless(*args, **kwargs):
            return None
        return finish(reference(*to_local(args), **to_local(kwargs)))

    _adopt(function, reference)
    function.__module__ = f"ndwire.{reference.__module__.partition('._')[0]}"
    CLIENT[reference] = function


def fallback(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the counterpart of a function that we lack, which warns and runs it locally."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if has_foreign((*args, *kwargs.values())):
            return call_foreign(reference, args, kwargs)
        found: list[Any] = []
        _mapped(found.append, (args, kwargs))
        local = [x for x in found if type(x) is np.ndarray or issubclass(type(x), np.generic)]
        if all(is_supported(x.dtype) for x in local):
            with falling_back(name_of(reference), "", args, kwargs):
                return run_locally(reference, args, kwargs, uploads=True)
        return run_locally(reference, args, kwargs, uploads=False)

    _adopt(function, reference)
    return function


def counterpart(reference: Any) -> Any:
    """Returns what our namespace has in place of one of NumPy's objects.

    Constants, types and modules are NumPy's own.
    """
    if not callable(reference) and not hasattr(reference, "__getitem__"):
        return reference
    if not isinstance(reference, dict) and (
        found := SERVER.get(reference) or CLIENT.get(reference)
    ):
        return found
    is_function = callable(reference) and hasattr(reference, "__name__")
    return fallback(reference) if is_function and not isinstance(reference, type) else reference


def export(namespace: dict[str, Any], module: Any) -> None:
    """Fills one of our modules with the counterpart of each public name of NumPy's.

    A name is looked up at its first use, since NumPy itself imports some of them only then.
    """

    def lookup(name: str) -> Any:
        if name.startswith("_") and not name.startswith(("__array_", "__version__")):
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        found = getattr(module, name)
        is_child = isinstance(found, ModuleType) and found.__name__ == f"{module.__name__}.{name}"
        if is_child and "__path__" in namespace:
            return import_module(f"{namespace['__name__']}.{name}")
        return namespace.setdefault(name, counterpart(found))

    names = [name for name in module.__all__ if not name.startswith("_")]
    namespace.update(__getattr__=lookup, __all__=names, __dir__=lambda: names)


def _array_function(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not all(issubclass(kind, ValueHolder | np.ndarray) for kind in types):
        return NotImplemented
    return counterpart(function)(*args, **kwargs)


def _array_ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: Any) -> Any:
    operands = (*inputs, *kwargs.get("out", ()))
    if any(is_foreign(x) and not isinstance(x, np.ndarray) for x in operands):
        return NotImplemented
    if ufunc in SERVER:
        return getattr(SERVER[ufunc], method)(*inputs, **kwargs)
    return fallback(ufunc if method == "__call__" else getattr(ufunc, method))(*inputs, **kwargs)


SERVER[np.ndarray.__array_function__] = _array_function
SERVER[np.ndarray.__array_ufunc__] = _array_ufunc
