"""`compile`, which checks and plans a function for some inputs, and the cache of its results."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property, partial

from ndwire._cache import SizedCache
from ndwire.errors import Error
from ndwire.graph.builder import Graph, NeedsElements, no_sizes
from ndwire.graph.function import build
from ndwire.graph.prune import prune
from ndwire.graph.size import graph_bytes
from ndwire.graph.stacking import stack
from ndwire.ops.record import Step
from ndwire.ops.spec import Form, Shape, Spec
from ndwire_server.base.stopwatch import compiling
from ndwire_server.compiler.function import Function
from ndwire_server.compiler.loops.tiering import COMPILER
from ndwire_server.compiler.passes.in_place_updates import worth_owning
from ndwire_server.compiler.plan import Plan

_CAPACITY = 64 << 20
_SMALL_BYTES = 256 << 10
# Each plan is compiled by itself, so an executable has only this many that own inputs.
_MAX_OWNING_PLANS = 4
# Planning a step takes about as long as copying this much.
_BYTES_PER_STEP = 32 << 10


class Executable:
    """A function that has been checked for inputs of some forms. Threads may share it.

    It holds structure alone: never an element, and so never a result.
    """

    def __init__(self, function: Function, forms: Sequence[Form]) -> None:
        self.function = function
        self.inputs = [Spec(*form) for form in forms]
        """The function's inputs, and then its cotangents."""
        self.outputs: list[Spec] = []
        """The function's outputs, and then its gradients."""
        self.plan: Plan | None = None
        """None if elements decide a shape, so that the function is checked as it runs."""
        self.reads = list(enumerate(self.inputs))
        """The inputs whose elements it needs, each after its position."""
        self._identity = object()
        self._can_stack: dict[tuple[int, ...], bool] = {}
        self._strided: frozenset[Spec] = frozenset()
        self._owning: dict[frozenset[Spec], Plan] = {}
        self._was_offered = False

    @cached_property
    def donatable(self) -> list[Spec]:
        """The inputs that it would gain from owning."""
        assert self.plan
        inputs = [value for _, value in self.reads]
        return worth_owning(self.plan.steps, inputs, self.plan.targets, COMPILER.compiles_for_cpu)

    @cached_property
    def op_names(self) -> list[str]:
        """The ops in it: the costliest first, or in order if elements decide their costs."""
        if not self.plan:
            return list(dict.fromkeys(node.op for node in self.function.nodes()))
        return [each.op for each in sorted(self.plan.shares, key=lambda each: -each.share)]

    @cached_property
    def largest(self) -> "tuple[Plan, int] | None":
        """For one with no plan: the plan if each mask selected everything, and the count of masks.

        It is for estimates, and never runs. None if some other kind of value decides a shape.
        """
        masks = []

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            made = (step for step in reversed(prune(steps, [value], ())[0]) if not step.op.is_view)
            mask = count.inputs[0] if (count := next(made, None)) and count.inputs else None
            if value.size != 1 or not mask or mask.dtype.kind != "b":
                raise NeedsElements
            masks.append(mask)
            return (mask.size,)

        graph, function = Graph(read_sizes), self.function
        try:
            outputs = build(graph, function.nodes(), function.signature, self.inputs)
        except (Error, NeedsElements):
            return None
        return Plan(prune(graph.steps, [*outputs, *masks], ())[0], set(outputs), ()), len(masks)

    def plan_owning(self, donated: frozenset[Spec]) -> Plan:
        """A plan that overwrites no input but these, and as many of them as is worth planning."""
        assert self.plan
        if plan := self._owning.get(donated):
            return plan
        steps, targets = self.plan.steps, self.plan.targets
        # A graph may never run again, so at first only large copies are worth a second plan.
        is_worth = self._was_offered or _total_bytes(donated) >= _BYTES_PER_STEP * len(steps)
        self._was_offered = True
        if is_worth and len(self._owning) < _MAX_OWNING_PLANS:
            with compiling("plan", steps):
                plan = Plan(steps, targets, self._strided, donated)
            return self._owning.setdefault(donated, plan)
        usable = [owned for owned in list(self._owning) if owned <= donated]
        return self._owning[max(usable, key=_total_bytes)] if usable else self.plan

    def require_fixed_shapes(self) -> None:
        """Raises if elements decide a shape, and names the node."""
        if not self.plan:
            build(Graph(no_sizes), self.function.nodes(), self.function.signature, self.inputs)

    def variant_for(self, strided: frozenset[Spec]) -> "Executable":
        """The same values and steps, planned for these inputs not being row-major."""
        return _cached((self._identity, strided), partial(self._replanned, strided))

    def can_stack(self, positions: tuple[int, ...]) -> bool:
        """Whether it can run once for many items, given a stack of them at these positions."""
        if positions not in self._can_stack:
            try:
                # An item whose loop never ended would hold up all the others in its stack.
                is_bounded = self.plan and not self.plan.is_open_ended
                self._can_stack[positions] = bool(
                    is_bounded and positions and self.stacked(positions, 2)
                )
            except Error:
                # A value has no room for another axis.
                self._can_stack[positions] = False
        return self._can_stack[positions]

    def stacked(self, positions: tuple[int, ...], count: int) -> "Executable":
        """The executable for `count` items at once. Each of its outputs has a row for each."""
        return _cached((self._identity, positions, count), partial(self._stack, positions, count))

    def _replanned(self, strided: frozenset[Spec]) -> "Executable":
        assert self.plan
        variant = copy(self)
        variant.plan = Plan(self.plan.steps, self.plan.targets, strided)
        variant._strided, variant._owning = strided, {}
        return variant

    def _stack(self, positions: tuple[int, ...], count: int) -> "Executable":
        assert self.plan
        stacked = {self.inputs[position] for position in positions}
        variant = Executable(self.function, ())
        steps, variant.inputs, outputs = stack(
            self.plan.steps, self.inputs, stacked, self.outputs, count
        )
        variant._make_plan(steps, outputs)
        return variant

    def _check(self) -> "Executable":
        """Checks every node, as far as that needs no elements."""
        known = dict(self.function.sizes)
        names: dict[str, Spec] = {}

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            for name, sizes in known.items():
                if names.get(name) is value:
                    return sizes
            raise NeedsElements

        graph, function = Graph(read_sizes), self.function
        try:
            outputs = build(graph, function.nodes(), function.signature, self.inputs, names)
        except NeedsElements:
            return self
        self._make_plan(graph.steps, outputs)
        return self

    def _make_plan(self, steps: Sequence[Step], outputs: Sequence[Spec]) -> None:
        steps, sources = prune(steps, outputs, ())
        self.outputs, self.plan = list(outputs), Plan(steps, set(outputs), ())
        self.reads = [(i, value) for i, value in enumerate(self.inputs) if value in sources]


def _total_bytes(values: frozenset[Spec]) -> int:
    return sum(value.nbytes for value in values)


_CACHE: SizedCache[Hashable, Executable] = SizedCache(_CAPACITY)


def compile(function: Function, forms: tuple[Form, ...], is_held: bool = False) -> Executable:
    """Checks and plans a function for inputs of these forms, unless that has been done lately.

    `is_held` says that the caller keeps the result, so that a large one need not be cached too.
    """
    key = function, forms
    return _CACHE.get(key) or _cached(key, Executable(function, forms)._check, is_held)


def drop_oversized() -> None:
    """Lets go of an executable that is larger than the cache, which keeps the newest regardless."""
    if _CACHE.size > _CAPACITY:
        _CACHE.clear()


def _cached(key: Hashable, make: Callable[[], Executable], is_held: bool = False) -> Executable:
    if not (executable := _CACHE.get(key)):
        with compiling("plan") as steps:
            executable = make()
            steps += executable.plan.steps if executable.plan else ()
        size = graph_bytes(executable.plan.steps if executable.plan else (), len(executable.inputs))
        names = sum(len(name) for part in executable.function.signature for name in part)
        if not is_held or size <= _SMALL_BYTES:
            _CACHE.put(key, executable, size + names + len(executable.function.graph))
    return executable
