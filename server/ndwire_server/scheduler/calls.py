"""Runs an executable on some tensors, as a whole: any failure is the failure of all its outputs."""

from collections.abc import Collection, Sequence

from ndwire.errors import Error, quote
from ndwire.graph.builder import Graph
from ndwire.graph.function import build
from ndwire.graph.prune import prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire_server.base.context import RunContext
from ndwire_server.base.stopwatch import compiling
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.executable import Executable
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.scheduler import Scheduler


def strided(inputs: Tensors) -> frozenset[Spec]:
    """The values whose arrays are not row-major."""
    return frozenset([v for v, tensor in inputs.items() if not tensor.array.flags.c_contiguous])


def plan_for(executable: Executable, inputs: Tensors, owned: frozenset[Spec] = frozenset()) -> Plan:
    """The executable's plan for how the inputs lie in memory. It may overwrite `owned`."""
    for tensor in inputs.values():
        if not tensor.array.flags.c_contiguous:
            executable = executable.variant_for(strided(inputs))
            break
    assert executable.plan
    return executable.plan_owning(owned) if owned else executable.plan


def call(
    scheduler: Scheduler,
    executable: Executable,
    arguments: Sequence[Tensor | None],
    context: RunContext,
) -> tuple[str, list[Tensor]]:
    """Returns the device that it ran on, and the outputs. None stands for a spec alone."""
    if not executable.plan:
        return _call_in_stages(scheduler, executable, arguments, context)
    inputs = {}
    for position, value in executable.reads:
        if not (tensor := arguments[position]):
            raise _lacks_elements(executable, position)
        inputs[value] = tensor
    device, results = scheduler.run(plan_for(executable, inputs), inputs, context)
    return device, list(map(results.__getitem__, executable.outputs))


def _call_in_stages(
    scheduler: Scheduler,
    executable: Executable,
    arguments: Sequence[Tensor | None],
    context: RunContext,
) -> tuple[str, list[Tensor]]:
    """Checks the function anew, and stops to compute each value that decides a shape."""
    scheduler.check_device(context.device)
    known = {value: x for value, x in zip(executable.inputs, arguments, strict=True) if x}
    context, sizes = context.also_holding(known.values()), dict[Spec, Shape]()

    def compute(
        steps: Sequence[Step], targets: Collection[Spec], keep: bool
    ) -> tuple[str, Tensors]:
        steps, sources = prune(steps, targets, known)
        for value in sources - known.keys():
            raise _lacks_elements(executable, executable.inputs.index(value))
        inputs = {value: known[value] for value in sources}
        with compiling("plan", steps):
            plan = Plan(steps, targets, strided(inputs))
        plan.sizes = sizes
        return scheduler.run(plan, inputs, context._replace(keep=keep))

    def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
        if value not in known:
            known.update(compute(steps, {value}, keep=False)[1])
        sizes[value] = tuple(scheduler.to_host(known[value], context).tolist())
        return sizes[value]

    graph, function = Graph(read_sizes), executable.function
    outputs = build(graph, function.nodes(), function.signature, executable.inputs)
    device, results = compute(graph.steps, set(outputs), context.keep)
    return device, [results[value] for value in outputs]


def _lacks_elements(executable: Executable, position: int) -> Error:
    names = executable.function.signature.inputs
    what = f"the input {quote(names[position])}" if position < len(names) else "a cotangent"
    return invalid(f"{what} is only a spec, but its elements are needed")
