"""`ndarray.flags`."""

from typing import TYPE_CHECKING, Any

from ndwire.numpy._layout import column_major, is_contiguous

if TYPE_CHECKING:
    from ndwire.numpy._array import ndarray

_NAMES = ("C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA", "WRITEABLE", "ALIGNED", "WRITEBACKIFCOPY")
_ALIASES = {name[0]: name for name in _NAMES[:5]} | {"X": _NAMES[5]}


class flagsobj:
    """Describes the memory that NumPy would have for an array."""

    aligned, writebackifcopy = True, False

    def __init__(self, array: "ndarray") -> None:
        self._array = array
        self.c_contiguous = self.contiguous = is_contiguous(array.shape, array._strides)
        columns = column_major(array.ndim)
        self.f_contiguous = self.fortran = is_contiguous(array.shape, array._strides, columns)
        self.forc = self.c_contiguous or self.f_contiguous
        self.fnc = self.f_contiguous and not self.c_contiguous
        self.owndata = array.base is None

    @property
    def writeable(self) -> bool:
        return self._array._writeable

    @writeable.setter
    def writeable(self, value: Any) -> None:
        base = self._array.base
        if value and base is not None and not base._writeable:
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        self._array._writeable = bool(value)

    def __getitem__(self, name: str) -> bool:
        if not (name.isupper() and hasattr(self, flag := _ALIASES.get(name, name).lower())):
            raise KeyError("Unknown flag")
        return bool(getattr(self, flag))

    def __setitem__(self, name: str, value: Any) -> None:
        if _ALIASES.get(name, name) != "WRITEABLE":
            raise KeyError("Unknown flag")
        self.writeable = value

    def __repr__(self) -> str:
        return "".join(f"  {name} : {self[name]}\n" for name in _NAMES)
