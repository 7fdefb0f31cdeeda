"""Flattens nested containers into leaves and rebuilds them, like JAX's pytrees.

A record is an object that is treated as a container of its attributes, such as a dataclass. It is
rebuilt without calling its constructor, so it may be frozen, or have a `__post_init__`.
"""

from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import lru_cache
from types import MappingProxyType, NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ndwire._arrays.array import RemoteArray
from ndwire.errors import quote

Structure: TypeAlias = tuple[Any, ...] | None
"""A tree without its leaves. None stands for a leaf.

A container is a tuple of its type, its keys or `maxlen`, and its children's structures. If it also
has attributes, a fourth item is the structure of a dict of those.
"""

_CONTAINERS = dict, list, tuple, deque, MappingProxyType
# The commonest types of leaf, which `flatten` recognises without a recursive call.
_LEAVES = frozenset({RemoteArray, np.ndarray, float, int, bool, str, NoneType})
_RECORDS = SimpleNamespace, UserDict, UserList, ChainMap
# Keys of other types may be equal and yet differ, as 1 and True do.
_PLAIN_KEYS = frozenset({str, int})
_KEYS = "<keys>"


class Constant:
    """Wraps a leaf that transforms must pass through unchanged, such as a record's text field."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def unwrap(leaf: Any) -> Any:
    """Returns the value inside a `Constant`, or any other leaf as it is."""
    return leaf.value if type(leaf) is Constant else leaf


def attributes(instance: Any) -> dict[str, Any]:
    """Returns what an object holds in its `__dict__` and its `__slots__`."""
    state: Any = object.__getstate__(instance)
    named, slots = state if isinstance(state, tuple) else (state, None)
    return {**(named or {}), **(slots or {})}


@lru_cache(256)
def is_record(kind: type) -> bool:
    """Returns whether objects of a type can be flattened into their attributes."""
    # A dataclass that supports DLPack is an array, and so a leaf.
    return (is_dataclass(kind) or issubclass(kind, _RECORDS)) and not hasattr(kind, "__dlpack__")


class RecordFilter(NamedTuple):
    """Says which records `flatten` takes apart.

    It opens a record if `record` accepts its type, and `leaf` accepts one of the leaves in it.
    """

    leaf: Callable[[Any], bool]
    record: Callable[[type], bool] = is_record


def flatten(
    tree: Any,
    leaves: list[Any],
    record_filter: RecordFilter | None = None,
    ancestors: tuple[int, ...] = (),
) -> Structure:
    """Appends the tree's leaves to `leaves`, and returns its structure, which is hashable.

    Without `record_filter`, a record is a leaf. In a record that is opened, each leaf that the
    filter does not accept is wrapped as a `Constant`. `ancestors` are the ids of the enclosing
    records. A cycle raises `RecursionError`.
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
    """Flattens any container but a plain list, tuple or dict, with its attributes."""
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
    """Flattens `owner`'s attributes, and wraps the leaves that the filter does not accept."""
    if id(owner) in ancestors:
        raise RecursionError(f"a {type(owner).__name__} holds itself")
    found: list[Any] = []
    structure = flatten(named, found, record_filter, (*ancestors, id(owner)))
    for leaf in found:
        is_kept = type(leaf) is Constant or (record_filter and record_filter.leaf(leaf))
        leaves.append(leaf if is_kept else Constant(leaf))
    return structure


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Rebuilds a tree from its structure, taking as many leaves as it needs."""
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
    """Makes a container of that type from its items.

    A subclass's own methods are bypassed, since they may take other arguments or forbid changes.
    """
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


def leaf_paths(structure: Structure, prefix: str = "") -> Iterator[str]:
    """Spells the way to each leaf from the root, such as `[0]['w']`."""
    if structure is None:
        yield prefix
        return
    _, keys, children, *named = structure
    for key, child in zip(_keys(keys, children), children, strict=True):
        yield from leaf_paths(child, f"{prefix}[{key!r}]")
    for _, names, fields in named:
        for name, field in zip(names, fields, strict=True):
            yield from leaf_paths(field, f"{prefix}.{name}")


def _keys(keys: Any, children: tuple[Structure, ...]) -> Sequence[Any]:
    return keys if isinstance(keys, tuple) else range(len(children))


class Mismatch(Exception):
    """A part of a tree is not the container that a structure has there."""

    def __init__(self, path: str, part: Any, structure: Structure) -> None:
        self.path, self._part, self._structure = path, part, structure

    def describe(self, name: str, other: str) -> str:
        """Says what differs between the tree of that name and the other."""
        expected = "a single leaf"
        if self._structure:
            kind, keys, children, *named = self._structure
            size = f" with the keys {quote(list(keys))}" if isinstance(keys, tuple) else ""
            expected = f"a {kind.__name__}{size or ('' if named else f' of {len(children)}')}"
        return f"{name}{self.path} is {quote(self._part)}, but {other} there is {expected}"


def match(
    tree: Any, structure: Structure, spreads: Callable[[Any], bool] | None = None, path: str = ""
) -> list[Any]:
    """Lists the parts of a tree that lie at a structure's leaves, or raises `Mismatch`.

    Lists and tuples stand for each other, and the order of keys does not matter. With `spreads`,
    the tree is a prefix: its leaves are what that accepts, and each stands for all those below it.
    """
    if spreads(tree) if spreads else structure is None:
        return [tree] * count_leaves(structure)
    if structure is None:
        raise Mismatch(path, tree, structure)
    kind, keys, children, *named = structure
    if not issubclass(kind, _CONTAINERS):
        if not isinstance(tree, kind):
            raise Mismatch(path, tree, structure)
        own, (_, names, fields) = attributes(tree), named[0]
        parts = [(own.get(name), f"{path}.{name}") for name in names]
        children, named = fields, []
    else:
        is_mapping = isinstance(keys, tuple)
        fits = isinstance(tree, Mapping if is_mapping else list | tuple | deque)
        if not fits or len(tree) != len(children) or (is_mapping and set(tree) != set(keys)):
            raise Mismatch(path, tree, structure)
        parts = [(tree[key], f"{path}[{key!r}]") for key in _keys(keys, children)]
    pairs = zip(parts, children, strict=True)
    found = [leaf for (part, at), child in pairs for leaf in match(part, child, spreads, at)]
    return found + [None] * sum(map(count_leaves, named))
