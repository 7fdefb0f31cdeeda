"""Lowers a region's steps to a program. `_RULES` has each op that is not elementwise."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial

import numpy as np

from ndwire.errors import Error, error, within
from ndwire.graph.prune import operands
from ndwire.ops.dtypes import BOOL, INT64, Dtype, is_half
from ndwire.ops.families.indexing import slices
from ndwire.ops.families.strided import reach
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.subgraph import Subgraph
from ndwire_server.compiler.loops import control, expressions, reductions
from ndwire_server.compiler.loops.accesses import Access, Formula, load, row_major
from ndwire_server.compiler.loops.assembler import Assembler, Bounds, Runnable
from ndwire_server.compiler.loops.cuda.assembler import CudaAssembler
from ndwire_server.compiler.loops.decompositions import BLAS_PRODUCT, decompose, pair_products
from ndwire_server.compiler.loops.fusion import Fusion
from ndwire_server.compiler.loops.products import blas_product
from ndwire_server.compiler.loops.program import Program
from ndwire_server.compiler.loops.table import TableAssembler
from ndwire_server.kernels.device import KernelCompiler

# Only a broadcast value is larger, and a part of its loop might be too long to wait for.
_MAX_ELEMENTS = 1 << 34


def lower(
    steps: Sequence[Step],
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    spent: Collection[Spec],
    gpu: KernelCompiler | None,
) -> Runnable:
    """Compiles steps for a GPU, or else the CPU. It may overwrite the inputs that are `spent`."""
    assembler = CudaAssembler(inputs, gpu) if gpu else TableAssembler(inputs)
    lowering = Lowering(assembler)
    # Indices are read before anything runs, and a GPU's numbers may be on the host.
    kept = {x for step in steps for x in checked_inputs(step)}
    kept.update(x for x in inputs if gpu and not x.ndim)
    for value, buffer in zip(inputs, assembler.inputs, strict=True):
        buffer.is_writable = value in spent and value not in kept
    places = [
        Access.whole(b, x.dtype, x.shape) for x, b in zip(inputs, assembler.inputs, strict=True)
    ]
    lowering.run(steps, dict(zip(inputs, places, strict=True)), outputs)
    lowering.close_all()
    return assembler.finish([(value, lowering.own(value).buffer) for value in outputs])


def lower_loop(turn: control.Turn, invariants: Sequence[Spec]) -> Program:
    """Compiles a loop. Its inputs are the counter, the end, the carry and then the invariants.

    It overwrites the carry, which is also its outputs.
    """
    inputs = [Spec(INT64, ()), Spec(INT64, ()), *turn.carry, *invariants]
    lowering = Lowering(assembler := TableAssembler(inputs))
    first, end, *places = map(
        Access.whole, assembler.inputs, *zip(*[x.form[:2] for x in inputs], strict=True)
    )
    carry, rest = places[: len(turn.carry)], places[len(turn.carry) :]
    for place in carry:
        place.buffer.is_writable = True
    bounds, starts = (load(first, ()), load(end, ())), lowering.number((), True, BOOL)
    control.repeat(lowering, turn, bounds, starts, carry, dict(zip(invariants, rest, strict=True)))
    return assembler.finish([(x, place.buffer) for x, place in zip(turn.carry, carry, strict=True)])


def can_hold(value: Spec, on_gpu: bool = False) -> bool:
    """Says whether loops can work on a value. A loop always does at least one element."""
    return 0 < value.size <= _MAX_ELEMENTS and expressions.is_plain(value.dtype, on_gpu)


def can_lower(step: Step, on_gpu: bool = False) -> bool:
    """Says whether loops can compute a step."""
    values = [x for x in (*operands(step), *step.outputs) if x]
    if not all(can_hold(x, on_gpu) for x in values) or (on_gpu and not _suits_gpu(step)):
        return False
    if functions := [each for each in step.attrs.values() if isinstance(each, Subgraph)]:
        inner = (each for function in functions for each in function.steps)
        return np.uint64 not in [x.dtype for x in step.inputs[:2] if x] and all(
            map(can_lower, inner)
        )
    if step.op.is_elementwise:
        is_possible = expressions.has_formula(step, on_gpu)
    elif (parts := decompose(step)) is not None:
        return all(can_lower(part, on_gpu) for part in parts)
    else:
        is_possible = step.op.name in _RULES and all(
            expressions.can_cast(x.dtype, step.out.dtype)
            for x in values
            if step.op.name != "bitcast"
        )
    return is_possible and all(x.size == 1 and x.dtype == INT64 for x in checked_inputs(step))


def _suits_gpu(step: Step) -> bool:
    """Leaves products to cuBLAS, and loops, branches and its own steps to the host.

    A bitcast may not be aligned, and the parts of a softmax would round in half precision.
    """
    if step.op.name == "softmax":
        return not is_half(step.out.dtype)
    return not (step.op.parameters or step.op.cpu_only) and step.op.name not in (
        "matmul",
        "bitcast",
    )


def checked_inputs(step: Step) -> list[Spec]:
    """Lists the inputs that can make a step fail: indices, and integers that may not fit."""
    if step.op.is_elementwise:
        return [x for x, _ in expressions.narrowed(step)]
    pairs = zip(step.op.inputs, operands(step), strict=True)
    return [
        x
        for port, x in pairs
        if x
        and (
            port.name.startswith(("offset", "index", "indices"))
            or (step.op.updates and expressions.may_not_fit(x, step.out.dtype))
        )
    ]


class Lowering(Fusion):
    """Applies each step's rule."""

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self.indexed: dict[Hashable, int] = {}
        """The registers that indices have moved so far. Equal ones show a part changed in place."""

    def run(
        self, steps: Sequence[Step], inputs: dict[Spec, Access], outputs: Sequence[Spec]
    ) -> None:
        """Lowers steps, and leaves each output with one use."""
        steps = [part for step in pair_products(steps) for part in decompose(step) or [step]]
        self.uses.update(x for step in steps for x in operands(step) if x)
        self.uses.update(outputs)
        for value, place in inputs.items():
            self.define(value, place)
        for step in steps:
            rule = _RULES.get(step.op.name, Lowering._elementwise)
            rule(self, step, *operands(step))

    def _moved(
        self,
        step: Step,
        base: Access,
        index: Spec,
        scale: int,
        span: range,
        why: str,
        wrap: int = 0,
    ) -> Access:
        """Moves an access by an index, which must be in the span. `why` words its refusal."""

        def explain(bad: int) -> Error:
            return within(step.label, error("BAD_VALUE", f"{step.op.name}: {why.format(bad)}"))

        if (key := (base.register, index, scale, span, wrap)) not in self.indexed:
            bounds = Bounds(span.start, span.stop - 1, wrap, explain)
            self.indexed[key] = self.assembler.indexed(
                base, self.access(index), scale, bounds
            ).register
        return base._replace(register=self.indexed[key])

    def _require_fit(self, step: Step, x: Spec, dtype: Dtype) -> None:
        if expressions.may_not_fit(x, dtype):
            span = range(np.iinfo(dtype).min, min(np.iinfo(dtype).max + 1, 2**63))
            self._moved(
                step, self.access(x), x, 0, span, f"the scalar {{}} does not fit in {dtype}"
            )

    def _elementwise(self, step: Step, *inputs: Spec) -> None:
        out = step.out
        if step.op.name == "astype" and inputs[0].dtype == out.dtype:
            self.rename(inputs[0], out)
            return
        for x, dtype in expressions.narrowed(step):
            self._require_fit(step, x, dtype)
        loop, formulas = self.gather(inputs, out.shape)
        number, on_gpu = partial(self.number, out.shape), isinstance(self.assembler, CudaAssembler)
        self.add(loop, out, expressions.formula(step, formulas, number, on_gpu))

    def _constant(self, step: Step) -> None:
        self.define(step.out, self.assembler.constant(step.attrs["value"], step.out.dtype))

    def _same_elements(self, step: Step, x: Spec, *shape: None) -> None:
        self.rename(x, step.out)

    def _view(self, step: Step, place: Access, *used: Spec | None) -> None:
        self.define(step.out, place)
        for value in filter(None, used):
            self.release(value)

    def _expand_as(self, step: Step, x: Spec, target: None) -> None:
        if x.size == step.out.size:
            self.rename(x, step.out)
        else:
            self._view(step, self.access(x).broadcast(step.out.shape), x)

    def _permute_dims(self, step: Step, x: Spec) -> None:
        place, axes = self.access(x), step.attrs["axes"]
        self._view(step, place.window(step.out.shape, [place.strides[axis] for axis in axes]), x)

    def _bitcast(self, step: Step, x: Spec) -> None:
        out = step.out
        place = self.dense(x)._replace(dtype=out.dtype)
        self._view(step, place.window(out.shape, row_major(out.shape, out.dtype.itemsize)), x)

    def _slice(self, step: Step, x: Spec) -> None:
        self._view(step, _sliced(step, self.access(x)), x)

    def _window(self, step: Step, offset: Spec | None, whole: Access) -> Access:
        x, shape, strides = step.inputs[0], step.attrs["shape"], step.attrs["strides"]
        assert x
        place = whole.window(shape, [stride * x.dtype.itemsize for stride in strides])
        if not offset:
            return place
        low, high = reach(shape, strides)
        why = f"at the offset {{}}, the window is out of range for {x}"
        return self._moved(step, place, offset, x.dtype.itemsize, range(-low, x.size - high), why)

    def _as_strided(self, step: Step, x: Spec, offset: Spec | None) -> None:
        offset and self.access(offset)
        self._view(step, self._window(step, offset, self.dense(x)), x, offset)

    def _at_index(self, step: Step, index: Spec, whole: Access) -> Access:
        """Selects one index of an axis, as `take` and `index_put` do."""
        axis = (step.attrs["axis"] or 0) % len(whole.shape)
        size, ones = whole.shape[axis], index.shape
        shape = (*whole.shape[:axis], *ones, *whole.shape[axis + 1 :])
        place = whole.window(shape, (*whole.strides[:axis], *ones, *whole.strides[axis + 1 :]))
        why = f"the index {{}} is out of range for an axis of size {size}"
        return self._moved(step, place, index, whole.strides[axis], range(-size, size), why, size)

    def _take(self, step: Step, x: Spec, index: Spec) -> None:
        self.access(index)
        is_flat = step.attrs["axis"] is None
        whole = self.dense(x).window((x.size,), (x.dtype.itemsize,)) if is_flat else self.access(x)
        self._view(step, self._at_index(step, index, whole), x, index)

    def _ravel_index(self, step: Step, *indices: Spec) -> None:
        number = partial(self.number, step.out.shape, dtype=INT64)
        for index, size in zip(indices, step.attrs["shape"], strict=True):
            why = f"the index {{}} is out of range for an axis of size {size}"
            self._moved(step, self.access(index), index, 0, range(-size, size), why)
        loop, formulas = self.gather(indices, step.out.shape)
        flat = number(0)
        for each, size in zip(formulas, step.attrs["shape"], strict=True):
            is_negative = Formula("less", BOOL, each, number(0))
            wrapped = Formula(
                "where", INT64, is_negative, Formula("add", INT64, each, number(size)), each
            )
            flat = Formula("add", INT64, Formula("multiply", INT64, flat, number(size)), wrapped)
        self.add(loop, step.out, flat)

    def _put(
        self,
        step: Step,
        x: Spec,
        values: Spec,
        index: Spec | None,
        shape: Shape,
        locate: Callable[[Access], Access],
    ) -> None:
        self._require_fit(step, values, x.dtype)
        if index:
            self.access(index)
        self.update(x, values, step.out, shape, locate)
        if index:
            self.release(index)

    def _slice_put(self, step: Step, x: Spec, values: Spec) -> None:
        self._put(
            step, x, values, None, _sliced(step, self.access(x)).shape, partial(_sliced, step)
        )

    def _strided_put(self, step: Step, x: Spec, values: Spec, offset: Spec | None) -> None:
        self._put(step, x, values, offset, step.attrs["shape"], partial(self._window, step, offset))

    def _index_put(self, step: Step, x: Spec, index: Spec, values: Spec) -> None:
        axis = step.attrs["axis"] % x.ndim
        shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
        self._put(step, x, values, index, shape, partial(self._at_index, step, index))

    def _concat(self, step: Step, *parts: Spec) -> None:
        whole, axis = self.allocate(step.out.dtype, step.out.shape), step.attrs["axis"]
        self.define(step.out, whole)
        start = 0
        for part in parts:
            self.fill(whole.window(part.shape, whole.strides, start * whole.strides[axis]), part)
            start += part.shape[axis]


def _sliced(step: Step, whole: Access) -> Access:
    parts = [*slices(step.attrs), *[slice(None)] * len(whole.shape)]
    spans = [range(size)[part] for size, part in zip(whole.shape, parts, strict=False)]
    pairs = list(zip(spans, whole.strides, strict=True))
    moved = sum(span.start * stride for span, stride in pairs)
    return whole.window(
        tuple(map(len, spans)), [span.step * stride for span, stride in pairs], moved
    )


_RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("reshape", "stop_gradient", "copy"), Lowering._same_elements),
    **reductions.RULES,
    BLAS_PRODUCT.name: blas_product,
    "constant": Lowering._constant,
    "expand_as": Lowering._expand_as,
    "permute_dims": Lowering._permute_dims,
    "bitcast": Lowering._bitcast,
    "slice": Lowering._slice,
    "as_strided": Lowering._as_strided,
    "take": Lowering._take,
    "ravel_index": Lowering._ravel_index,
    "slice_put": Lowering._slice_put,
    "strided_put": Lowering._strided_put,
    "index_put": Lowering._index_put,
    "concat": Lowering._concat,
    "loop": control.loop,
    "cond": control.cond,
}
