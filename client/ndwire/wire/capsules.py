"""The C pointers that libraries hand over in capsules."""

import ctypes

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[bytes, int]:
    """Returns a `PyCapsule`'s name, and the address that it holds."""
    name = _name(capsule)
    return name, _pointer(capsule, name)
