"""The client."""

import os
from collections import namedtuple
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, Self

from ndwire._arguments import Operand, bind, to_operand
from ndwire._exchange import Arrays, Call, perform
from ndwire._info import ServerInfo, Stats, read_info
from ndwire._transport import Deadline, Transport
from ndwire.errors import quote
from ndwire.graph.request import check_names
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.spec import invalid
from ndwire.v1 import server_pb2
from ndwire.wire.address import DEFAULT_ADDRESS, split_address
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array

DEFAULT_TIMEOUT = 30.0

# Memory of large results that the caller has dropped, kept for the next ones.
_SPARE_BYTES = 256 << 20


def _names(value: str | Sequence[str], argument: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str) and name.isascii() for name in names
    ):
        raise invalid(f"{argument} must be a name or a list of names, not {quote(value)}")
    if not names or len(set(names)) < len(names):
        raise invalid(f"{argument} must give at least one name, each once, not {quote(value)}")
    return tuple(names)


def _device(device: str | None) -> str:
    if device is not None and not (isinstance(device, str) and device.isascii()):
        raise invalid(f'device must be a name such as "cpu" or "cuda:0", not {quote(device)}')
    return device or ""


@cache
def _outputs_type(names: tuple[str, ...]) -> Any:
    """A named tuple that can be pickled, although its class is made on demand."""
    members = {"__slots__": (), "__reduce__": lambda self: (_outputs, (names, tuple(self)))}
    return type("Outputs", (namedtuple("Outputs", names),), members)


def _outputs(names: tuple[str, ...], arrays: tuple[Array, ...]) -> Any:
    return _outputs_type(names)(*arrays)


def _present(inputs: Mapping[str, Operand | None]) -> dict[str, Operand]:
    return {name: operand for name, operand in inputs.items() if operand}


class Client:
    """A connection to a server, from `connect` or `local`. Threads may share it."""

    def __init__(self, address: str, timeout: float, cleanup: ExitStack | None = None) -> None:
        split_address(address)
        self._transport = Transport(address, timeout)
        self._pool = BufferPool(_SPARE_BYTES)
        self._cleanup = cleanup or ExitStack()

    @property
    def address(self) -> str:
        return self._transport.address

    def call(
        self,
        op: str,
        /,
        *inputs: Any,
        outputs: str | Sequence[str] | None = None,
        device: str | None = None,
        timeout: float | None = None,
        **named: Any,
    ) -> Any:
        """Runs one op on the server, and returns its results as writable NumPy arrays.

        Inputs go by position or by name, and attributes by name. `outputs` picks what to compute:
        one name gives an array, and a list gives a named tuple, as does an op with several
        outputs. `device` pins the work. `timeout` is a deadline for the whole call, in seconds.
        """
        deadline = Deadline(timeout)
        record = find_op(op)
        given, attrs = bind(record, inputs, named)
        names = record.output_names if outputs is None else _names(outputs, "outputs")
        call = Call(record, _present(given), attrs, names, {}, (), _device(device))
        results = self._perform(call, deadline)
        if isinstance(outputs, str) or (outputs is None and len(names) == 1):
            return results[names[0]]
        return _outputs(names, tuple(results[name] for name in names))

    def vjp(
        self,
        op: str,
        /,
        *inputs: Any,
        cotangent: Any,
        wrt: str | Sequence[str] | None = None,
        device: str | None = None,
        timeout: float | None = None,
        **named: Any,
    ) -> tuple[Array | None, ...]:
        """The vector-Jacobian product for each input given, in the op's order.

        `cotangent` is the first output's, or a dict by output name. An entry is None for an input
        that has no gradient, or that `wrt` leaves out.
        """
        deadline = Deadline(timeout)
        record = find_op(op)
        given, attrs = bind(record, inputs, named)
        present = _present(given)
        asked = tuple(present) if wrt is None else _names(wrt, "wrt")
        check_names(record, "input", asked, present)
        if not isinstance(cotangent, Mapping):
            cotangent = {record.output_names[0]: cotangent}
        cotangents = {
            name: to_operand(cotangent[name], f"{op}: the cotangent of {quote(name)}")
            for name in _names(list(cotangent), "cotangent")
        }
        check_names(record, "output", list(cotangents), record.output_names)
        flows = any(port.name in cotangents and not port.constant for port in record.outputs)
        wanted = [
            port.name
            for port in record.inputs
            if flows and port.vjp and port.name in asked
            if is_inexact(present[port.name].spec.dtype)
        ]
        if wanted:
            call = Call(record, present, attrs, (), cotangents, wanted, _device(device))
            gradients = self._perform(call, deadline)
        else:
            Call(record, present, attrs, (), {}, (), _device(device)).check()
            gradients = {}
        return tuple(gradients.get(name) for name in given)

    def info(self) -> ServerInfo:
        """The server's versions, workers and limits."""
        request = server_pb2.GetServerInfoRequest()
        reply = server_pb2.GetServerInfoResponse
        return read_info(self._transport.unary("GetServerInfo", request, reply, Deadline()))

    def stats(self) -> Stats:
        """This client's traffic so far."""
        return self._transport.stats()

    def close(self) -> None:
        """Cancels the calls under way. It also stops the server of a `local` client."""
        self._transport.close()
        self._pool.capacity = 0
        self._pool.trim()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ndwire.Client of {self.address}>"

    def _perform(self, call: Call, deadline: Deadline) -> Arrays:
        return perform(call, self._transport, self._pool, deadline)


def connect(address: str | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> Client:
    """A client of the server at HOST:PORT. Nothing is sent until it is used.

    The address defaults to `NDWIRE_ADDRESS`, and then to 127.0.0.1:50051. `timeout` is the most
    seconds to wait without a sign of life from the server, so a long op or transfer does not trip
    it.
    """
    return Client(address or os.environ.get("NDWIRE_ADDRESS") or DEFAULT_ADDRESS, timeout)
