"""Keeps numbers on the host during a run on a GPU, so that none costs a copy or a wait.

Any 0-d input of such a run may be a NumPy array. A region passes it to its kernels as an argument.
Arithmetic on indices is done on the host too, where they are checked. Other steps get a copy.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ndwire.errors import error
from ndwire.graph.prune import operands
from ndwire.ops.dtypes import INT64
from ndwire.ops.record import Cost, Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.compiler.loops.cuda.program import HOST_TYPES
from ndwire_server.compiler.loops.lowering import can_lower, checked_inputs
from ndwire_server.compiler.loops.regions import REGION
from ndwire_server.kernels.device import Device, DeviceArray

UPLOAD = replace(
    REGION,
    name="upload",
    cost=lambda step, *inputs: Cost(),
    returns_new_memory=False,
    overwrites_inputs=False,
)
"""The op of a step that gives its 0-d input on the GPU, wherever it was."""
ON_HOST = [
    replace(UPLOAD, name=each, cpu_only=True) for each in ("index arithmetic", "ravel_index")
]
"""The ops of steps that apply their attribute `function` to 0-d int64 inputs, on the host.

The second can fail, so it has the name of the op that it stands for.
"""


def _on_gpu(device: Device, value: Spec, x: DeviceArray) -> DeviceArray:
    """Copies a number to the GPU, unless it is there, or was copied in an earlier turn."""
    if not isinstance(x, HOST_TYPES):
        return x
    if device.host_values.get(value) is not x or value not in device.copied_numbers:
        device.host_values[value] = number = np.asarray(x)
        device.copied_numbers[value] = device.from_host(number)
    return device.copied_numbers[value]


def uploaded(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return _on_gpu(device, step.out, x)


def keep_on_host(
    device: Device, arrays: dict[Spec, DeviceArray], given: Mapping[Spec, Spec | None]
) -> None:
    """Brings a loop's constant integers to the host once, so that no turn waits for an index.

    `given` has the value outside the loop that each of them is, where there is one.
    """
    for value, x in arrays.items():
        if value.dtype == INT64 and not value.ndim:
            known = device.host_values.get(given.get(value))
            number = np.array((x if known is None else known).item(), INT64)
            arrays[value] = device.host_values[value] = number
            device.copied_numbers[value] = x


def on_host(device: Device, step: Step, *inputs: DeviceArray) -> DeviceArray:
    with np.errstate(all="ignore"):
        return np.array(step.attrs["function"](*[np.int64(x.item()) for x in inputs]), INT64)


def upload_all(device: Device, arrays: dict[Spec, DeviceArray], values: Iterable[Spec]) -> None:
    """Copies those of the values that are on the host to the GPU."""
    for value in values:
        if isinstance(x := arrays.get(value), HOST_TYPES):
            arrays[value] = _on_gpu(device, value, x)


def _ravel(shape: Shape, *indices: int) -> int:
    flat = 0
    for index, size in zip(map(int, indices), shape, strict=True):
        if not -size <= index < size:
            raise error(
                "BAD_VALUE", f"the index {index} is out of range for an axis of size {size}"
            )
        flat = flat * size + index % size
    return flat


def _for_host(step: Step) -> Step | None:
    """Makes a step's form on the host, if it has one."""
    inputs = tuple(filter(None, operands(step)))
    if not all(x.dtype == INT64 and not x.ndim for x in (*inputs, *step.outputs)):
        return None
    function: Callable[..., object]
    if is_checked := step.op.name == "ravel_index":
        function = partial(_ravel, step.attrs["shape"])
    elif step.op.name == "constant":
        function = partial(np.int64, step.attrs["value"])
    elif step.op.ufunc:
        function = getattr(np, step.op.ufunc)
    elif len(inputs) == 1 and (step.op.is_view or step.op.name in ("astype", "copy")):
        function = np.int64
    else:
        return None
    return step._replace(op=ON_HOST[is_checked], inputs=inputs, attrs={"function": function})


def index_on_host(steps: Sequence[Step]) -> list[Step]:
    """Moves the arithmetic that leads from inputs to indices to the front, and onto the host."""
    made = {x for step in steps for x in step.outputs}
    possible: dict[Spec, Step] = {}
    for step in steps:
        if (moved := _for_host(step)) and all(x in possible or x not in made for x in moved.inputs):
            possible[step.out] = moved
    needed: set[Spec | None] = {
        x
        for step in steps
        if can_lower(step, on_gpu=True)
        for x in checked_inputs(step)
        if x in possible and possible[x].inputs
    }
    for value, step in reversed(possible.items()):
        needed.update(step.inputs if value in needed else ())
    first = {value: step for value, step in possible.items() if value in needed}
    return [*first.values(), *[step for step in steps if step.outputs[0] not in first]]


def with_uploads(steps: Sequence[Step]) -> list[Step]:
    """Gives each step that is not compiled a copy on the GPU of what may be on the host."""
    on_gpu: Collection[Spec] = {x for s in steps if s.op not in ON_HOST for x in s.outputs}
    copies: dict[Spec | None, Spec] = {}
    result = []
    for step in steps:
        if step.op is not REGION and step.op not in ON_HOST:
            for x in operands(step):
                if x and not x.ndim and x not in on_gpu and x not in copies:
                    copies[x] = Spec(*x.form)
                    result.append(Step(UPLOAD, (x,), {}, (copies[x],), (True,)))
            step = step._replace(inputs=tuple(copies.get(x, x) for x in step.inputs))
        result.append(step)
    return result
