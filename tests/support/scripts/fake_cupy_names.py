"""Prints each public name of the fake CuPy as JSON, with its parameters if it can be called."""

import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

FAKE = Path(__file__).parents[1] / "fake_cupy"
PACKAGES = tuple(each.name for each in pkgutil.iter_modules([FAKE]))


def is_public(name):
    return not name.startswith("_") or name.endswith("__")


def is_imported(value):
    """Whether a module has it from elsewhere, as it has `np` and `Path`."""
    if isinstance(value, ModuleType):
        return True
    made_in = getattr(value, "__module__", None) or "cupy"
    return callable(value) and not made_in.startswith(PACKAGES)


def walk(path, value):
    try:
        parameters = inspect.signature(value).parameters.values()
        yield path, [(p.name, p.kind.name, p.default is p.empty) for p in parameters]
    except (TypeError, ValueError):
        yield path, None
    if isinstance(value, ModuleType | SimpleNamespace | type) or inspect.isfunction(value):
        for name, member in vars(value).items():
            if name.startswith("__") and not (isinstance(value, type) and callable(member)):
                continue
            if isinstance(value, ModuleType) and is_imported(member):
                continue
            if is_public(name) and name != "__init__":
                yield from walk(f"{path}.{name}", member)


names = {}
for file in sorted(FAKE.rglob("*.py")):
    parts = [part for part in file.relative_to(FAKE).with_suffix("").parts if part != "__init__"]
    if all(map(is_public, parts)):
        names.update(walk(".".join(parts), import_module(".".join(parts))))
print(json.dumps(names))
