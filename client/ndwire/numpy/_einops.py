"""Gives einops a backend for our arrays, since it refuses a type that it does not know.

This never imports einops. It acts when the program does, whether before or after importing us.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from ndwire.numpy._operators import Operators

_BACKENDS = "einops._backends"


def _add_backend(backends: ModuleType) -> None:
    """Subclasses the backend for NumPy, whose functions hand our arrays back to us."""
    if base := getattr(backends, "NumpyBackend", None):
        members = {
            "framework_name": "ndwire.numpy",
            "is_appropriate_type": lambda self, tensor: isinstance(tensor, Operators),
        }
        # einops finds it among the subclasses, which are held only weakly.
        vars(backends)["NdwireBackend"] = type("NdwireBackend", (base,), members)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_backend(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _BACKENDS else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


if _BACKENDS in sys.modules:
    _add_backend(sys.modules[_BACKENDS])
else:
    sys.meta_path.insert(0, _Finder())
