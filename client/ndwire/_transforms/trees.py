"""Nested containers, taken apart into leaves and put together again.

A record is an object that is a container of its attributes, as a dataclass is. No constructor runs
when one is put together, so it may be frozen, or have a `__post_init__`.
"""

from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import lru_cache
from types import MappingProxyType, NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ndwire._arrays.array import RemoteArray

Structure: TypeAlias = tuple[Any, ...] | None
"""None is a leaf. A container has its type, its keys or `maxlen`, and its children's structures.

If it holds anything besides, the structure of a dict of that comes last.
"""

_CONTAINERS = dict, list, tuple, deque, MappingProxyType
# The commonest, which a program's every call would otherwise have to classify.
_LEAVES = frozenset({RemoteArray, np.ndarray, float, int, bool, str, NoneType})
_RECORDS = SimpleNamespace, UserDict, UserList, ChainMap
# Keys of other types may be equal and yet differ, as 1 and True do.
_PLAIN_KEYS = frozenset({str, int})
_KEYS = "<keys>"


class Constant:
    """A leaf that is only carried along, such as a record's name or a `default_factory`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def unwrap(leaf: Any) -> Any:
    return leaf.value if type(leaf) is Constant else leaf


def attributes(instance: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its `__slots__`."""
    state: Any = object.__getstate__(instance)
    named, slots = state if isinstance(state, tuple) else (state, None)
    return {**(named or {}), **(slots or {})}


@lru_cache(256)
def is_record(kind: type) -> bool:
    # One that exports its elements is an array.
    return (is_dataclass(kind) or issubclass(kind, _RECORDS)) and not hasattr(kind, "__dlpack__")


class RecordFilter(NamedTuple):
    """Which records to open: those of a type that `record` accepts, that hold such a `leaf`."""

    leaf: Callable[[Any], bool]
    record: Callable[[type], bool] = is_record


def flatten(
    tree: Any,
    leaves: list[Any],
    record_filter: RecordFilter | None = None,
    ancestors: tuple[int, ...] = (),
) -> Structure:
    """Appends the tree's leaves, and returns its structure, which is hashable.

    `record_filter` says which records are opened. A leaf that it does not accept is appended
    as a constant. `ancestors` are the ids of enclosing records. A cycle raises `RecursionError`.
    """
    kind: type = type(tree)
    is_dict = kind is dict and (not tree or _PLAIN_KEYS.issuperset(map(type, tree)))
    if is_dict or kind is tuple or kind is list:
        children: list[Structure] = []
        for each in tree.values() if is_dict else tree:
            if type(each) in _LEAVES:
                leaves.append(each)
                children.append(None)
            else:
                children.append(flatten(each, leaves, record_filter, ancestors))
        return kind, tuple(tree) if is_dict else None, tuple(children)
    if isinstance(tree, _CONTAINERS):
        return _flatten_other(tree, leaves, record_filter, ancestors)
    if record_filter and record_filter.record(kind):
        fields: list[Any] = []
        structure = _flatten_attributes(tree, attributes(tree), fields, record_filter, ancestors)
        if any(type(field) is not Constant for field in fields):
            leaves += fields
            return kind, None, (), structure
    leaves.append(tree)
    return None


def _flatten_other(
    tree: Any, leaves: list[Any], record_filter: RecordFilter | None, ancestors: tuple[int, ...]
) -> Structure:
    """A container that may have more to it than its items."""
    keys: Any = tree.maxlen if isinstance(tree, deque) else None
    items, named = tree, getattr(tree, "__dict__", {})
    extras = {} if named is tree else dict(named)
    if isinstance(tree, dict | MappingProxyType):
        keys, items = tuple(tree), tree.values()
        if not _PLAIN_KEYS.issuperset(map(type, keys)):
            extras[_KEYS] = Constant(keys)
    if isinstance(tree, defaultdict):
        extras["default_factory"] = Constant(tree.default_factory)
    if named is tree:
        extras["__dict__"] = Constant(None)
    structure = (
        type(tree),
        keys,
        tuple([flatten(each, leaves, record_filter, ancestors) for each in items]),
    )
    if extras:
        return *structure, _flatten_attributes(tree, extras, leaves, record_filter, ancestors)
    return structure


def _flatten_attributes(
    owner: Any,
    named: dict[str, Any],
    leaves: list[Any],
    record_filter: RecordFilter | None,
    ancestors: tuple[int, ...],
) -> Structure:
    if id(owner) in ancestors:
        raise RecursionError(f"a {type(owner).__name__} holds itself")
    found: list[Any] = []
    structure = flatten(named, found, record_filter, (*ancestors, id(owner)))
    for leaf in found:
        is_kept = type(leaf) is Constant or (record_filter and record_filter.leaf(leaf))
        leaves.append(leaf if is_kept else Constant(leaf))
    return structure


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return unwrap(next(leaves))
    kind, keys = structure[:2]
    items = [unflatten(child, leaves) for child in structure[2]]
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict and len(structure) == 3:
        return dict(zip(keys, items, strict=True))
    tree = _build(kind, keys, items)
    if len(structure) > 3:
        for name, value in unflatten(structure[3], leaves).items():
            if name != _KEYS:
                object.__setattr__(tree, name, tree if name == "__dict__" else value)
    return tree


def _build(kind: Any, keys: Any, items: list[Any]) -> Any:
    """A subclass's own methods are bypassed, since they may take other arguments, or refuse."""
    if kind is MappingProxyType:
        return kind(dict(zip(keys, items, strict=True)))
    if issubclass(kind, tuple):
        is_native = not (hasattr(kind, "_fields") or kind.__dictoffset__)
        return kind(items) if is_native else tuple.__new__(kind, items)
    bases: tuple[Any, ...] = OrderedDict, defaultdict, dict, list, deque, SimpleNamespace, object
    base = next(each for each in bases if issubclass(kind, each))
    tree = base.__new__(kind)
    if base is deque:
        base.__init__(tree, items, keys)
    elif base is list:
        base.extend(tree, items)
    elif keys:
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(tree, key, item)
    return tree


def count_leaves(structure: Structure) -> int:
    return sum(map(count_leaves, (*structure[2], *structure[3:]))) if structure else 1
