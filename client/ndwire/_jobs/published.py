"""Maps a published function over a job's items."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ndwire._arrays.connection import Connection
from ndwire._functions.binding import Options, convert
from ndwire._functions.functions import Functions
from ndwire._functions.published import Function
from ndwire._outputs import named_outputs
from ndwire.errors import Error, InvalidArgument, NotFound, error, quote, unknown
from ndwire.ops import find_op
from ndwire.ops.spec import invalid


def find_function(connection: Connection, name: str) -> Function | None:
    """Finds the published function that a job's name means, or gives None for an op's name."""
    try:
        find_op(name)
    except InvalidArgument as no_op:
        try:
            return Functions(connection).get(name)
        except NotFound:
            raise error("UNKNOWN_OP", f"{no_op} (nor is it a published function)") from None
        except Error as cause:
            # The server is too old to have functions, or none could have that name.
            if type(cause) in (Error, InvalidArgument):
                raise no_op from None
            raise
    return None


class Mapped:
    """A published function as a job calls it, in the version that was current at the start.

    An item of a batched function may be one row, and its results then have no first axis either.
    """

    def __init__(
        self, function: Function, outputs: str | Sequence[str] | None, given: Mapping[str, Any]
    ) -> None:
        self._function, self._outputs = function._pinned(), outputs
        info = self._function.info
        self.__name__ = f"{info.name} {info.version} {outputs!r}"
        self._ports = {port.name: port for port in info.inputs}
        self.shared: dict[str, Any] = {}
        """The inputs that every item uses. A string names a stored tensor."""
        for name, x in given.items():
            if name not in self._ports:
                raise invalid(f"{info.name}: {unknown('input', name, self._ports)}")
            if x is not None:
                self.shared[name] = x if isinstance(x, str) else convert(self._ports[name], x)
        self._free = [port for port in info.inputs if port.name not in self.shared]
        self._function._binder.choose_outputs(outputs)

    def convert_items(
        self, items: Iterator[tuple[str, tuple[Any, ...]]]
    ) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Gives items' lists and numbers their inputs' dtypes. A bad item becomes its error."""
        for key, inputs in items:
            try:
                yield key, self._convert(inputs)
            except InvalidArgument as cause:
                yield key, (cause,)

    def _convert(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        names = [port.name for port in self._free]
        if len(inputs) == 1 and isinstance(named := inputs[0], Mapping):
            if stray := [name for name in named if name not in names]:
                raise invalid(unknown("input", str(stray[0]), names))
            if missing := [name for name in names[: len(named)] if name not in named]:
                raise invalid(f"the input {quote(missing[0])} is missing")
            inputs = tuple(named[name] for name in names[: len(named)])
        if len(inputs) > len(names):
            raise invalid(
                f"the item has {len(inputs)} inputs, but there is room for {quote(names)}"
            )
        pairs = zip(self._free, inputs, strict=False)
        return tuple(x if isinstance(x, Error | None) else convert(port, x) for port, x in pairs)

    def __call__(self, /, *item: Any, **shared: Any) -> Any:
        inputs = dict(zip((port.name for port in self._free), item, strict=False)) | shared
        is_row = self._function.info.batched and all(
            x.ndim + 1 == len(self._ports[name].shape or ()) for name, x in inputs.items()
        )
        if is_row:
            inputs = {name: x[None] for name, x in inputs.items()}
        result = self._function._call((), inputs, Options(self._outputs))
        if not is_row:
            return result
        if isinstance(result, tuple):
            return named_outputs(result._fields, tuple(x[0] for x in result))  # type: ignore[attr-defined]
        return result[0]
