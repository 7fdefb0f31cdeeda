"""The standard's inspection API."""

from typing import Any

from ndwire._arrays.device import ClientDevice
from ndwire._arrays.operands import session_for
from ndwire.array_api._dispatch import DeviceLike
from ndwire.array_api._dtypes import isdtype
from ndwire.ops.dtypes import COMPLEX128, DTYPES, FLOAT64, INT64, Dtype, is_half
from ndwire.ops.spec import MAX_RANK


class _Info:
    """What the namespace supports, as the standard's inspection methods report it."""

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> ClientDevice:
        """Returns the device of the client that a function with no remote operand would use."""
        return ClientDevice(session_for(()))

    def devices(self) -> tuple[ClientDevice, ...]:
        return (self.default_device(),)

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, Dtype]:
        return {
            "real floating": FLOAT64,
            "complex floating": COMPLEX128,
            "integral": INT64,
            "indexing": INT64,
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, Dtype]:
        """Returns the standard's dtypes by name, which leaves out float16 and bfloat16."""
        return {
            name: dtype
            for name, dtype in DTYPES.items()
            if not is_half(dtype) and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> _Info:
    """Returns an object that reports the namespace's capabilities, devices and dtypes."""
    return _Info()
