"""The graph that a model is lowered into. It can compute what needs no input's elements."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from ndwire.errors import Error, format_size, within
from ndwire.graph.builder import Builder, NeedsElements, attributes_key, check_step
from ndwire.graph.prune import operands, prune
from ndwire.graph.subgraphs import close
from ndwire.ops.record import Primitive, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Term
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.base.allowance import Allowance
from ndwire_server.base.memory import HostMemory
from ndwire_server.compiler.plan import Plan
from ndwire_server.onnx import limits
from ndwire_server.onnx.reading import too_large
from ndwire_server.onnx.simplifying import simplify

# A larger constant is computed in each run, since every set of input shapes would keep its own.
_CONSTANT_BYTES, _ALL_CONSTANTS_BYTES = 256 << 10, 8 << 20
# A step's Python objects take about the second.
_STEPS_PER_CHECK, _STEP_BYTES = 64, 1024


class Trace(NamedTuple):
    """The steps of a loop's body or of a branch, which may read values from outside it."""

    steps: Sequence[Step]
    outputs: Sequence[Spec]


@cache
def _one_core() -> Cores:
    return Cores(1)


class FoldingGraph(Builder):
    """A builder that merges repeated steps, and runs steps on the CPU when a rule needs elements.

    `read` gives the elements of an input or a stored tensor, by its name.
    """

    def __init__(
        self,
        read: Callable[[str], Array],
        allowance: Allowance,
        max_bytes: int = limits.MAX_FOLDED_BYTES,
    ) -> None:
        self.steps: list[Step] = []
        self.names: dict[Spec, str] = {}
        """The inputs and the stored tensors."""
        self.fixed_inputs: dict[str, None] = {}
        """The inputs whose elements have been read."""
        self.producers: dict[Spec | None, Step] = {}
        self._read, self._allowance = read, allowance
        self._arrays: dict[Spec, Array] = {}
        self._inputs: set[Spec] = set()
        self._varying: set[Spec] = set()
        """What depends on an input, or on a parameter of a loop's body."""
        self._large: set[Spec] = set()
        """What depends on a loop, or on a value that is too large to keep as a constant."""
        self._made: dict[Hashable, Sequence[Spec]] = {}
        self._literals: dict[Hashable, Spec] = {}
        self._added = 0
        self._constants_left = _ALL_CONSTANTS_BYTES
        self._max_bytes = self._bytes_left = max_bytes
        self._flops_left = limits.MAX_FOLDED_FLOPS + 8 * max_bytes
        self._deadline = time.thread_time() + limits.MAX_SECONDS

    def input(self, name: str, spec: Spec) -> Term:
        value = Spec(spec.dtype, spec.shape)
        self.names[value] = name
        self._inputs.add(value)
        self._varying.add(value)
        return Term(self, value)

    def stored(self, name: str, spec: Spec) -> Term:
        value = self._note_size(spec.twin())
        self.names[value] = name
        return Term(self, value)

    def literal(self, array: Array) -> Term:
        """Makes a constant with these elements."""
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 32 else None
        if not (value := self._literals.get(key)):
            self.spend(array.nbytes)
            value = self._note_size(Spec(array.dtype, array.shape))
            self._arrays[value] = array
            if key:
                self._literals[key] = value
        return Term(self, value)

    def _note_size(self, value: Spec) -> Spec:
        if value.nbytes > _CONSTANT_BYTES:
            self._large.add(value)
        return value

    def checkpoint(self) -> None:
        """Gives way to other work if asked to. Raises if lowering is unwanted, or too long."""
        self._allowance.checkpoint()
        if time.thread_time() > self._deadline:
            raise too_large(f"lowering the model takes over {limits.MAX_SECONDS:g} s")

    def spend(self, nbytes: int, flops: float = 0) -> None:
        """Counts memory and work that are about to be used ahead of the run."""
        if not self._affords(nbytes, flops):
            raise too_large(
                f"working out the model's shapes and constants takes over "
                f"{format_size(self._max_bytes)} or {limits.MAX_FOLDED_FLOPS:g} operations"
            )
        self._allowance.spend(nbytes)
        self._bytes_left -= nbytes
        self._flops_left -= flops

    def _affords(self, nbytes: int, flops: float = 0) -> bool:
        return nbytes <= self._bytes_left and flops <= self._flops_left

    def _append(
        self, op: Primitive, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        self._added += 1
        if self._added > limits.MAX_STEPS:
            raise too_large(f"the model lowers to more than {limits.MAX_STEPS:,} steps")
        if not self._added % _STEPS_PER_CHECK:
            self.checkpoint()
            self._allowance.spend(_STEPS_PER_CHECK * _STEP_BYTES)
        step = check_step(op, inputs, given, lambda x: self.read(Term(self, x)), self.label)
        key = op, step.inputs, attributes_key(op, step.attrs)
        if made := self._made.get(key):
            return made
        if simpler := simplify(self, step):
            return (simpler.value,)
        self._made[key] = step.outputs
        self.steps.append(step)
        self.producers.update(dict.fromkeys(step.outputs, step))
        for kind in (self._varying, self._large):
            if not kind.isdisjoint(operands(step)):
                kind.update(step.outputs)
        for value in step.outputs:
            self._note_size(value)
        if op.parameters:
            self._large.update(step.outputs)
        return step.outputs

    def _constant(self, number: complex) -> Spec:
        return self("constant", value=number).value

    def read(self, x: Term) -> Shape:
        return tuple(self.elements(x).tolist())

    def made_by(self, x: Spec, op: str) -> Step | None:
        """Gives the step that makes a value, if it is of that op."""
        step = self.producers.get(x.value if isinstance(x, Term) else x)
        return step if step and step.op.name == op else None

    def is_constant(self, x: Term) -> bool:
        """Says whether a value is the same for all inputs of these shapes."""
        return x.value not in self._varying

    def peek(self, x: Term) -> Array | None:
        """Gives a value's elements if it is a small constant that is computed without a failure."""
        if not self._is_foldable(x.value):
            return None
        try:
            return self.elements(x)
        except Error:
            # The run reports it, if it comes to this value.
            self._large.add(x.value)
            return None

    def _is_foldable(self, value: Spec) -> bool:
        return value not in self._varying and value not in self._large

    def elements(self, x: Term) -> Array:
        """Computes a value. Any input that it depends on becomes one of `fixed_inputs`."""
        if x.value not in self._arrays:
            self._compute([x.value])
        return self._arrays[x.value]

    def _compute(self, targets: Sequence[Spec]) -> None:
        steps, sources = prune(self.ancestry(targets), targets, self._arrays)
        if unknown := sources - self._arrays.keys():
            if not unknown <= self.names.keys():
                raise NeedsElements
            self.spend(sum(value.nbytes for value in unknown & self._inputs))
        # Small values on the way are kept, or each turn of an unrolled loop would repeat them all.
        made = [x for step in steps for x in compress(step.outputs, step.wanted)]
        kept = {*targets, *[x for x in made if x.nbytes <= _CONSTANT_BYTES]}
        plan = Plan(steps, kept, sources, optimise=False)
        self.spend(plan.peak_bytes, plan.cost.flops + plan.cost.double_flops)
        for value in unknown:
            self._arrays[value] = self._read(self.names[value])
            if value in self._inputs:
                self.fixed_inputs[self.names[value]] = None
        arrays = {value: self._arrays[value] for value in sources}
        device = CpuDevice(_one_core(), 1, HostMemory(0), lambda: False)
        device.check_work = self.checkpoint
        try:
            with np.errstate(all="ignore"), plan.nested(device) as run:
                run(arrays)
        except Error as cause:
            raise within("", cause) from None
        self._arrays.update((value, arrays[value]) for value in kept)

    def ancestry(self, targets: Iterable[Spec]) -> list[Step]:
        """Lists the steps that the targets still need, each after those that it reads from."""
        steps, seen = [], set[Spec]()
        pending = [(value, False) for value in targets]
        while pending:
            value, is_ready = pending.pop()
            step = self.producers.get(value)
            if step and is_ready:
                steps.append(step)
            elif step and value not in self._arrays and step.out not in seen:
                seen.add(step.out)
                pending += [(value, True), *[(x, False) for x in operands(step) if x]]
        return steps

    def parameter(self, form: Spec) -> Term:
        """Makes a value for a function that is being traced. Reading it raises `NeedsElements`."""
        self._varying.add(value := form.twin())
        return Term(self, value)

    def trace(self, f: Callable[[], Sequence[Term]]) -> Trace:
        """Calls f, and keeps the steps that it adds apart from the graph's."""
        outer = self.steps, self._made
        self.steps, self._made = [], {}
        try:
            outputs = [x.value for x in f()]
            return Trace(self.steps, outputs)
        finally:
            self.steps, self._made = outer

    def enclose(
        self,
        traces: Sequence[Trace],
        parameters: Sequence[Sequence[Term]],
        least: Sequence[Term] = (),
    ) -> tuple[list[Subgraph], list[Term]]:
        """Makes a function of each trace. Each takes its parameters, and then the same others.

        Returns the functions, and those others, which are what the traces read from outside. If
        they read nothing, the others are `least`.
        """
        own = [[x.value for x in each] for each in parameters]
        captured: dict[Spec, None] = {}
        for trace, given in zip(traces, own, strict=True):
            steps, sources = self._folded(trace)
            sources.difference_update(given)
            read = [*(x for step in steps for x in step.inputs), *trace.outputs]
            captured.update((x, None) for x in read if x and x in sources)
        captured = captured or {x.value: None for x in least}
        functions = [
            close(steps, [*given, *captured], outputs)
            for (steps, outputs), given in zip(traces, own, strict=True)
        ]
        return functions, [Term(self, value) for value in captured]

    def finish(self, outputs: Sequence[Spec]) -> tuple[list[Step], dict[Spec, Array]]:
        """Gives the steps that each run needs, and the constants that they read."""
        steps, sources = self._folded(Trace(self.steps, outputs))
        return steps, {x: np.array(self._arrays[x], order="C") for x in sources - self.names.keys()}

    def _folded(self, trace: Trace) -> tuple[list[Step], set[Spec]]:
        """Computes small constants. Returns the steps that are left, and what they start from."""
        needed, folded = set(trace.outputs), set[Spec]()
        for step in reversed(trace.steps):
            if not (values := needed.intersection(step.outputs)):
                continue
            size = sum(value.nbytes for value in values)
            # Kernels are quicker with a Python number, or with a broadcast that is still a view.
            is_spread = step.op.is_view and step.out.size > (step.inputs[0] or step.out).size
            if (
                size <= self._constants_left
                and not (step.out.weak or is_spread)
                and all(self.peek(Term(self, value)) is not None for value in values)
            ):
                folded |= values
                self._constants_left -= size
            else:
                needed.update(filter(None, operands(step)))
        return prune(trace.steps, trace.outputs, folded)
