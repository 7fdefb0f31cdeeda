"""A checked function that an op holds as an attribute, such as a loop's body."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from ndwire.errors import error
from ndwire.ops.spec import Spec

if TYPE_CHECKING:
    from ndwire.ops.record import Step

MAX_DEPTH = 8


def check_depth(depth: int) -> None:
    """Requires that functions do not nest too deeply."""
    if depth > MAX_DEPTH:
        raise error("GRAPH_LIMIT", f"loops and branches may nest at most {MAX_DEPTH} deep")


class Subgraph:
    """Steps that compute `outputs` from `inputs` alone. `ndwire.graph.subgraphs.close` makes one.

    Two are equal if they have the same `structure`, although their specs are different objects.
    """

    __slots__ = (
        *("_hash", "_structure", "cpu_only", "depth"),
        *("inputs", "outputs", "size", "steps"),
    )

    def __init__(
        self,
        steps: Sequence["Step"],
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        structure: Hashable,
    ) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        self._structure, self._hash = structure, hash(structure)
        nested = [each for step in steps if step.op.parameters for each in functions(step.attrs)]
        self.depth: int = 1 + max([each.depth for each in nested], default=0)
        self.size: int = len(steps) + len(inputs) + sum([each.size for each in nested])
        """Its steps and inputs, with those of the functions inside it."""
        self.cpu_only = any(step.op.cpu_only for step in steps)
        check_depth(self.depth)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and self._structure == other._structure

    def __repr__(self) -> str:
        return f"<function from {list(self.inputs)} to {list(self.outputs)}>"


def functions(attrs: Mapping[str, object]) -> list[Subgraph]:
    """Lists the functions among a step's attributes."""
    return [value for value in attrs.values() if isinstance(value, Subgraph)]
