"""How a rule lowers one of ONNX's ops, and the decorator that registers it.

A rule is `lower(node, *inputs, **attributes)`. It gets a `Term` for each input, or None for one
that is left out, and returns a term, or a tuple with one for each output. Its signature also says
what is accepted at publish:

- Attributes come by name, with the defaults of the model's opset. A node is refused if it sets one
  that the rule does not name. A parameter may be an attribute in old opsets and an input in new.
- An attribute that is annotated with a `Literal` must have one of those values.
- One that is annotated with `Dtype` is converted to ours, and must be a dtype that we have.
- A tensor attribute comes as a term.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
from onnx import GraphProto

from ndwire.ops.dtypes import Dtype, kind
from ndwire.ops.spec import invalid
from ndwire.ops.term import Term
from ndwire.wire.tensors import Array
from ndwire_server.onnx.folding import FoldingGraph

Value: TypeAlias = Term | list[Term] | None
"""A tensor, a sequence of tensors, or an optional value that is absent."""
Ints: TypeAlias = Term | Sequence[int]
"""Integers that are an attribute in some opsets, and an input in others."""
Check: TypeAlias = Callable[[Mapping[str, Any], int], str | None]
"""`check(attributes, output_count)` says what is unsupported about a node, if anything is."""

_Lower = TypeVar("_Lower", bound=Callable[..., Any])
_MAX_INTS = 1 << 16


class Node(NamedTuple):
    """What a rule knows of the node that it lowers, besides its inputs and attributes."""

    op_type: str
    opset: int
    outputs: Sequence[str]
    """Their names. An output that is left out has an empty one."""
    emit: FoldingGraph
    call: Callable[[GraphProto, Sequence[Value]], list[Value]]
    """Lowers one of the node's subgraphs, for some arguments."""

    def wants(self, index: int) -> bool:
        """Says whether the node has the optional output at that position."""
        return index < len(self.outputs) and bool(self.outputs[index])

    def constant(self, elements: object, dtype: Dtype | None = None) -> Term:
        """Makes a constant. For a large one, call `emit.spend` before computing the elements."""
        return self.emit.literal(np.asarray(elements, dtype))

    def read(self, x: Term) -> Array:
        """Computes a value now. The graph then serves only these elements of the inputs it used."""
        return self.emit.elements(x)

    def peek(self, x: Term) -> Array | None:
        """Gives a value's elements if it is a small constant."""
        return self.emit.peek(x)

    def ints(self, x: Ints) -> list[int]:
        """Reads integers that decide a shape."""
        if not isinstance(x, Term):
            return list(x)
        if kind(x.dtype) not in "iu" or x.size > _MAX_INTS:
            raise invalid(f"sizes and axes must be at most {_MAX_INTS} integers, not {x}")
        return [*self.read(x).reshape(-1).tolist()]

    def number(self, x: Term | float) -> Any:
        """Reads a value of one element, as a Python number."""
        if not isinstance(x, Term):
            return x
        if x.size != 1:
            raise invalid(f"one number is needed, not {x}")
        number = self.read(x).reshape(())
        return float(number) if kind(x.dtype) == "f" else number.item()


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    check: Check | None
    parameters: frozenset[str]
    choices: Mapping[str, tuple[object, ...]]
    dtypes: frozenset[str]


RULES: dict[tuple[str, str], Rule] = {}
"""By domain and op type."""
EXPANDED: set[tuple[str, str]] = set()
"""The ops that have no rule, and are lowered by the function that ONNX defines them as."""


def rule(
    *op_types: str, check: Check | None = None, domain: str = ""
) -> Callable[[_Lower], _Lower]:
    """Registers a function as the rule for these ops."""

    def register(lower: _Lower) -> _Lower:
        parameters = list(inspect.signature(lower).parameters.values())[1:]
        hints = {each.name: each.annotation for each in parameters}
        made = Rule(
            lower,
            check,
            frozenset(hints),
            {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Literal},
            frozenset(name for name, hint in hints.items() if hint in (Dtype, Dtype | None)),
        )
        for op_type in op_types:
            assert (domain, op_type) not in RULES, op_type
            RULES[domain, op_type] = made
        return lower

    return register


def expanded(*op_types: str, domain: str = "") -> None:
    """Accepts ops that ONNX defines as functions of others. A rule for one takes precedence."""
    EXPANDED.update((domain, op_type) for op_type in op_types)
