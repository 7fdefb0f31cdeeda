"""Einstein summation, as a series of batched matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, combinations
from typing import NamedTuple

from ndwire.errors import quote
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import working_dtype
from ndwire.ops.families.products import grouped
from ndwire.ops.record import Composite, Input
from ndwire.ops.spec import Shape, invalid, result_dtype
from ndwire.ops.term import Term

# Choosing the order takes time that is cubic in this.
_MAX_OPERANDS = 32
# The first run never gives letters back, or a mismatch would take quadratic time with the GIL held.
_GROUP = re.compile(r"([a-zA-Z]*+)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    """A tensor with a name for each axis. Those under `...` are numbered from the right."""

    term: Term
    labels: list[str]

    def axes(self, labels: Sequence[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]


def _labels(group: str, dots: int) -> list[str]:
    """Splits one operand's subscripts into labels, with `dots` numbered ones for its `...`."""
    match = _GROUP.fullmatch(group)
    if not match:
        raise invalid(f"{quote(group)} in subscripts must be letters, with at most one ...")
    return [*match[1], *map(str, reversed(range(dots if match[2] else 0))), *match[3]]


def parse_subscripts(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[list[str]], list[str]]:
    """Checks the subscripts, and returns the labels of each operand and those of the output."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    groups = left.split(",")
    if len(groups) != len(shapes) or len(shapes) > _MAX_OPERANDS:
        raise invalid(
            f"subscripts {quote(subscripts)} must name the {len(shapes)} operands, of which there "
            f"may be {_MAX_OPERANDS}"
        )
    operands = []
    for group, shape in zip(groups, shapes, strict=True):
        operands.append(_labels(group, len(shape) - len(group) + 3))
        if len(operands[-1]) != len(shape):
            raise invalid(f"{quote(group)} does not name the axes of the shape {list(shape)}")
    counts = Counter(chain(*operands))
    dots = sum(label.isdigit() for label in counts)
    once = "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    output = _labels(right if arrow else f"...{once}", dots)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise invalid(f"the output {quote(right)} must have labels of the operands, each once")
    if dots and "0" not in output:
        raise invalid(f"the output {quote(right)} needs ... for the axes that are not named")
    return operands, output


def _sizes(operands: Sequence[_Labelled]) -> dict[str, int]:
    """Finds the size of each label, and requires the operands to agree on it or broadcast."""
    sizes: dict[str, int] = {}
    for term, labels in operands:
        own = dict(zip(labels, term.shape, strict=True))
        for label, size in zip(labels, term.shape, strict=True):
            known = sizes.get(label, 1)
            if size != own[label] or (1 not in (size, known) and size != known):
                other = known if size == own[label] else own[label]
                name = label if label.isalpha() else "..."
                raise invalid(f"the axis {name} has both the sizes {other} and {size}")
            sizes[label] = known if size == 1 else size
    return sizes


def _simplify(operand: _Labelled, sizes: dict[str, int]) -> _Labelled:
    """Drops the axes that broadcast, and takes the diagonal of those that share a label."""
    term, labels = operand
    labels = [label for label, size in zip(labels, term.shape, strict=True) if size == sizes[label]]
    term = term.reshape([sizes[label] for label in labels])
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        rest = [axis for axis in range(len(labels)) if axis not in pair]
        term = term.permute([*rest, *pair]).op("diagonal")
        labels = [*(labels[axis] for axis in rest), twice]
    return _Labelled(term, labels)


def _keep(operand: _Labelled, needed: Collection[str]) -> _Labelled:
    """Sums an operand over the axes whose labels are not needed."""
    term, labels = operand
    if summed := [label for label in labels if label not in needed]:
        term = term.op("sum", axis=operand.axes(summed), dtype=term.dtype)
    return _Labelled(term, [label for label in labels if label in needed])


def _contract(a: _Labelled, b: _Labelled, needed: set[str], sizes: dict[str, int]) -> _Labelled:
    """Multiplies two operands, and sums over the labels that are not needed."""
    a, b = _keep(a, {*needed, *b.labels}), _keep(b, {*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left = grouped(a.term, a.axes(batch), a.axes(rows), a.axes(summed))
    right = grouped(b.term, b.axes(batch), b.axes(summed), b.axes(columns))
    labels = [*batch, *rows, *columns]
    product = left @ right if summed else left * right
    return _Labelled(product.reshape([sizes[label] for label in labels]), labels)


def _einsum(*terms: Term, subscripts: str) -> Term:
    dtype = result_dtype(*terms)
    labels, output = parse_subscripts(subscripts, [term.shape for term in terms])
    operands = list(map(_Labelled, [term.astype(working_dtype(dtype)) for term in terms], labels))
    sizes = _sizes(operands)
    operands = [_simplify(operand, sizes) for operand in operands]

    def needed(pair: tuple[int, int]) -> set[str]:
        """Finds the pair's labels that the output or another operand has too."""
        a, b = (operands[index].labels for index in pair)
        return {label for label in (*a, *b) if uses[label] > (label in a) + (label in b)}

    def growth(pair: tuple[int, int]) -> int:
        a, b = (operands[index] for index in pair)
        return math.prod(sizes[label] for label in needed(pair)) - a.term.size - b.term.size

    while len(operands) > 1:
        uses = Counter(chain(output, *(operand.labels for operand in operands)))
        first, second = pair = min(combinations(range(len(operands)), 2), key=growth)
        operands[first] = _contract(operands[first], operands[second], needed(pair), sizes)
        del operands[second]
    result = _keep(operands[0], output)
    return result.term.permute(result.axes(output)).astype(dtype)


OPS = (
    Composite(
        "einsum",
        "Sums products over named axes.",
        f"The subscripts are NumPy's, with `...` and an optional `->`. Up to {_MAX_OPERANDS} "
        "operands are contracted two at a time by `matmul`, each time the pair that saves the most "
        "elements. Each pair's result must be within the dtype's range, or float32's for half "
        "precision.",
        inputs=(Input("x", "The operands.", flows=True, variadic=True),),
        expand=_einsum,
        attributes=(Attribute("subscripts", "text", "Such as `ij,jk->ik`.", required=True),),
    ),
)
