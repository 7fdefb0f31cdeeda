"""Measures a device's speed at start-up, by timing a few small plans on it."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.dtypes import FLOAT16, FLOAT32, FLOAT64, Dtype
from ndwire.ops.spec import Spec
from ndwire_server.backends.speeds import Speed
from ndwire_server.compiler.plan import Plan
from ndwire_server.kernels.device import Device

Stopwatch = Callable[[Callable[[], object]], float]
"""Calls a function, and returns the seconds that the device spent on it."""

# A probe grows until one run of it takes this long, or until it is as large as it may be.
_LONG_ENOUGH_SECONDS = 1.5e-3
_FIRST_SIDE, _LAST_SIDE = 256, 8192
_CHAIN_STEPS = 32
# However large a probe's other costs seem, the rate under test takes this share of its time.
_LEAST_SHARE = 0.25


def measure(device: Device, stopwatch: Stopwatch, nominal: Speed, room: int) -> Speed:
    """Finds the rates of launches, memory and products, within about `room` bytes."""
    chain = _plan("add", FLOAT32, 1, _CHAIN_STEPS)
    launches = chain.cost.launches / _time(device, stopwatch, chain)[0]
    speed = nominal._replace(launches=launches, half_flops=nominal.half_flops or nominal.flops)
    # Each probe's other costs are priced by the rates that were found before it.
    for rate, op, dtype in (
        ("bytes", "add", FLOAT32),
        ("flops", "matmul", FLOAT32),
        ("double_flops", "matmul", FLOAT64),
        ("half_flops", "matmul", FLOAT16),
    ):
        side, found = _FIRST_SIDE, getattr(speed, rate)
        while side <= _LAST_SIDE and _bytes(plan := _plan(op, dtype, side)) <= room:
            seconds, waited = _time(device, stopwatch, plan)
            others = sum(speed.with_rate(rate, math.inf).parts(plan.cost))
            found = getattr(plan.cost, rate) / max(seconds - others, seconds * _LEAST_SHARE)
            if waited >= _LONG_ENOUGH_SECONDS:
                break
            side *= 2
        speed = speed.with_rate(rate, found)
    return speed


def _plan(op: str, dtype: Dtype, side: int, steps: int = 1) -> Plan:
    """Applies an op to two square matrices, and then to each result and the second."""
    graph, x, y = Graph(no_sizes), Spec(dtype, (side, side)), Spec(dtype, (side, side))
    for _ in range(steps):
        (x,) = graph.add(find_primitive(op), [x, y], {})
    return Plan(graph.steps, {x}, (), optimise=False)


def _bytes(plan: Plan) -> int:
    return plan.peak_bytes + 2 * plan.result_bytes


def _time(device: Device, stopwatch: Stopwatch, plan: Plan) -> tuple[float, float]:
    """The seconds of the plan's best run, by the stopwatch and by the wall clock."""
    arrays = {x: device.empty(x.shape, x.dtype) for x in plan.steps[0].inputs if x}
    for x, array in arrays.items():
        device.assign(array, device.xp.broadcast_to(device.from_host(np.ones(1, x.dtype)), x.shape))
    times = []
    # As a nested plan, it is left out of the metrics.
    with plan.nested(device) as run:
        # The first run also loads libraries, compiles kernels and maps memory.
        for _ in range(3):
            began = time.perf_counter()
            seconds = stopwatch(partial(run, dict(arrays)))
            times.append((seconds, time.perf_counter() - began))
    seconds, waited = map(min, zip(*times, strict=True))
    return max(seconds, 1e-9), waited
