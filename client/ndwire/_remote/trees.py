"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Structure: TypeAlias = tuple[type, tuple[Any, ...] | None, tuple["Structure", ...]] | None
"""A container's type, its keys if it is a dict, and its children. None is a leaf."""


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the tree's leaves, and returns its structure, which is hashable."""
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(each, leaves) for each in tree.values()])
    if isinstance(tree, list | tuple):
        return type(tree), None, tuple([flatten(each, leaves) for each in tree])
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is not None:
        mapping = kind()
        mapping.update(zip(keys, items, strict=True))
        return mapping
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
