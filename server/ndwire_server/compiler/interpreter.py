"""The run loop: executes a plan's instructions on a device, freeing each value at its last use."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ndwire.errors import Error, within
from ndwire.graph.prune import operands, prune
from ndwire.ops.itemwise import runs_by_item
from ndwire.ops.record import Primitive, Step
from ndwire.ops.spec import Spec
from ndwire_server.base.context import Failures
from ndwire_server.compiler.fused import FUSED, fused_step, run_fused
from ndwire_server.compiler.loops.cuda.numbers import ON_HOST, UPLOAD, on_host, upload_all, uploaded
from ndwire_server.compiler.loops.regions import REGION
from ndwire_server.compiler.passes.conv_layers import CONV_LAYER
from ndwire_server.compiler.passes.direct_calls import BoundCall, Group
from ndwire_server.compiler.passes.liveness import mark_last_uses
from ndwire_server.compiler.passes.normal_products import NORMAL_PRODUCT
from ndwire_server.compiler.passes.slogdet_peephole import NONSINGULAR_OR
from ndwire_server.kernels import KERNELS
from ndwire_server.kernels.conv import conv_layer
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.itemwise import by_item
from ndwire_server.kernels.linalg import nonsingular_or
from ndwire_server.kernels.matmul import normal_product

# The ops that only passes make, which are not in the catalogue.
_INTERNAL_KERNELS: dict[Primitive, Callable[..., Any]] = {
    CONV_LAYER: conv_layer,
    FUSED: run_fused,
    **dict.fromkeys(ON_HOST, on_host),
    UPLOAD: uploaded,
    NONSINGULAR_OR: nonsingular_or,
    NORMAL_PRODUCT: normal_product,
}


def interpret(
    device: Device,
    groups: Sequence[Group],
    arrays: dict[Spec, DeviceArray],
    failures: Failures | None,
) -> None:
    """Runs groups of instructions, which read their operands from `arrays` and add their results.

    The device is consulted before each kernel and each group of direct calls, so those are the
    places where a run can be stopped. Direct calls neither report a failure nor skip a failed
    operand, so from a failure or a cancel onwards every step goes through its kernel.
    """
    for instructions, calls in groups:
        if calls and not failures and not device.cancelled():
            if not (failed := _run_direct_calls(calls, arrays)):
                continue
            instructions = instructions[[each.step.out for each in instructions].index(failed) :]
        for step, _, last_uses in instructions:
            if step.op is REGION:
                _run_region(device, step, arrays, failures)
                runnable = None
            else:
                runnable = _runnable_part(step, failures) if failures else step
            if runnable and (failure := _run_kernel(device, runnable, arrays)):
                if failures is None:
                    raise within("", failure)
                failures.update(dict.fromkeys(runnable.outputs, failure))
            for value in last_uses:
                arrays.pop(value, None)


def _run_direct_calls(calls: Sequence[BoundCall], arrays: dict[Spec, DeviceArray]) -> Spec | None:
    """Makes the calls in order. If one fails, it stops and returns the value that was due."""
    try:
        for call, first, second, third, out, last_uses in calls:
            if first is None:
                arrays[out] = call()
            elif second is None:
                arrays[out] = call(arrays[first])
            elif third is None:
                arrays[out] = call(arrays[first], arrays[second])
            else:
                arrays[out] = call(arrays[first], arrays[second], arrays[third])
            for value in last_uses:
                del arrays[value]
    except Error:
        return out
    return None


def _run_region(
    device: Device, step: Step, arrays: dict[Spec, DeviceArray], failures: Failures | None
) -> None:
    """Runs a compiled region. If an input is bad, its steps run, so that they fail one by one."""
    outputs = None
    try:
        device.checkpoint()
        if not failures or failures.keys().isdisjoint(step.inputs):
            outputs = step.attrs["program"].run(device, [arrays[x] for x in step.inputs if x])
    except Error as cause:
        if failures is None:
            raise
        failures.update(dict.fromkeys(step.outputs, within("", cause)))
        return
    if outputs is not None:
        arrays.update(zip(step.outputs, outputs, strict=True))
        return
    own = {x: arrays[x] for x in step.inputs if x in arrays}
    if device.kind != "cpu":
        upload_all(device, own, own)
    interpret(device, [Group(mark_last_uses(step.attrs["steps"], step.outputs), [])], own, failures)
    # Later steps count on a region's outputs having row-major memory of their own.
    arrays.update((x, own[x].copy()) for x in step.outputs if x in own)


def _run_kernel(device: Device, step: Step, arrays: dict[Spec, DeviceArray]) -> Error | None:
    """Runs one step's kernel and stores its wanted outputs. Returns its failure, if it fails."""
    kernel = _INTERNAL_KERNELS.get(step.op) or KERNELS[step.op.name]
    if runs_by_item(step):
        kernel = partial(by_item, kernel)
    try:
        device.checkpoint()
        result = kernel(device, step, *[s and arrays[s] for s in operands(step)])
    except Error as cause:
        return within(step.label, within(step.op.name, cause))
    results = result if isinstance(result, tuple) else (result,)
    for value, wanted, array in zip(step.outputs, step.wanted, results, strict=True):
        if wanted:
            if array.shape != value.shape or array.dtype != value.dtype:
                raise RuntimeError(f"{step.op.name} gave {array.dtype}{array.shape}, not {value}")
            arrays[value] = array
    return None


def pass_on(steps: Sequence[Step], failures: Failures) -> list[Step]:
    """Propagates failures to the values that depend on them, and returns the unaffected steps."""
    unaffected = []
    for step in steps:
        if cause := next((failures[v] for v in operands(step) if v in failures), None):
            failures.update(dict.fromkeys(step.outputs, cause))
        else:
            unaffected.append(step)
    return unaffected


def _runnable_part(step: Step, failures: Failures) -> Step | None:
    """Propagates failures through a step, and returns as much of it as can still run.

    That is all or nothing, except that a fused step keeps the members that are unaffected.
    """
    if step.op is not FUSED:
        return step if pass_on([step], failures) else None
    unaffected = pass_on(step.attrs["steps"], failures)
    outputs = [value for value in step.outputs if value not in failures]
    return fused_step(prune(unaffected, outputs, ())[0], outputs) if outputs else None
