"""The global and enclosing variables that a function reads, and whether they have been rebound."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from operator import call, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ndwire._arrays.array import RemoteArray, result_maker
from ndwire._arrays.values import Value
from ndwire._transforms.transforms import Transformed


class Bindings:
    """Watches the global and closure variables that functions read, to notice a rebinding.

    It starts from the functions and classes in `roots`, and follows the functions that they name.
    It follows globals only within a package, since users do not rebind a library's variables.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._readers: list[partial[Any]] = []
        self._seen: set[int] = set()
        pending = list(roots)
        while pending:
            pending += self._visit(pending.pop())
        self._values = list(map(call, self._readers))

    @property
    def values(self) -> list[Any]:
        """What the variables referred to at first."""
        return self._values

    def are_current(self) -> bool:
        """Returns whether every variable still refers to the object that it did at first."""
        return all(map(is_, map(call, self._readers), self._values))

    def reach(self, package: str) -> bool:
        """Says whether a variable holds a module of that package, or a function from one."""
        modules = (
            x.__name__ if type(x) is ModuleType else getattr(x, "__module__", "")
            for x in self._values
            if type(x) in (ModuleType, FunctionType) or type(x).__module__.startswith(package)
        )
        return any(str(module).startswith(package) for module in modules)

    def forget_rebound(self) -> None:
        """Stops watching variables that the traced function itself rebound, such as counters."""
        pairs = zip(self._readers, self._values, strict=True)
        kept = [(read, value) for read, value in pairs if read() is value]
        self._readers, self._values = [read for read, _ in kept], [value for _, value in kept]

    def _visit(self, item: Any) -> Iterator[Any]:
        """Watches a function's variables, and yields the objects to visit next."""
        if id(item) in self._seen:
            return
        self._seen.add(id(item))
        kind = type(item)
        if issubclass(kind, Transformed):
            yield item.f
        elif kind in (MethodType, staticmethod, classmethod):
            yield item.__func__
        elif kind is property:
            yield item.fget
        elif kind is partial:
            yield item.func
        elif issubclass(kind, type):
            yield from (member for base in item.__mro__[:-1] for member in vars(base).values())
        elif kind is FunctionType and _package(item) != "ndwire":
            for cell in item.__closure__ or ():
                self._readers.append(partial(_contents, cell))
                yield _contents(cell)
            for name in _global_names(item.__code__):
                if name in item.__globals__:
                    self._readers.append(partial(item.__globals__.get, name))
                    if _package(value := item.__globals__[name]) == _package(item):
                        yield value


def array_maker(f: Callable[..., Any], leaves: Iterable[Any]) -> Callable[[Value], Any]:
    """Chooses the type of array that f is given in place of a local one.

    It is that of `ndwire.numpy` if another argument is, or if f is written with that module.
    """
    make, numpy = result_maker(leaves), sys.modules.get("ndwire.numpy")
    if make is RemoteArray and numpy and Bindings([f]).reach(numpy.__name__):
        make = numpy.ndarray._result
    return make


def variables(function: FunctionType) -> list[Any]:
    """Returns the values of the closure and global variables that a function reads."""
    names = sorted(_global_names(function.__code__))
    return [*map(_contents, function.__closure__ or ()), *map(function.__globals__.get, names)]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _package(item: Any) -> str:
    """Returns the top-level package of a function or a class, or "" for any other object."""
    is_code = issubclass(type(item), FunctionType | type | Transformed)
    return str(item.__module__).partition(".")[0] if is_code else ""


@lru_cache(1024)
def _global_names(code: CodeType) -> frozenset[str]:
    """Returns the global names that the code, or code nested in it, reads."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*inner)
