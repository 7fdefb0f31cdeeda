"""Imports the optional packages that models need."""

from importlib import import_module
from typing import Any

from ndwire.errors import Unavailable

_REMEDIES = {"onnx": "install ndwire with its `onnx` extra"}


def require(package: str, purpose: str) -> Any:
    """Imports a package, or raises an error of one line that names it."""
    try:
        return import_module(package)
    except ImportError:
        remedy = _REMEDIES.get(package, f"pip install {package}")
        raise Unavailable(f"{purpose} needs the package {package}: {remedy}") from None
