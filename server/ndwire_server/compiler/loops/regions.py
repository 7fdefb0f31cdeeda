"""Finds the runs of steps that are worth compiling together, and makes each of them one step.

Views and constants cost nothing, so they are put off until something reads them. One that a region
reads becomes part of it, and is repeated outside if it is needed there too.
"""

from collections.abc import Collection, Sequence

from ndwire.graph.prune import operands, prune
from ndwire.ops import batching
from ndwire.ops.dtypes import FLOAT32
from ndwire.ops.families.matmul import product_factors
from ndwire.ops.record import Cost, Layout, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.loops.jamming import MAX_ROWS
from ndwire_server.compiler.loops.lowering import can_lower, checked_inputs
from ndwire_server.compiler.loops.reductions import adds_floats

# Starting a region takes about as long as this many small steps, or as moving this many bytes.
_MIN_STEPS, _MIN_BYTES = 8, 128 << 10
_MAX_STEPS = 2048
_LARGE_OPERAND = 1 << 20
# Views of views are followed by recursion, so a longer chain of them is cut.
_MAX_CHAIN = 100

REGION = Primitive(
    "compiled ops",
    "Several steps as one program of compiled loops.",
    inputs=(),
    infer=lambda: (),
    cost=lambda step, *inputs: Cost(scratch=step.attrs["program"].arena_bytes),
    layout=Layout.DENSE,
    batching=batching.NEVER,
    returns_new_memory=True,
    overwrites_inputs=True,
)
"""The op of a region. Its attributes are its `steps`, and later their `program`."""


def form_regions(
    steps: Sequence[Step], targets: Collection[Spec], may_reorder: bool, on_gpu: bool
) -> list[Step]:
    """Replaces each run of steps that is worth compiling by a step of `REGION`.

    Without `may_reorder`, sums of floats stay outside, so every result keeps its bits.
    """
    return _Grouping(steps, targets, on_gpu).steps(may_reorder)


def _is_free(step: Step) -> bool:
    return step.op.is_view or not any(step.inputs)


class _Grouping:
    def __init__(self, steps: Sequence[Step], targets: Collection[Spec], on_gpu: bool) -> None:
        self._steps, self._targets, self._on_gpu = steps, targets, on_gpu
        self._last_use = {x: i for i, step in enumerate(steps) for x in operands(step)}
        self._last_use |= dict.fromkeys(targets, len(steps))
        self._runs: list[list[Step] | Step] = []
        self._region: dict[Spec | None, Step] = {}
        """The steps of the open region, by their outputs."""
        self._put_off: dict[Spec | None, Step] = {}
        self._views: dict[Spec | None, list[Spec]] = {}
        """The views of each value that have been put off."""
        self._chain: dict[Spec | None, int] = {}
        """For each value that has been put off, how many such steps lead to it."""

    def steps(self, may_reorder: bool) -> list[Step]:
        for index, step in enumerate(self._steps):
            # A loop or a branch can fail half way, so it is compiled on its own.
            is_compiled = not step.op.overwrites_inputs and can_lower(step, self._on_gpu)
            is_compiled &= may_reorder or not adds_floats(step)
            if is_compiled and _is_free(step) and not self._has_computed_check(step):
                if self._try_putting_off(step):
                    continue
                is_compiled = False
            if not is_compiled or self._has_computed_check(step) or len(self._region) >= _MAX_STEPS:
                self._close()
            place = self._include if is_compiled else self._emit
            for x in checked_inputs(step) if is_compiled else ():
                if x in self._put_off and any(self._put_off[x].inputs):
                    self._close()
                    self._emit(x)
            # A view that outlives an update must be taken before it, or all else would be copied.
            for view in self._later_views(step.inputs[0], index) if step.op.updates else ():
                place(view)
                del self._put_off[view]
            for source in operands(step):
                place(source)
            if is_compiled:
                self._region.update(dict.fromkeys(step.outputs, step))
            else:
                self._runs.append(step)
        self._close()
        for target in self._targets:
            self._emit(target)
        return self._joined()

    def _try_putting_off(self, step: Step) -> bool:
        length = 1 + max([self._chain.get(x, 0) for x in step.inputs], default=0)
        if length > _MAX_CHAIN:
            return False
        self._put_off[step.out], self._chain[step.out] = step, length
        self._views.setdefault(step.inputs[0] if step.inputs else None, []).append(step.out)
        return True

    def _has_computed_check(self, step: Step) -> bool:
        """Says whether a step could fail on a value that is not there when the region starts."""
        producers = (self._put_off.get(x) or self._region.get(x) for x in checked_inputs(step))
        return any(each and any(each.inputs) for each in producers)

    def _later_views(self, x: Spec | None, index: int) -> list[Spec]:
        """Lists the views of x that have been put off, and are read after a step."""
        found = []
        for view in self._views.pop(x, ()):
            found += self._later_views(view, index)
            found += [view] if view in self._put_off and self._last_use[view] > index else []
        return found

    def _include(self, x: Spec | None) -> None:
        if (step := self._put_off.get(x)) and x not in self._region:
            for source in operands(step):
                self._include(source)
            self._region[x] = step

    def _emit(self, x: Spec | None) -> None:
        if step := self._put_off.get(x):
            for source in operands(step):
                self._emit(source)
            self._runs.append(step)

    def _close(self) -> None:
        if self._region:
            self._runs.append(list({id(step): step for step in self._region.values()}.values()))
            self._region = {}

    def _joined(self) -> list[Step]:
        """Makes the steps, from the last, since a region's outputs are what later ones read."""
        needed, result = set(self._targets), list[Step]()
        for run in reversed(self._runs):
            members = run if isinstance(run, list) else [run]
            outputs = [x for step in members for x in step.outputs if x in needed]
            members, sources = prune(members, outputs, ())
            needed.difference_update(outputs)
            needed |= sources
            if isinstance(run, list) and (_repays_on_gpu if self._on_gpu else _repays)(members):
                inputs = dict.fromkeys(
                    x for step in members for x in operands(step) if x in sources
                )
                wanted = (True,) * len(outputs)
                members = [Step(REGION, tuple(inputs), {"steps": members}, tuple(outputs), wanted)]
            result += reversed(members)
        return result[::-1]


def _repays_on_gpu(steps: Sequence[Step]) -> bool:
    """Says whether a region spares a launch, the copy of a Python number or a wait for an index."""
    working = [step for step in steps if not _is_free(step)]
    has_numbers = any(checked_inputs(s) or any(x and x.weak for x in s.inputs) for s in steps)
    return len(working) > 1 or any(has_numbers or step.op.name == "softmax" for step in working)


def _repays(steps: Sequence[Step]) -> bool:
    """Says whether steps run faster as a region: they are many, or it spares passes over memory."""
    working = [step for step in steps if not _is_free(step)]
    passes = sum(max(x.nbytes for x in (*operands(step), step.out) if x) for step in working)
    return (len(working) > 1 and (len(steps) >= _MIN_STEPS or passes >= _MIN_BYTES)) or any(
        step.op.name == "softmax" or _is_thin_product(step) or _is_widening_sum(step)
        for step in working
    )


def _is_widening_sum(step: Step) -> bool:
    """Says whether a step sums many float32s, which NumPy would widen in a pass of their own."""
    x = step.inputs[0] if step.op.name in ("sum", "mean") else None
    return bool(x and x.dtype == FLOAT32 and x.size >= _LARGE_OPERAND)


def _is_thin_product(step: Step) -> bool:
    """Says whether a step multiplies a large matrix by a few vectors.

    BLAS would first copy the matrix, which takes longer than the product itself.
    """
    if step.op.name != "matmul":
        return False
    x, y = filter(None, step.inputs)
    inner = product_factors(x.shape, y.shape, step.out.shape, step.attrs)[0].columns
    large = max(x.size, y.size)
    return large >= _LARGE_OPERAND and large < step.out.size * inner <= MAX_ROWS * large
