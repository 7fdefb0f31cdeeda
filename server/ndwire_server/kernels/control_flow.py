"""The kernels of the ops that hold functions. The compiler has planned those, and runs them."""

from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels


def run_planned(device: Device, step: Step, *arrays: DeviceArray) -> DeviceArray:
    return step.attrs["planned"].run(device, step, *arrays)


KERNELS: Kernels = {"loop": run_planned, "cond": run_planned}
