"""The traits that ops' records declare, against what their kernels do. The passes trust them."""

import numpy as np
import pytest

from ndwire.graph.builder import check_step, no_sizes
from ndwire.graph.prune import operands
from ndwire.ops import CATALOGUE, find_op
from ndwire.ops.record import Primitive
from ndwire.wire.tensors import spec_of
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.backends.cuda.functions import OVERRIDES
from ndwire_server.base.memory import HostMemory
from ndwire_server.kernels import DIRECT_CALLS, KERNELS
from ndwire_server.kernels.complex_functions import RETRIED
from support.numerics import assert_same
from support.op_table import TABLE

PRIMITIVES = [op for op in CATALOGUE.values() if isinstance(op, Primitive)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def run():
    """Runs a row's kernel on some arrays, and gives its first output."""
    device = CpuDevice(Cores(1), 1, HostMemory(1 << 20), lambda: False)

    def run(row, arrays):
        op = find_op(row.op).taking(len(arrays))
        step = check_step(op, [*map(spec_of, arrays)], row.attrs, no_sizes)
        given = dict(zip(step.inputs, arrays, strict=False))
        result = KERNELS[op.name](device, step, *[x and given[x] for x in operands(step)])
        return result[0] if isinstance(result, tuple) else result

    return run


def samples(trait):
    """Each row of the ops that have a trait, with its inputs in each of its dtypes."""
    names = {op.name for op in PRIMITIVES if getattr(op, trait)}
    assert names
    return [(row, row.draw(dtype)) for row in TABLE if row.op in names for dtype in row.dtypes]


def test_new_memory_is_shared_with_no_input(run):
    for row, arrays in samples("returns_new_memory"):
        out = run(row, arrays)
        assert not any(np.shares_memory(out, x) for x in arrays), row.op


def test_an_elementwise_op_gives_each_element_from_its_own_operands(run):
    for row, arrays in samples("is_elementwise"):
        out = run(row, arrays)
        last = [x.reshape(-1)[-1:] for x in np.broadcast_arrays(*arrays)]
        assert_same(run(row, last), out.reshape(-1)[-1:], ulps=4)


def test_the_complex_functions_that_are_retried_say_so():
    marked = {op.ufunc or op.name for op in PRIMITIVES if op.rereads_complex_operands}
    assert marked == RETRIED.keys() - {"power"} | {"pow"}


def test_only_cupys_own_ufuncs_are_fused_on_a_gpu():
    for op in PRIMITIVES:
        if op.fuses_on_gpu:
            assert isinstance(getattr(np, op.ufunc), np.ufunc), op.name
            assert op.ufunc not in OVERRIDES


def test_iterations_are_read_from_the_attribute_that_the_record_names():
    norm, power = find_op("spectral_norm"), find_op("matrix_power")
    assert norm.iterations(norm.with_defaults({})) == 1
    assert norm.iterations(norm.with_defaults({"power_iters": 7})) == 7
    assert power.iterations(power.with_defaults({"n": 7})) == 0
    for op in PRIMITIVES:
        assert op.iteration_attribute in (None, *[a.name for a in op.attributes if a.type == "int"])


def test_each_direct_call_stands_in_for_a_kernel_with_one_output():
    for name in DIRECT_CALLS:
        assert name in KERNELS
        assert len(find_op(name).outputs) == 1
