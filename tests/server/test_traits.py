"""The traits that ops' records declare, against what their kernels do. The passes trust them."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from ndwire.errors import Error
from ndwire.graph.builder import NeedsElements, check_step, no_sizes
from ndwire.graph.prune import operands
from ndwire.ops import CATALOGUE, find_op
from ndwire.ops.record import Primitive
from ndwire.wire.tensors import spec_of
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.base.memory import HostMemory
from ndwire_server.compiler.interpreter import interpret
from ndwire_server.compiler.passes.direct_calls import Group, bind_direct_calls
from ndwire_server.compiler.passes.liveness import mark_last_uses
from ndwire_server.kernels import DIRECT_CALLS, KERNELS
from ndwire_server.kernels.complex_functions import RETRIED
from support.numerics import assert_same
from support.op_table import TABLE

PRIMITIVES = [op for op in CATALOGUE.values() if isinstance(op, Primitive)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@cache
def one_core():
    return CpuDevice(Cores(1), 1, HostMemory(1 << 20), lambda: False)


@pytest.fixture(scope="module")
def run():
    """Runs a row's kernel on some arrays, and gives its first output."""
    device = one_core()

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


def ways_to_compute(step, arrays):
    """Yields a step's outputs from its kernel, and from its direct call if it has one."""
    device = one_core()
    given = dict(zip(step.inputs, arrays, strict=False))
    instructions = mark_last_uses([step], step.outputs)
    for groups in ([Group(instructions, [])], bind_direct_calls(device, instructions, set())):
        interpret(device, groups, values := dict(given), None)
        yield [values[value] for value in step.outputs]


def shrunk(arrays):
    """Yields the arrays, and then the corners of them for which a kernel has little to do."""
    yield arrays
    for side in (1, 2):
        yield [x[*[slice(side)] * x.ndim, ...].copy() for x in arrays]
    yield [np.asarray(x.reshape(-1)[0]) if x.size else x for x in arrays]


def test_new_memory_is_writable_and_shared_with_no_input_or_other_output():
    checked = set()
    for row, drawn in samples("returns_new_memory"):
        for arrays in shrunk([np.asarray(x, order="C") for x in drawn]):
            op = find_op(row.op).taking(len(arrays))
            with suppress(Error, NeedsElements):
                step = check_step(op, [*map(spec_of, arrays)], row.attrs, no_sizes)
                for outputs in ways_to_compute(step, arrays):
                    checked.add(op.name)
                    for index, out in enumerate(outputs):
                        assert type(out) is np.ndarray, row.op
                        assert out.flags.carray, row.op
                        others = [*arrays, *outputs[:index]]
                        assert not any(np.shares_memory(out, x) for x in others), row.op
    assert checked == {row.op for row, _ in samples("returns_new_memory")}


def test_only_the_ops_that_may_return_their_input_lack_new_memory(run):
    lacking = {op.name for op in PRIMITIVES if not (op.returns_new_memory or op.updates)}
    assert lacking - {op.name for op in PRIMITIVES if op.is_view} == {"astype", "conj", "real"}
    for row, (x,) in [
        (r, r.draw(d)) for r in TABLE if r.op in ("astype", "real") for d in r.dtypes
    ]:
        out = run(row, [x])
        assert out.dtype == x.dtype or not np.shares_memory(out, x)


def test_an_elementwise_op_gives_each_element_from_its_own_operands(run):
    for row, arrays in samples("is_elementwise"):
        out = run(row, arrays)
        last = [x.reshape(-1)[-1:] for x in np.broadcast_arrays(*arrays)]
        assert_same(run(row, last), out.reshape(-1)[-1:], ulps=4)


def test_the_complex_functions_that_are_retried_say_so():
    marked = {op.ufunc or op.name for op in PRIMITIVES if op.rereads_complex_operands}
    assert marked == RETRIED.keys() - {"power"} | {"pow"}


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
