"""Lets `import ndwire.numpy.ma` give NumPy's own module, wherever we have none of that name."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_PREFIX = "ndwire.numpy."


class _AliasImporter(Loader):
    """Finds and loads NumPy's submodules under our names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or "._" in name:
            return None
        if sys.modules[name.rpartition(".")[0]].__name__.startswith("ndwire."):
            others = (finder for finder in sys.meta_path if finder is not self)
            if any(finder.find_spec(name, path, target) for finder in others):
                return None
        return ModuleSpec(name, self) if find_spec(name.removeprefix("ndwire.")) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.removeprefix("ndwire."))


# It goes first, or else the files in one of NumPy's packages would be loaded a second time.
sys.meta_path.insert(0, _AliasImporter())
