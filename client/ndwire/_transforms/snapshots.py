"""The state of an object at one moment, by which a program notices that it has changed."""

import hashlib
import io
import logging
import pickle
import sys
import weakref
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ndwire._arrays.operands import ValueHolder
from ndwire._transforms.bindings import variables
from ndwire._transforms.transforms import Transformed
from ndwire._transforms.trees import attributes

# Objects of these types count by identity alone. A function or a module is examined only if it is
# the root, since all of the process's state can be reached through one.
_OPAQUE = FunctionType, ModuleType, logging.Logger, io.IOBase
_IMMUTABLE_TYPE = 1 << 8


class Snapshot:
    """A digest of all that pickle can reach from an object, and the remote arrays on the way.

    So it sees through `__dict__`, `__slots__`, containers, cycles, local arrays and random
    generators, and tells 1 from 1.0 and 0.0 from -0.0. No `__eq__` or `__hash__` is called.
    """

    def __init__(self, root: Any) -> None:
        digest = hashlib.sha256()
        walker = _Walker(SimpleNamespace(write=digest.update), root)
        try:
            walker.dump(root)
        except RecursionError:
            walker.values.append(object())
        self.arrays, self.objects = walker.arrays, walker.objects
        # Ids are compared, so what they belong to must stay alive.
        self._values = walker.values
        contents = digest.digest(), tuple(map(id, self.objects))
        self._state = contents, tuple(map(id, self._values))
        self.key: Hashable = id(root) if _has_identity(root) else contents
        """The object's key in a signature: its identity if it hashes by that, or its contents."""
        self._root: Any = root if _has_identity(root) else None
        with suppress(TypeError):
            self._root = weakref.ref(self._root)

    def matches(self, later: "Snapshot") -> bool:
        """Returns whether a later snapshot with the same key shows no change."""
        return self._state == later._state and not self.is_collected

    @property
    def is_collected(self) -> bool:
        """Whether the object was keyed by identity and is gone, so that nothing can match it."""
        return type(self._root) is weakref.ref and self._root() is None


def _has_identity(instance: Any) -> bool:
    """Returns whether the object hashes by identity, as an instance of a plain class does."""
    method: object = type(instance).__hash__
    return method is object.__hash__


def _node() -> None:
    """The constructor that `_Walker` gives pickle for every object. It is never called."""


class _Walker(pickle.Pickler):
    """A pickler that only traverses: its output goes to a hash, and is never loaded."""

    def __init__(self, sink: Any, root: Any) -> None:
        super().__init__(sink, protocol=5)
        self._root = root
        self.arrays: list[ValueHolder] = []
        """What holds each remote array's value, which its views share."""
        self.values: list[object] = []
        self.objects: list[Any] = []
        """The objects that are compared by identity, such as classes and functions."""

    def reducer_override(self, instance: Any) -> Any:
        """Pickles an object as its `_contents`. Plain numbers, strings and containers skip it."""
        if instance is _node:
            return NotImplemented
        return _node, (), self._contents(instance)

    def _contents(self, instance: Any) -> Any:
        """Returns the part of an object's state that is hashed."""
        kind: type = type(instance)
        if ValueHolder in kind.__mro__:
            self.arrays.append(instance._storage)
            self.values.append(instance._storage._value)
            return instance._window
        if _has_identity(instance) and instance is not self._root:
            self.objects.append(instance)
        if kind is np.ndarray and not instance.dtype.hasobject:
            elements = np.ascontiguousarray(instance).reshape(-1).view(np.uint8)
            return str(instance.dtype), instance.shape, pickle.PickleBuffer(elements.data)
        if isinstance(instance, type):
            return [_class_data(each) for each in instance.__mro__ if _is_mutable(each)]
        if kind is MethodType:
            return instance.__func__, instance.__self__
        if kind is BuiltinFunctionType:
            return instance.__qualname__, instance.__self__
        if kind is MappingProxyType:
            return dict(instance)
        if isinstance(instance, Transformed):
            if instance is self._root:
                self._root = instance.f
            return instance.f
        if instance is self._root and kind in (FunctionType, ModuleType):
            return _own_data(instance)
        if isinstance(instance, _OPAQUE) or _is_sdk_object(kind):
            if not _has_identity(instance):
                self.objects.append(instance)
            return None
        return kind, self._reduce(instance)

    def _reduce(self, instance: Any) -> list[Any]:
        """Returns an ordinary object's attributes, and the state that it gives to pickle."""
        parts: list[Any] = []
        # A `__getstate__` may leave attributes out.
        with suppress(TypeError):
            parts.append(attributes(instance))
        try:
            reduced = instance.__reduce_ex__(5)
        except Exception:
            if isinstance(instance, Iterator):
                # A generator's position cannot be read, so a new object makes it count as changed.
                self.values.append(object())
            elif not _has_identity(instance):
                self.objects.append(instance)
            return parts
        if isinstance(reduced, str):
            return [*parts, reduced]
        # The last two are iterators, over the items of a list and of a dict.
        return [*parts, reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def is_library(module: ModuleType | None) -> bool:
    """Returns whether a module is ndwire's, Python's or an installed package's, not the user's."""
    package = getattr(module, "__name__", "").partition(".")[0]
    is_installed = "-packages" in (getattr(module, "__file__", None) or "")
    return is_installed or package == "ndwire" or package in sys.stdlib_module_names


def _own_data(owner: FunctionType | ModuleType) -> Any:
    """Returns a module's variables, or a function's attributes, defaults and variables.

    A library's function gives only its attributes.
    """
    named = {name: value for name, value in vars(owner).items() if not name.startswith("__")}
    if isinstance(owner, ModuleType) or is_library(sys.modules.get(owner.__module__)):
        return named
    return named, owner.__defaults__, owner.__kwdefaults__, variables(owner)


@lru_cache(256)
def _is_sdk_object(kind: type) -> bool:
    """Returns whether a type is one of the SDK's stateful ones, such as a client or a job.

    Their state is ignored, since it changes with every RPC. The SDK's tuples and dataclasses are
    ordinary data.
    """
    is_data = issubclass(kind, tuple) or hasattr(kind, "__dataclass_fields__")
    return str(kind.__module__).startswith("ndwire.") and not is_data


def _is_mutable(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _class_data(kind: type) -> dict[str, Any]:
    """Returns a class's data attributes, without methods, properties or special names."""
    return {
        name: value
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }
