"""Finds where each of NumPy's public names runs in `ndwire.numpy`, and writes the page of them."""

import enum
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy

import ndwire.numpy
from ndwire.numpy._registry import CLIENT, SERVER

MODULES = ("", "linalg", "fft", "emath", "lib.stride_tricks", "random", "testing")
# The methods of these draw on the client.
GENERATORS = ("random.Generator", "random.RandomState")
RELEASE = ".".join(numpy.__version__.split(".")[:2])

INTRO = f"""\
# What runs where in `ndwire.numpy`

This page sorts the public names of NumPy {RELEASE} by where they run.

- **Server:** it computes on the server. A rare argument may make it a fallback, whose warning then
  says why.
- **Client:** it belongs in the program's process, as files, dtypes and random draws do. It takes
  remote arrays, uploads the arrays that it makes, and gives no warning.
- **Fallback:** it downloads its arguments, runs in local NumPy and uploads its results. It gives a
  `FallbackWarning`, or raises under `ndwire.strict()`.
- **NumPy's own:** it is the same class, constant or module as in NumPy. A class such as `matrix`
  downloads a remote array that it is given.
- **Missing:** remote arrays do not have it.

Arrays of strings, dates, records and objects are always local, and calls on them give no warning.
"""


class Place(enum.Enum):
    """Where a name runs."""

    SERVER = "Server"
    CLIENT = "Client"
    FALLBACK = "Fallback"
    NUMPY = "NumPy's own"
    MISSING = "Missing"


@dataclass(frozen=True)
class Entry:
    """One public name of a module or a class."""

    owner: str
    attribute: str
    original: Any
    place: Place

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.attribute}".lstrip(".")


def resolve(root: Any, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), root)


def public(names: Any) -> list[str]:
    return sorted({name for name in names if not name.startswith("_")})


def place_of(original: Any) -> Place:
    """Says where a member of a module runs."""
    if callable(original) or hasattr(type(original), "__getitem__"):
        for table, place in (SERVER, Place.SERVER), (CLIENT, Place.CLIENT):
            if any(original is key for key in table):
                return place
    is_function = callable(original) and not isinstance(original, type)
    return Place.FALLBACK if is_function else Place.NUMPY


def method_place(name: str) -> Place:
    """Says where an attribute of `ndarray` runs. Most methods call the function of their name."""
    if not hasattr(ndwire.numpy.ndarray, name):
        return Place.MISSING
    if name in ("dump", "dumps", "item", "tobytes", "tofile", "tolist"):
        return Place.CLIENT
    function = getattr(numpy, name, None)
    if callable(getattr(numpy.ndarray, name)) and function:
        return place_of(function)
    return Place.SERVER


def public_names() -> Iterator[Entry]:
    """Yields the functions, classes and constants of `MODULES`, and then the methods."""
    for path in MODULES:
        theirs, ours = resolve(numpy, path), resolve(ndwire.numpy, path)
        for name in public(getattr(theirs, "__all__", None) or vars(theirs)):
            original, counterpart = getattr(theirs, name), getattr(ours, name)
            if not inspect.ismodule(original) or counterpart is original:
                place = place_of(original)
                yield Entry(owner=path, attribute=name, original=original, place=place)
    for name in public(vars(numpy.ndarray)):
        original = getattr(numpy.ndarray, name)
        yield Entry(owner="ndarray", attribute=name, original=original, place=method_place(name))
    for name in ("accumulate", "at", "outer", "reduce", "reduceat"):
        original = getattr(numpy.ufunc, name)
        place = Place.SERVER if name == "outer" else place_of(original)
        yield Entry(owner="ufunc", attribute=name, original=original, place=place)
    for path in GENERATORS:
        theirs = resolve(numpy, path)
        for name in public(vars(theirs)):
            original = getattr(theirs, name)
            yield Entry(owner=path, attribute=name, original=original, place=place_of(theirs))


def coverage_page() -> str:
    """Writes a table for each module and class, with a row for each place."""
    owners: dict[str, dict[Place, list[str]]] = {}
    for entry in public_names():
        owners.setdefault(entry.owner, {}).setdefault(entry.place, []).append(entry.attribute)
    sections = [INTRO]
    for owner, places in owners.items():
        rows = "".join(
            f"| {place.value} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |\n"
            for place in Place
            if (names := places.get(place))
        )
        title = f"numpy.{owner}".rstrip(".")
        sections.append(f"## `{title}`\n\n| Place | Count | Names |\n|---|---:|---|\n{rows}")
    return "\n".join(sections)
