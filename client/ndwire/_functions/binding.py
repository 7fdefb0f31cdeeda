"""Matches a caller's arguments to a published function's inputs, and checks them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndwire._arguments import device_name, to_operand
from ndwire._arrays.operands import ValueHolder
from ndwire._functions.info import FunctionInfo, PortInfo
from ndwire._outputs import pack_outputs
from ndwire.errors import Error, quote, unknown, within
from ndwire.ops.dtypes import Dtype, is_inexact, outranks
from ndwire.ops.spec import Shape, invalid
from ndwire.wire.tensors import Array, little_endian

_PYTHON = frozenset({bool, int, float, complex, list, tuple, range})


class Options(NamedTuple):
    """The arguments of a call that are not inputs."""

    outputs: str | Sequence[str] | None = None
    device: str | None = None
    timeout: float | None = None


class Bound(NamedTuple):
    """One call's checked arguments."""

    inputs: dict[str, Any]
    """By name. Each is a NumPy array of its input's dtype, or a remote array."""
    is_remote: bool
    outputs: tuple[str, ...]
    asked: object = None
    """The `outputs` argument, as it was given."""
    device: str = ""
    timeout: float | None = None

    def pack(self, arrays: tuple[Any, ...]) -> Any:
        """Returns the call's results as one array or a named tuple."""
        return pack_outputs(self.asked, self.outputs, arrays)


class Binder:
    """Binds the arguments of calls to one version of a function."""

    def __init__(self, info: FunctionInfo) -> None:
        self.info = info
        self._ports = {port.name: port for port in info.inputs}
        self._required = frozenset(port.name for port in info.inputs if not port.optional)
        self._outputs = tuple(port.name for port in info.outputs)
        self._options = [name for name in Options._fields if name not in self._ports]

    def agrees_with(self, other: "Binder") -> bool:
        """Says whether their versions have the same inputs and outputs."""
        mine, theirs = self.info, other.info
        return self is other or (mine.inputs, mine.outputs) == (theirs.inputs, theirs.outputs)

    def bind(
        self, positional: Sequence[Any], named: Mapping[str, Any], options: Options | None
    ) -> Bound:
        """Checks a call's arguments. Without `options`, they may be among the keywords."""
        try:
            return self._bind(positional, named, options)
        except Error as cause:
            raise within(self.info.name, cause) from None

    def _bind(
        self, positional: Sequence[Any], named: Mapping[str, Any], options: Options | None
    ) -> Bound:
        ports = self._ports
        given = dict(zip(ports, positional, strict=False))
        if len(positional) > len(ports):
            raise invalid(f"{len(positional)} inputs were given, but it takes {quote(list(ports))}")
        for name, argument in named.items():
            if name in given:
                raise invalid(f"the input {quote(name)} is given both by position and by name")
            if name in ports:
                given[name] = argument
            elif name in self._options:
                options = (options or Options())._replace(**{name: argument})
            else:
                raise invalid(unknown("input", name, ports))
        inputs, is_remote = {}, False
        for name, x in given.items():
            if x is None:
                continue
            port = ports[name]
            if type(x) is not np.ndarray or x.dtype != port.dtype:
                is_remote = is_remote or isinstance(x, ValueHolder)
                x = convert(port, x)
            if not _fits(x.shape, port.shape):
                raise self._mismatch(port, x)
            inputs[name] = x
        if not self._required.issubset(inputs):
            port = next(x for x in ports.values() if not x.optional and x.name not in inputs)
            raise invalid(f"the input {quote(port.name)} is missing; it is {port.form}")
        if not options:
            return Bound(inputs, is_remote, self._outputs)
        asked, device, timeout = options
        return Bound(
            inputs, is_remote, self.choose_outputs(asked), asked, device_name(device), timeout
        )

    def choose_outputs(self, asked: str | Sequence[str] | None) -> tuple[str, ...]:
        """Checks an `outputs` argument, and returns the names that it asks for."""
        names = self._outputs if asked is None else (asked,) if isinstance(asked, str) else asked
        if not isinstance(names, list | tuple) or not names:
            raise invalid(f"outputs must be a name or a list of names, not {quote(asked)}")
        for name in names:
            if name not in self._outputs:
                raise invalid(unknown("output", str(name), self._outputs))
        if len(set(names)) < len(names):
            raise invalid(f"outputs must give each name once, not {quote(asked)}")
        return tuple(names)

    def _mismatch(self, port: PortInfo, x: Any) -> Error:
        is_row = self.info.batched and port.shape and _fits(x.shape, port.shape[1:])
        hint = "; a batched function takes a first axis of rows, as in x[None]" if is_row else ""
        return _wrong(port, x, hint)


def _wrong(port: PortInfo, x: Any, hint: str) -> Error:
    given = f"{x.dtype}{list(x.shape)}"
    return invalid(f"the input {quote(port.name)} must be {port.form}, not {given}{hint}")


def _fits(shape: Shape, pattern: tuple[int | str, ...] | None) -> bool:
    if pattern is None:
        return True
    if len(shape) != len(pattern):
        return False
    for size, wanted in zip(shape, pattern, strict=True):
        if size != wanted and type(wanted) is int:
            return False
    return True


def convert(port: PortInfo, argument: Any) -> Any:
    """Converts Python numbers and lists to the port's dtype, which an array must have already."""
    x, what = argument, f"the input {quote(port.name)}"
    if not isinstance(argument, ValueHolder):
        x = little_endian(to_operand(detached(argument), what).array)
        if type(argument) in _PYTHON:
            return _cast(x, port.dtype, what)
    elif argument._storage._value.like.weak and not outranks(x.dtype, port.dtype):
        # This stands for a Python number in a function that is being traced.
        return argument.astype(port.dtype)  # type: ignore[attr-defined]
    if x.dtype != port.dtype:
        raise _wrong(port, x, f"; convert it to {port.dtype}")
    return x


def _cast(numbers: Array, dtype: Dtype, what: str) -> Array:
    """Casts numbers, and raises if that would do more than round one."""
    if numbers.dtype.kind == "c" and dtype.kind != "c":
        raise invalid(f"{what} must be {dtype}, but has complex numbers")
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
    changed = np.isfinite(numbers) & ~np.isfinite(cast) if is_inexact(dtype) else cast != numbers
    if changed.any():
        raise invalid(f"{what} must be {dtype}, which cannot hold {numbers[changed][0]}")
    return cast


def detached(argument: Any) -> Any:
    """Takes a PyTorch tensor out of its autograd graph, without which it cannot be read."""
    return argument.detach() if getattr(argument, "requires_grad", False) is True else argument
