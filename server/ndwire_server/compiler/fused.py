"""The fused step: elementwise steps of one shape, run together so their values stay in cache.

Each block goes through the very functions that the steps' own kernels use, so fusion changes no
result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ndwire.ops import batching
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Cost, Primitive, Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.elementwise import SMALL, block_function, operand_dtypes, promoted
from ndwire_server.kernels.tiles import Tile, blocks, slabs

# A block of one value on the CPU, where a few fit in a core's own cache. A GPU's are larger.
_BLOCK_BYTES = 256 << 10
# With more threads than this, they would mostly wait for the GIL between blocks.
_THREADS = 8


class _Call(NamedTuple):
    """One member's block function, with the indices of its operands and result among the arrays."""

    function: Callable[..., object]
    operands: list[int]
    out: int


def _allocate_buffers(step: Step) -> tuple[dict[Spec, int], list[Dtype]]:
    """Gives a block buffer to each value that stays inside a fused step, reusing dead ones.

    Returns each such value's buffer index, and the dtype of each buffer.
    """
    steps: Sequence[Step] = step.attrs["steps"]
    last_use = {value: member for member in steps for value in member.inputs}
    assigned: dict[Spec, int] = {}
    dtypes: list[Dtype] = []
    free: list[int] = []
    for member in steps:
        dying = {v for v in member.inputs if v in assigned and last_use[v] is member}
        released = sorted(assigned[value] for value in dying)
        rereads = member.out.dtype.kind == "c" and member.op.rereads_complex_operands
        free += [] if rereads else released
        if member.out not in step.outputs:
            fitting = [index for index in free if dtypes[index] == member.out.dtype]
            assigned[member.out] = fitting[-1] if fitting else len(dtypes)
            if fitting:
                free.remove(fitting[-1])
            else:
                dtypes.append(member.out.dtype)
        free += released if rereads else []
    return assigned, dtypes


def _cost(step: Step, *inputs: Spec) -> Cost:
    """Bounds a fused step's scratch space. A plan prices its work from the unfused steps."""
    steps: Sequence[Step] = step.attrs["steps"]
    own = max(member.op.cost(member, *member.inputs).scratch for member in steps)
    sizes = (step.out.size * dtype.itemsize for dtype in _allocate_buffers(step)[1])
    converted = {
        (value, dtype): value.size * dtype.itemsize
        for member in steps
        for value, dtype in zip(member.inputs, operand_dtypes(member), strict=True)
        if value and value.size < SMALL and value.dtype != dtype
    }
    return Cost(
        scratch=own
        + sum(converted.values())
        + sum(min(size, _THREADS * _BLOCK_BYTES) for size in sizes)
    )


FUSED = Primitive(
    "elementwise ops",
    "Several elementwise steps as one.",
    inputs=(),
    infer=lambda: (),
    cost=_cost,
    batching=batching.NEVER,
    returns_new_memory=True,
)
"""The op of a fused step, which only the compiler makes. Its attribute `steps` is its members."""


def fused_step(steps: Sequence[Step], outputs: Sequence[Spec]) -> Step:
    """Joins blockwise steps into one. `outputs` are the results that anything else needs."""
    made = {step.out for step in steps}
    inputs = dict.fromkeys(value for step in steps for value in step.inputs if value not in made)
    return Step(
        op=FUSED,
        inputs=tuple(inputs),
        attrs={"steps": steps},
        outputs=tuple(outputs),
        wanted=(True,) * len(outputs),
    )


def run_fused(device: Device, step: Step, *inputs: DeviceArray) -> tuple[DeviceArray, ...]:
    """Runs all the members on one block of the operands before going on to the next."""
    given: dict[Any, DeviceArray] = dict(zip(step.inputs, inputs, strict=True))
    steps: Sequence[Step] = step.attrs["steps"]
    shape = step.out.shape
    assigned, dtypes = _allocate_buffers(step)
    outputs = tuple(device.empty(shape, value.dtype) for value in step.outputs)
    # A block's arrays are the buffers, and then a part of each of these.
    arrays = list(outputs)
    places: dict[Any, int] = {v: len(dtypes) + i for i, v in enumerate(step.outputs)} | assigned
    last_use = {value: member for member in steps for value in member.inputs}
    for member in steps:
        if member.op.is_selection and member.out in step.outputs:
            # An operand that is made in the result's place needs no copy if the mask keeps it all.
            made = (v for v in member.inputs[1:] if v in assigned and last_use[v] is member)
            if operand := next((v for v in made if v and v.dtype == member.out.dtype), None):
                places[operand] = places[member.out]

    def place(value: Any, dtype: Dtype) -> int:
        """Finds a value's index among a block's arrays, and adds an input on its first use."""
        if value not in given:
            return places[value]
        key = (value, dtype) if value.size < SMALL else value
        if key not in places:
            x = promoted(device, value, given[value], dtype) if value.size < SMALL else given[value]
            places[key] = len(dtypes) + len(arrays)
            arrays.append(device.xp.broadcast_to(x, shape) if x.ndim else x)
        return places[key]

    calls = [
        _Call(
            block_function(device, member),
            list(map(place, member.inputs, operand_dtypes(member))),
            places[member.out],
        )
        for member in steps
    ]
    widest = max(
        max(value.dtype.itemsize for value in (m.out, *m.inputs) if value and value.ndim)
        for m in steps
    )
    limit = device.block_bytes // 8 // max(widest, 4)

    def work(slab: Tile) -> None:
        parts = [x[slab] if x.ndim else x for x in arrays]
        flat = [device.empty((min(limit, parts[0].size),), dtype) for dtype in dtypes]
        shaped: dict[Shape, list[DeviceArray]] = {}
        for tile in blocks(parts[0].shape, limit):
            device.checkpoint()
            block = [x[tile] if x.ndim else x for x in parts]
            if (form := block[0].shape) not in shaped:
                shaped[form] = [x[: block[0].size].reshape(form) for x in flat]
            block[:0] = shaped[form]
            for function, operands, out in calls:
                function(*[block[index] for index in operands], out=block[out])

    device.each(
        work, slabs(device, shape, len(steps) * outputs[0].nbytes), min(device.cores, _THREADS)
    )
    return outputs
