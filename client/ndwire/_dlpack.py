"""Reads DLPack tensors, including bfloat16 ones, which NumPy refuses."""

import ctypes
from typing import Any

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import BFLOAT16
from ndwire.wire.capsules import open_capsule
from ndwire.wire.tensors import Array

_CPU, _PINNED_CPU = 1, 3
_UINT, _BFLOAT = 1, 4


class _TensorHead(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _VersionedHead(ctypes.Structure):
    """The start of `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHead),
    )


def _dltensor(capsule: object) -> _TensorHead:
    name, address = open_capsule(capsule)
    if name == b"dltensor":
        return _TensorHead.from_address(address)
    tensor: _TensorHead = _VersionedHead.from_address(address).tensor
    return tensor


class _Relabelled:
    """Wraps a DLPack exporter, and relabels bfloat16 as uint16 so that NumPy accepts it.

    Each export has its own `DLTensor`, so the change does not affect the original tensor.
    """

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.was_bfloat16 = False

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        tensor = _dltensor(capsule)
        if tensor.code == _BFLOAT:
            tensor.code = _UINT
            self.was_bfloat16 = True
        return capsule


def from_dlpack(exporter: Any) -> Array:
    """Views a dense DLPack tensor in CPU memory as a NumPy array."""
    if exporter.__dlpack_device__()[0] not in (_CPU, _PINNED_CPU):
        raise error("BAD_TENSOR", "the tensor is not in CPU memory; move it there first")
    if "sparse" in str(getattr(exporter, "layout", "")):
        raise error("BAD_TENSOR", "the tensor is sparse; use its .to_dense()")
    # PyTorch exports a lazily negated view, such as `z.conj().imag`, without its sign.
    relabelled = _Relabelled(
        exporter.resolve_neg() if hasattr(exporter, "resolve_neg") else exporter
    )
    array = np.from_dlpack(relabelled)
    return array.view(BFLOAT16) if relabelled.was_bfloat16 else array
