"""The API reference has every public name, and cannot be written if one has no docstring."""

import re
from dataclasses import dataclass

import pytest

import api_reference
import ndwire
import ndwire.array_api as xp


def bare_function():
    pass


@dataclass
class BareClass:
    pass


class BareError(ndwire.Error):
    pass


@dataclass
class BareField:
    """A record."""

    size: int


class BareMethod:
    """A class."""

    async def run(self):
        pass


class BareProperty:
    """A class."""

    @property
    def size(self):
        return 0


class BareAttribute:
    """A class."""

    def __init__(self):
        self._private, self.size = 0, 0


class BareBase(BareMethod):
    """A class."""


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (bare_function, "Stats"),
        (BareClass, "Stats"),
        (BareError, "Stats"),
        (BareField, "BareField.size"),
        (BareMethod, "BareMethod.run"),
        (BareProperty, "BareProperty.size"),
        (BareAttribute, "BareAttribute.size"),
        (BareBase, "BareBase.run"),
    ],
)
def test_a_public_name_needs_a_docstring(monkeypatch, value, name):
    monkeypatch.setattr(api_reference, "PUBLIC", {"Stats": value, "Error": ndwire.Error})
    monkeypatch.setattr(api_reference, "SECTIONS", {"All": ["Stats", "Error"]})
    with pytest.raises(ValueError, match=f"{name} has no docstring"):
        api_reference.api_reference()


def test_a_function_of_the_array_api_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(xp.linalg.det, "__doc__", None)
    with pytest.raises(ValueError, match=r"linalg\.det has no docstring"):
        api_reference.api_reference()


def test_a_new_public_name_needs_a_section(monkeypatch):
    monkeypatch.setitem(api_reference.PUBLIC, "novel", ndwire.grad)
    with pytest.raises(ValueError, match="add novel to SECTIONS"):
        api_reference.api_reference()


def test_the_reference_has_every_public_name():
    page = api_reference.api_reference()
    for name in {*ndwire.__all__} - {"__version__", "aio"}:
        assert re.search(f"^(### {name}$|. `{name}` )", page, re.MULTILINE), name
    for kind in api_reference.PUBLIC.values():
        if isinstance(kind, type) and not issubclass(kind, Exception):
            listed = {each.name for each in api_reference.members(kind)}
            assert listed >= {name for name in dir(kind) if not name.startswith("_")}, kind
