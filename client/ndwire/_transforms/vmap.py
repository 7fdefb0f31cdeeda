"""`vmap`, which turns a function of one item into a function of a batch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndwire._arrays.array import result_maker
from ndwire._arrays.operands import ValueHolder, session_for, to_source
from ndwire._arrays.recording import GradientRecorder
from ndwire._arrays.session import Session
from ndwire._arrays.values import Source, Value
from ndwire._transforms.bindings import array_maker
from ndwire._transforms.bodies import Body, Maker, refusal
from ndwire._transforms.signatures import is_array
from ndwire._transforms.transforms import Transformed, argument_name, refuse_cycles
from ndwire._transforms.trees import (
    Mismatch,
    RecordFilter,
    Structure,
    flatten,
    leaf_paths,
    match,
    unflatten,
)
from ndwire.errors import Error, quote, within
from ndwire.graph.prune import prune
from ndwire.graph.stacking import add_batched
from ndwire.ops.spec import Spec
from ndwire.ops.term import Term
from ndwire.wire.tensors import is_supported

_RECORDS = RecordFilter(is_array)


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Callable[..., Any]:
    """Returns a function that applies f to each item of a batch, with one graph for all of them.

    f is traced once for each call, on a placeholder for one item, so it cannot read elements that
    it computes. Writing to an argument leaves the caller's array as it was.

    Args:
        f: A function of arrays, or of nested containers and dataclasses of them.
        in_axes: The axis that the items lie along, or None for what all items share. A tuple has an
            entry for each positional argument, which may be a tree like that argument's. Keyword
            arguments are mapped along their first axes.
        out_axes: Where the items' axis goes in the results: one axis, or a tree like the result's.
            None leaves out the axis, for a result that is the same for all items.
        axis_size: The number of items, which is needed only if no argument is mapped.

    Example:
        x, w = client.put(np.arange(6.0).reshape(3, 2)), client.put(np.array([1.0, 10.0]))
        assert ndwire.vmap(lambda x, w: x @ w, in_axes=(0, None))(x, w).tolist() == [10, 32, 54]
    """
    if not callable(f):
        raise refusal("vmap", f"{quote(f)} is given where a function is needed")
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        leaves: list[Any] = []
        flatten(axes, leaves, RecordFilter(lambda leaf: True))
        if not all(map(_is_axis, leaves)):
            raise refusal("vmap", f"{name} must hold only integers and None, not {quote(axes)}")
    if not (_is_axis(in_axes) or isinstance(in_axes, tuple | list)):
        raise refusal(
            "vmap",
            f"in_axes must be an axis, or have one entry for each argument: {quote(in_axes)}",
        )
    if axis_size is not None and not (_is_axis(axis_size) and axis_size >= 0):
        raise refusal("vmap", f"axis_size must be an integer of 0 or more, not {quote(axis_size)}")
    return _Vmap(f, in_axes, out_axes, axis_size)


def _is_axis(x: Any) -> bool:
    return x is None or (isinstance(x, int | np.integer) and not isinstance(x, bool))


def is_operand(leaf: Any) -> bool:
    """Says whether a leaf is an array or a number."""
    return is_array(leaf) or isinstance(leaf, int | float | complex | np.number | np.bool_)


def maker_for(leaf: Any, default: Maker) -> Maker:
    """Chooses the type of array for what stands for a leaf, whatever its number of axes."""
    is_strong = isinstance(leaf, ValueHolder) and not leaf._storage._value.spec.weak
    return result_maker([leaf]) if is_strong else default


class Batch(Body):
    """The trace of a function for one item, which is then recorded for all `count` of them."""

    def __init__(self, session: Session, count: int) -> None:
        super().__init__(session)
        self._tape.is_body, self._tape.is_mapped = False, True
        self.count = count
        self.recorder = GradientRecorder(session)
        self._terms: dict[Spec, Term] = {}

    def item(self, items: Term) -> Value:
        """Adds an input that has the items along its first axis, and returns a stand-in for one."""
        value = self.parameter(Spec(items.dtype, items.shape[1:]))
        self._terms[value.spec] = items
        return value

    def own(self, array: ValueHolder) -> Any:
        """Lets the function write to an array whose value is from outside."""
        self._tape.writable.add(id(array))
        return array

    def run(self) -> list[Term]:
        """Records the traced steps for the batch. An output that items share has no new axis."""
        terms, targets = self._terms, [x.spec for x in self.outputs]
        terms.update((spec, self.recorder.term(x)) for spec, x in self.captured().items())
        steps = prune(self._tape.steps, targets, ())[0]
        last_use = {spec: step for step in steps for spec in (*step.inputs, *step.outputs)}
        for spec in targets:
            last_use.pop(spec, None)
        for step in steps:
            try:
                add_batched(self.recorder, step, terms, self.count)
            except Error as cause:
                raise within(f"vmap of {step.op.name} at {step.label}", cause) from None
            # A value that is still referred to when its batch is sent stays on the server.
            for each in (*step.inputs, *step.outputs):
                if each and last_use.get(each) is step:
                    terms.pop(each, None)
        return [terms[spec] for spec in targets]


class _Vmap(Transformed):
    """The function that `vmap` returns."""

    __slots__ = ("_axis_size", "_in_axes", "_out_axes")

    def __init__(
        self, f: Callable[..., Any], in_axes: Any, out_axes: Any, axis_size: int | None
    ) -> None:
        self._in_axes, self._out_axes, self._axis_size = in_axes, out_axes, axis_size
        super().__init__(vmap, f, in_axes, out_axes, axis_size)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        try:
            structure = flatten((args, kwargs), leaves, _RECORDS)
        except RecursionError:
            refuse_cycles(self.f, args, kwargs)
            raise refusal("vmap", "an argument holds itself, or nests too deeply") from None
        session, make = session_for(leaves), array_maker(self.f, leaves)
        axes = self._leaf_axes(structure, len(args))
        mapped = {
            index: (self._source(session, structure, index, leaf, axis), axis)
            for index, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and is_operand(leaf)
        }
        batch = Batch(session, self._count(structure, mapped))
        values = {
            index: batch.item(batch.recorder.term(source).move(axis, 0))
            for index, (source, axis) in mapped.items()
        }
        shared = {
            index: to_source(session, leaf, self._name(structure, index))
            for index, leaf in enumerate(leaves)
            if index not in mapped and _is_mutable_array(leaf)
        }
        results: list[Any] = []
        with batch.tracing():
            for index, source in (values | shared).items():
                assert isinstance(source, Value)
                leaf = leaves[index]
                is_kept = index in shared and isinstance(leaf, ValueHolder)
                leaves[index] = batch.own((leaf._of if is_kept else maker_for(leaf, make))(source))
            args, kwargs = unflatten(structure, iter(leaves))
            result_structure = flatten(self.f(*args, **kwargs), results, _RECORDS)
            batch.outputs = [batch.source(x) for x in results if is_operand(x)]
        return self._stacked(batch, result_structure, results, make)

    def _leaf_axes(self, structure: Structure, count: int) -> list[Any]:
        """Finds the axis of each leaf of `(args, kwargs)`."""
        axes = self._in_axes
        if not _is_axis(axes) and len(axes) != count:
            raise refusal(
                "vmap", f"in_axes has {len(axes)} entries, for {count} positional arguments"
            )
        try:
            return match((axes, 0), structure, _is_axis)
        except Mismatch as cause:
            cause.path = cause.path.removeprefix("[0]")
            raise refusal("vmap", cause.describe("in_axes", "the argument")) from None

    def _name(self, structure: Structure, index: int) -> str:
        """Describes a leaf of `(args, kwargs)`, for an error message."""
        assert structure
        (_, _, positional), (_, keywords, named) = structure[2]
        places = (*enumerate(positional), *zip(keywords, named, strict=True))
        leaves = [(place, path) for place, part in places for path in leaf_paths(part)]
        place, path = leaves[index]
        return f"{path}{' of ' * bool(path)}{argument_name(self.f, place)}"

    def _source(
        self, session: Session, structure: Structure, index: int, leaf: Any, axis: int
    ) -> Source:
        try:
            source = to_source(session, leaf, "")
        except Error as cause:
            raise within(self._name(structure, index), cause) from None
        if not -source.spec.ndim <= axis < source.spec.ndim:
            raise refusal(
                "vmap",
                f"{self._name(structure, index)} is {source.spec}, which has no axis {axis}; if "
                "all items share it, pass it by position with None in in_axes",
            )
        return source

    def _count(self, structure: Structure, mapped: dict[int, tuple[Source, int]]) -> int:
        """Finds the number of items, and requires all that give it to agree."""
        sizes: dict[int, int | None] = {}
        if self._axis_size is not None:
            sizes[operator.index(self._axis_size)] = None
        for index, (source, axis) in mapped.items():
            sizes.setdefault(source.spec.shape[axis], index)
        if len(sizes) > 1:
            found = ", and ".join(
                f"{'axis_size' if index is None else self._name(structure, index)} gives {size}"
                for size, index in sizes.items()
            )
            raise refusal("vmap", f"the number of items is unclear: {found}")
        if not sizes:
            raise refusal("vmap", "it needs an array to map, or axis_size")
        return next(iter(sizes))

    def _stacked(
        self, batch: Batch, structure: Structure, results: Sequence[Any], make: Maker
    ) -> Any:
        """Records the batch, and builds f's result with the items' axis where `out_axes` says."""
        try:
            axes = match(self._out_axes, structure, _is_axis)
        except Mismatch as cause:
            raise refusal("vmap", cause.describe("out_axes", "the result")) from None
        outputs = zip(batch.outputs, batch.run(), strict=True)
        stacked = list(results)
        for index, (leaf, axis) in enumerate(zip(results, axes, strict=True)):
            if not is_operand(leaf):
                continue
            item, term = next(outputs)
            ndim, problem = item.spec.ndim + 1, ""
            if axis is None and term.ndim == ndim:
                problem = "differs between items, so its entry in out_axes cannot be None"
            elif axis is not None and not -ndim <= axis < ndim:
                problem = f"is {item.spec} for one item, so the items cannot go on its axis {axis}"
            if problem:
                raise refusal("vmap", f"result{list(leaf_paths(structure))[index]} {problem}")
            if axis is not None:
                term = term.expand((batch.count, *item.spec.shape)).move(0, axis)
            if axis is not None or isinstance(leaf, ValueHolder):
                stacked[index] = maker_for(leaf, make)(batch.recorder.value(term))
        return unflatten(structure, iter(stacked))


def _is_mutable_array(leaf: Any) -> bool:
    """Says whether a shared leaf is an array that f gets a remote copy of."""
    if isinstance(leaf, ValueHolder):
        return hasattr(type(leaf), "__setitem__")
    return is_supported(leaf.dtype) if isinstance(leaf, np.ndarray) else is_array(leaf)
