"""The arguments of a call to a program, sorted into run-time inputs and the signature."""

from collections.abc import Callable, Hashable
from enum import Enum, IntEnum
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.device import ClientDevice
from ndwire._transforms.snapshots import Snapshot, is_library
from ndwire._transforms.transforms import argument_name
from ndwire._transforms.trees import (
    Constant,
    RecordFilter,
    Structure,
    count_leaves,
    flatten,
    is_record,
    unwrap,
)

_RUN_TIME = RemoteArray, float, complex, np.generic
_NUMPY_INTEGERS = np.integer, np.bool_
# Two of one type that are equal cannot be told apart.
_EXACT = frozenset({NoneType, bool, int, str, bytes, EllipsisType})
_SYMBOLS = *_NUMPY_INTEGERS, np.dtype, np.ufunc, Enum, ClientDevice


class Static(IntEnum):
    """Which arguments are fixed in the signature, although they could be run-time inputs.

    A function whose trace fails is traced again with more of them fixed, since it may need their
    values, as it does for a shape.
    """

    NOTHING = 0
    INTEGERS = 1
    """NumPy's integer and bool scalars."""
    RECORDS = 2
    """Those, and the arrays in dataclasses and the like."""


def is_array(leaf: Any) -> bool:
    return hasattr(type(leaf), "__dlpack__")


def _is_value_record(kind: type) -> bool:
    """One that compares by identity stays whole, since a copy would not be equal to it."""
    equality: object = kind.__eq__
    return is_record(kind) and equality is not object.__eq__


_VALUE_RECORDS = RecordFilter(is_array, _is_value_record)


def is_run_time(leaf: Any) -> bool:
    return isinstance(leaf, _RUN_TIME) or is_array(leaf)


def value_key(leaf: Any) -> tuple[object, object] | None:
    """A key for a leaf that cannot change. It is None for any other."""
    kind = type(leaf)
    if kind in _EXACT or isinstance(leaf, _SYMBOLS) or (kind is ModuleType and is_library(leaf)):
        return kind, leaf
    if kind is float:
        return kind, leaf.hex()
    return (kind, leaf) if kind is type and issubclass(leaf, np.generic) else None


class FlatArguments:
    """The leaves of `(args, kwargs)`. `objects` are those that are neither inputs nor immutable."""

    def __init__(self, arguments: tuple[Any, Any], static: int) -> None:
        self.arguments, self.static = arguments, static
        self.leaves: list[Any] = []
        self.structure = flatten(
            arguments, self.leaves, self.record_filter if static else _VALUE_RECORDS
        )
        if static:
            self.leaves = [
                Constant(leaf) if isinstance(leaf, _NUMPY_INTEGERS) else leaf
                for leaf in self.leaves
            ]
        self.inputs: list[Any] = []
        self.objects: list[Any] = []
        self.snapshots: list[Snapshot] = []
        self.key: list[object] = [self.structure]
        """The signature, but for the forms of the inputs."""
        for leaf in self.leaves:
            if type(leaf) is RemoteArray or is_run_time(leaf):
                self.inputs.append(leaf)
                self.key.append(None)
            else:
                self.key.append(value_key(value := unwrap(leaf)) or self.watch(value))

    @property
    def record_filter(self) -> RecordFilter | None:
        """What it was flattened with."""
        return None if self.static == Static.RECORDS else _VALUE_RECORDS

    def watch(self, instance: Any) -> Hashable:
        self.objects.append(instance)
        self.snapshots.append(Snapshot(instance))
        return self.snapshots[-1].key

    @property
    def type_key(self) -> Hashable:
        """Equal for calls that differ only in their values."""
        return self.structure, tuple(map(type, self.leaves))

    def has_changed(self) -> bool:
        """Whether any of its objects has, since the call began."""
        return not all(map(Snapshot.matches, self.snapshots, map(Snapshot, self.objects)))

    def with_more_static(self) -> "FlatArguments | None":
        """The same call with fewer run-time inputs, if there is one."""
        candidates = (
            FlatArguments(self.arguments, static) for static in Static if static > self.static
        )
        return next((flat for flat in candidates if len(flat.inputs) < len(self.inputs)), None)


def name_leaves(f: Callable[..., Any], structure: Structure) -> list[str]:
    """For each leaf of `(args, kwargs)`, the name of the argument that it is in."""
    return [name for name, part in name_arguments(f, structure) for _ in range(count_leaves(part))]


def name_arguments(f: Callable[..., Any], structure: Structure) -> list[tuple[str, Structure]]:
    assert structure
    (_, _, positional), (_, keywords, named) = structure[2]
    places = (*enumerate(positional), *zip(keywords, named, strict=True))
    return [(argument_name(f, place), part) for place, part in places]
