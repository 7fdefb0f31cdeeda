"""Splits a program's arguments into run-time inputs and a signature.

A run-time input, such as an array, may change between runs of one trace. The signature is
everything else, and a new signature needs a new trace.
"""

from collections.abc import Callable, Hashable
from enum import Enum, IntEnum
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.device import ClientDevice
from ndwire._arrays.operands import ValueHolder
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

_RUN_TIME = ValueHolder, float, complex, np.generic
_NUMPY_INTEGERS = np.integer, np.bool_
# Immutable types whose equal values are interchangeable, unlike the floats 0.0 and -0.0.
_EXACT = frozenset({NoneType, bool, int, str, bytes, EllipsisType})
_SYMBOLS = *_NUMPY_INTEGERS, np.dtype, np.ufunc, Enum, ClientDevice


class Static(IntEnum):
    """Which arguments go in the signature, although they could be run-time inputs.

    If tracing fails, f may have needed a value, as for a shape. It is traced again at the next
    level.
    """

    NOTHING = 0
    INTEGERS = 1
    """NumPy's integer and bool scalars."""
    RECORDS = 2
    """Those scalars, and the arrays in records such as dataclasses."""


def is_array(leaf: Any) -> bool:
    """Returns whether a leaf is an array of any library, local or remote."""
    return hasattr(type(leaf), "__dlpack__") or isinstance(leaf, ValueHolder)


def _is_value_record(kind: type) -> bool:
    """Returns whether a type is a record that compares by value.

    A record that compares by identity is not taken apart, since f's copy would not equal it.
    """
    equality: object = kind.__eq__
    return is_record(kind) and equality is not object.__eq__


_VALUE_RECORDS = RecordFilter(is_array, _is_value_record)


def is_run_time(leaf: Any) -> bool:
    """Returns whether a leaf is a run-time input: an array, float, complex or NumPy scalar."""
    return isinstance(leaf, _RUN_TIME) or is_array(leaf)


def value_key(leaf: Any) -> tuple[object, object] | None:
    """Returns a hashable key for an immutable leaf, or None for a leaf that can change."""
    kind = type(leaf)
    if kind in _EXACT or isinstance(leaf, _SYMBOLS) or (kind is ModuleType and is_library(leaf)):
        return kind, leaf
    if kind is float:
        return kind, leaf.hex()
    return (kind, leaf) if kind is type and issubclass(leaf, np.generic) else None


class FlatArguments:
    """The `(args, kwargs)` of one call, flattened into leaves and sorted by kind.

    `inputs` are the run-time inputs. `objects` are the leaves that are neither inputs nor
    immutable, and `snapshots` has the state of each. `static` is a level of `Static`.
    """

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
        """The signature, except for the dtypes and shapes of the inputs."""
        for leaf in self.leaves:
            if type(leaf) is RemoteArray or is_run_time(leaf):
                self.inputs.append(leaf)
                self.key.append(None)
            else:
                self.key.append(value_key(value := unwrap(leaf)) or self.watch(value))

    @property
    def record_filter(self) -> RecordFilter | None:
        """The filter that the arguments were flattened with."""
        return None if self.static == Static.RECORDS else _VALUE_RECORDS

    def watch(self, instance: Any) -> Hashable:
        """Takes a snapshot of an object, and returns its key for the signature."""
        self.objects.append(instance)
        self.snapshots.append(Snapshot(instance))
        return self.snapshots[-1].key

    @property
    def type_key(self) -> Hashable:
        """A key that is equal for calls with the same structure and the same types of leaves."""
        return self.structure, tuple(map(type, self.leaves))

    def has_changed(self) -> bool:
        """Returns whether any of the objects has changed since the call began."""
        return not all(map(Snapshot.matches, self.snapshots, map(Snapshot, self.objects)))

    def with_more_static(self) -> "FlatArguments | None":
        """Flattens again at the next level that has fewer inputs. Returns None if there is none."""
        candidates = (
            FlatArguments(self.arguments, static) for static in Static if static > self.static
        )
        return next((flat for flat in candidates if len(flat.inputs) < len(self.inputs)), None)


def name_leaves(f: Callable[..., Any], structure: Structure) -> list[str]:
    """Returns, for each leaf of `(args, kwargs)`, the name of the argument that it is in."""
    return [name for name, part in name_arguments(f, structure) for _ in range(count_leaves(part))]


def name_arguments(f: Callable[..., Any], structure: Structure) -> list[tuple[str, Structure]]:
    """Returns the name and the structure of each argument in `(args, kwargs)`."""
    assert structure
    (_, _, positional), (_, keywords, named) = structure[2]
    places = (*enumerate(positional), *zip(keywords, named, strict=True))
    return [(argument_name(f, place), part) for place, part in places]
