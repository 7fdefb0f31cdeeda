"""Runs a kernel once for each item of a step that has `batch_dims`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.ops.itemwise import item_step
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray


def by_item(kernel: Callable[..., Any], device: Device, step: Step, *inputs: DeviceArray) -> Any:
    """Calls a kernel for one item on each in turn, and stacks the outputs that are wanted."""
    shape, item = item_step(step)
    pairs = zip(step.outputs, step.wanted, strict=True)
    outputs = [device.empty(x.shape, x.dtype) if wanted else None for x, wanted in pairs]
    for index in np.ndindex(shape):
        device.checkpoint()
        found = kernel(device, item, *[x if x is None else x[*index, ...] for x in inputs])
        for out, each in zip(outputs, found if len(outputs) > 1 else [found], strict=True):
            if out is not None:
                device.assign(out[*index, ...], each)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]
