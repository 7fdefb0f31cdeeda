"""A small step's direct call against its kernel, which the op table cannot reach at these sizes."""

import numpy as np
import pytest

from ndwire.graph.builder import check_step, no_sizes
from ndwire.ops import find_op
from ndwire.ops.record import Layout, Primitive
from ndwire.wire.tensors import spec_of
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.base.memory import HostMemory
from ndwire_server.compiler.passes.direct_calls import find_direct_call
from ndwire_server.kernels import KERNELS
from support.numerics import assert_same
from support.op_table import TABLE


def test_each_primitive_has_a_kernel():
    primitives = {row.op for row in TABLE if isinstance(find_op(row.op), Primitive)}
    assert set(KERNELS) == primitives | {"loop", "cond"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_direct_calls_give_what_their_kernels_give():
    device, taken = CpuDevice(Cores(1), 1, HostMemory(1 << 20), lambda: False), set()
    for row in TABLE:
        op = find_op(row.op).taking(len(row.inputs))
        for dtype in row.dtypes if isinstance(op, Primitive) else ():
            arrays = [x.copy("F") for x in row.draw(dtype)]
            step = check_step(op, [*map(spec_of, arrays)], row.attrs, no_sizes)
            if found := find_direct_call(device, step, set(step.inputs)):
                direct = found.function
                absent = [None] * (len(op.inputs) - len(arrays))
                assert_same(direct(*arrays), KERNELS[op.name](device, step, *arrays, *absent), 4)
                assert isinstance(direct(*arrays), np.ndarray)
                assert op.layout is not Layout.STRIDED or direct(*arrays).flags.c_contiguous
                taken.add(op.name)
    assert {"add", "where", "mean", "max", "matmul", "slice", "any"} < taken


@pytest.mark.parametrize("count", [3, 3000])
def test_direct_calls_of_the_masks_of_a_stack(count):
    device = CpuDevice(Cores(1), 1, HostMemory(1 << 20), lambda: False)
    x = np.random.default_rng(0).choice([0, 0, 0, np.nan, 1e-320, -2], (count, 2, 2))
    mask, nowhere = x != 0, np.zeros((count, 1, 1), bool)
    for name, arrays, attrs, want in [
        ("any", [x], {"axis": -2, "keepdims": True}, mask[:, :1] | mask[:, 1:]),
        ("all", [x], {"axis": -1}, mask[..., 0] & mask[..., 1]),
        ("where", [nowhere, x, mask], {}, mask * 1.0),
        ("astype", [mask.T], {"dtype": "float32"}, np.where(mask.T, np.float32(1), 0)),
        ("arange", [], {"stop": count}, np.array(range(count))),
        ("constant", [], {"value": 2**64 - 1}, np.array(2**64 - 1, np.uint64)),
    ]:
        step = check_step(find_op(name), [*map(spec_of, arrays)], attrs, no_sizes)
        found = find_direct_call(device, step, set()).function(*arrays)
        assert_same(found, want)
        assert found.flags.c_contiguous
