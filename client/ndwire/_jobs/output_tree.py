"""Encodes how a job's outputs nest in tuples, lists and dicts, and rebuilds that nesting.

The encoding is JSON, stored in `JobGraph.layout`, so any process can read a job's results.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import itemgetter
from typing import Any, TypeAlias

from ndwire._outputs import named_outputs
from ndwire.errors import quote
from ndwire.ops.spec import invalid

Assemble: TypeAlias = Callable[[Sequence[Any]], Any]

_MAX_PATH = 256

OUTPUT = object()
"""Marks the place of an output array in a tree that is passed to `encode`."""


def encode(tree: Any) -> str:
    """Encodes a tree as JSON. Its `OUTPUT` markers are numbered from left to right."""
    return json.dumps(_encode(tree, count()))


def _check_json(value: Any) -> Any:
    if not isinstance(value, str | int | float | None):
        raise invalid(f"a job's results and their keys cannot hold {quote(value)}")
    return value


def _encode(tree: Any, outputs: Iterator[int]) -> dict[str, Any]:
    if tree is OUTPUT:
        return {"output": next(outputs)}
    if not isinstance(tree, dict | list | tuple):
        return {"value": _check_json(tree)}
    parts = [_encode(each, outputs) for each in (tree.values() if isinstance(tree, dict) else tree)]
    if isinstance(tree, dict):
        return {"dict": parts, "keys": [*map(_check_json, tree)]}
    return (
        {"list": parts}
        if isinstance(tree, list)
        else {"tuple": parts, "fields": getattr(tree, "_fields", ())}
    )


def assembler(encoded: str, names: Sequence[str]) -> Assemble:
    """Returns a function that puts one item's output arrays into the encoded tree.

    If another client made the job, there is no such tree. One output then comes bare, and several
    come as a dict by name.
    """
    try:
        return _assembler(json.loads(encoded))
    except (ValueError, TypeError, KeyError):
        return (
            itemgetter(0)
            if len(names) == 1
            else lambda arrays: dict(zip(names, arrays, strict=True))
        )


def _assembler(node: dict[str, Any]) -> Assemble:
    """Compiles one node of an encoded tree to the function that builds it."""
    if "output" in node:
        return itemgetter(node["output"])
    if "value" in node:
        return lambda arrays: node["value"]
    kind = "dict" if "dict" in node else "list" if "list" in node else "tuple"
    parts = [_assembler(each) for each in node[kind]]

    def assemble(arrays: Sequence[Any]) -> Any:
        values = [part(arrays) for part in parts]
        if kind == "dict":
            return dict(zip(node["keys"], values, strict=True))
        if node.get("fields"):
            return named_outputs(tuple(node["fields"]), tuple(values))
        return values if kind == "list" else tuple(values)

    return assemble


def output_paths(encoded: str, names: Sequence[str]) -> list[str]:
    """Gives each output's place in the encoded tree, such as `:u` or `:0:name`. A bare one has "".

    Without a tree, several outputs go by their names. Where those are no good as parts of tensors'
    names, since they repeat, are long or are not printable, they go by their positions.
    """
    try:
        found = dict(_paths(json.loads(encoded), ""))
        paths = [found[index] for index in range(len(names))]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        paths = [""] if len(names) == 1 else [f":{name}" for name in names]
    if len(set(paths)) == len(paths) and all(
        x.isprintable() and len(x) <= _MAX_PATH for x in paths
    ):
        return paths
    return [f":{index}" for index in range(len(names))]


def _paths(node: dict[str, Any], path: str) -> Iterator[tuple[int, str]]:
    if "output" in node:
        yield node["output"], path
    elif "value" not in node:
        parts = node["dict" if "dict" in node else "list" if "list" in node else "tuple"]
        for name, part in zip(
            node.get("keys") or node.get("fields") or count(), parts, strict=False
        ):
            yield from _paths(part, f"{path}:{name}"[: _MAX_PATH + 1])
