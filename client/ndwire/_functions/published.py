"""`Function`, through which a published function is called."""

from collections.abc import Mapping, Sequence
from typing import Any

from ndwire._arrays.array import result_maker
from ndwire._arrays.connection import Connection
from ndwire._arrays.operands import session_for
from ndwire._deadline import Deadline
from ndwire._functions import calling
from ndwire._functions.binding import Binder, Bound, Options
from ndwire._functions.expanding import Expander
from ndwire._functions.info import FunctionInfo, read_function
from ndwire.errors import InvalidArgument, NotFound, printable
from ndwire.v1 import function_pb2


def describe(connection: Connection, name: str, version: int, deadline: Deadline) -> FunctionInfo:
    """Asks the server about a version of a function, or about the newest for 0."""
    request = function_pb2.GetFunctionRequest(name=name, version=version)
    reply = function_pb2.GetFunctionResponse
    return read_function(
        connection.transport.unary("GetFunction", request, reply, deadline).function
    )


class Function:
    """A published function, from `Functions.get` or `Functions.publish`. Call it to run it.

    Inputs go by position or by name. Local ones give NumPy arrays, and if any is a remote array
    the results are too. Several outputs are a named tuple. An array must have its input's dtype,
    and Python numbers and lists are converted to it.

    A call also takes `outputs`, `device` and `timeout` as `Client.call` does, unless an input has
    that name.

    Example:
        halve = client.functions.publish("halve", lambda x: x / 2, example=(np.zeros(2),))
        assert halve([2, 4]).tolist() == [1, 2]
        slope = ndwire.grad(lambda x: halve(x).sum())(client.put(np.ones(2)))
        assert slope.tolist() == [0.5, 0.5]
        client.functions.delete("halve")
    """

    def __init__(self, connection: Connection, info: FunctionInfo, is_pinned: bool) -> None:
        self._connection = connection
        self._binder = Binder(info)
        self._pin = info.version if is_pinned else 0
        self._expander: Expander | None = None
        self.__name__ = info.name

    @property
    def name(self) -> str:
        """The name that it was found by."""
        return self.info.name

    @property
    def version(self) -> int:
        """The number of the version that it last found or called."""
        return self.info.version

    @property
    def info(self) -> FunctionInfo:
        """That version's `FunctionInfo`."""
        return self._binder.info

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return self._call(inputs, named, None)

    def _call(
        self, inputs: Sequence[Any], named: Mapping[str, Any], options: Options | None
    ) -> Any:
        """Runs it. The arguments are bound again whenever the signature turns out to be old."""
        binder = self._binder
        while True:
            try:
                bound = binder.bind(inputs, named, options)
                deadline = Deadline(bound.timeout)
                if bound.is_remote:
                    latest = binder if self._pin else self._follow(0, deadline)
                    if latest.agrees_with(binder):
                        return self._record(latest.info, bound, deadline)
                else:
                    transfers, info = self._connection.transfers, binder.info
                    ran, arrays = calling.call(transfers, info.name, self._pin, bound, deadline)
                    latest = binder if ran == info.version else self._follow(ran, deadline)
                    if latest is binder or (
                        latest.info.version == ran and latest.agrees_with(binder)
                    ):
                        return bound.pack(tuple(map(arrays.__getitem__, bound.outputs)))
            except InvalidArgument:
                if self._pin or (latest := self._follow(0, Deadline())).agrees_with(binder):
                    raise
            binder = latest

    def _follow(self, version: int, deadline: Deadline) -> Binder:
        """Moves to a version, or to the newest if that is 0 or has been deleted."""
        try:
            info = describe(self._connection, self.name, version, deadline)
        except NotFound:
            if version:
                return self._follow(0, deadline)
            # Its tensors are of no more use, and if it was shared, their handles have ended.
            self._expander = None
            raise
        self._binder = binder = Binder(info)
        return binder

    def _record(self, info: FunctionInfo, bound: Bound, deadline: Deadline) -> Any:
        arrays = list(bound.inputs.values())
        session, expander = session_for(arrays), self._expander
        if not (expander and expander.session is session and expander.info.version == info.version):
            expander = self._expander = Expander(self._connection.transport, session, info)
        return bound.pack(tuple(map(result_maker(arrays), expander.apply(bound, deadline))))

    def _pinned(self) -> "Function":
        """Returns a function that keeps to the version that a call would run now."""
        if self._pin:
            return self
        info = describe(self._connection, self.name, 0, Deadline())
        return Function(self._connection, info, is_pinned=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self._connection, self.info, bool(self._pin))

    def __deepcopy__(self, memo: object) -> "Function":
        return self

    def __repr__(self) -> str:
        info = self.info
        notes = (
            f"version {info.version}" + " (newest)" * (not self._pin) + ", batched" * info.batched
        )
        return f"<ndwire.Function {printable(info.name)}{info.signature}, {notes}>"
