"""How many matrices a plan factors for a gradient, which a client can see only as time."""

from collections import Counter

import numpy as np
import pytest

from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.gradient import differentiate
from ndwire.graph.prune import prune
from ndwire.ops import find_op
from ndwire.wire.tensors import spec_of
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.base.memory import HostMemory
from ndwire_server.compiler.plan import Plan

STACK = np.eye(2) * np.arange(1.0, 6)[:, None, None]


def factored(op, inputs, cotangent, with_value=False):
    """The number of matrices that each solver is given, for the gradient of the last output."""
    counts = Counter()

    class CountingDevice(CpuDevice):
        def factor(self, name, *stacks, **options):
            counts[name] += len(stacks[0])
            return super().factor(name, *stacks, **options)

    graph, arrays = Graph(no_sizes), {spec_of(x): x for x in (*inputs, cotangent)}
    *variables, seed = arrays
    value = graph.add(find_op(op), variables, {})[-1]
    targets = differentiate(graph.steps, graph, [(value, seed)], variables) + [value] * with_value
    plan = Plan(prune(graph.steps, targets, ())[0], targets, ())
    plan.run(CountingDevice(Cores(1), 1, HostMemory(1 << 20), lambda: False), arrays, None)
    return counts


@pytest.mark.parametrize("unused", [0, 2])
def test_only_unused_matrices_are_tested_for_singularity(unused):
    cotangent = (np.arange(5) >= unused) * 1.0
    assert factored("slogdet", [STACK], cotangent) == Counter(inv=5, slogdet=unused)
    assert factored("slogdet", [STACK], cotangent, with_value=True) == Counter(inv=5, slogdet=5)


def test_both_gradients_of_solve_share_one_solution():
    assert factored("solve", [STACK, STACK], STACK) == Counter(solve=10)
