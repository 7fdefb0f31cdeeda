"""The client."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self, overload

import numpy as np

from ndwire._admin import Admin
from ndwire._arguments import device_name, name_list, split_arguments, to_operand
from ndwire._arrays import recording
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection, pop_default, push_default
from ndwire._arrays.device import placed
from ndwire._deadline import Deadline
from ndwire._exchange import Call, perform, to_operands, with_spec
from ndwire._info import ServerInfo, Stats, read_info
from ndwire._jobs.jobs import Jobs
from ndwire._outputs import pack_outputs
from ndwire._store.tensors import Tensors
from ndwire._transport.credentials import TLS, credentials
from ndwire._transport.transport import DEFAULT_TIMEOUT, Transport
from ndwire.errors import quote
from ndwire.graph.request import check_names
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.spec import invalid
from ndwire.v1 import server_pb2
from ndwire.wire.address import DEFAULT_ADDRESS
from ndwire.wire.tensors import Array


def _local(argument: Any) -> Any:
    # DLPack, which comes first for other arrays, has no bfloat16 in NumPy.
    return np.asarray(argument) if isinstance(argument, RemoteArray) else argument


class Client:
    """A connection to a server, from `connect` or `local`. Threads may share it."""

    def __init__(self, transport: Transport, cleanup: ExitStack | None = None) -> None:
        self._connection = Connection(transport)
        self._transport = transport
        self._cleanup = cleanup or ExitStack()
        self.tensors = Tensors(self._connection)
        self.jobs = Jobs(self._connection)
        self.admin = Admin(transport)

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
        record, given, attrs = split_arguments(find_op(op), inputs, named)
        names = record.output_names if outputs is None else name_list(outputs, "outputs")
        operands = to_operands(record, "input", given, deadline)
        call = Call(record, operands, attrs, names, (), device_name(device))
        results = perform(call, self._connection.transfers, deadline)
        return pack_outputs(outputs, names, tuple(map(results.__getitem__, names)))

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
        record, given, attrs = split_arguments(find_op(op), inputs, named)
        operands = to_operands(record, "input", given, deadline)
        present = {name: x for (_, name), x in operands.items()}
        asked = dict.fromkeys(present if wrt is None else name_list(wrt, "wrt"))
        check_names(record, "input", asked, present)
        if not isinstance(cotangent, Mapping):
            cotangent = {record.output_names[0]: cotangent}
        check_names(record, "output", name_list(list(cotangent), "cotangent"), record.output_names)
        cotangents = to_operands(record, "cotangent", cotangent, deadline)
        if not cotangents:
            raise invalid(f"{op}: the cotangent is None")
        flows = any(("cotangent", x.name) in cotangents and not x.constant for x in record.outputs)
        wanted = tuple(
            port.name
            for port in record.inputs
            if flows and port.differentiable and port.name in asked
            if is_inexact(with_spec(present[port.name]).spec.dtype)
        )
        if wanted:
            call = Call(record, operands | cotangents, attrs, (), wanted, device_name(device))
            gradients = perform(call, self._connection.transfers, deadline)
        else:
            Call(record, operands, attrs, (), (), device_name(device)).check()
            gradients = {}
        return tuple(gradients.get(name) for name in given)

    def put(self, array: Any, device: str | None = None) -> RemoteArray:
        """Copies an array to the server. The original may be changed as soon as this returns.

        With `device`, the copy is moved there, and later work on it tends to follow.
        """
        deadline = Deadline()
        operand, worker = to_operand(_local(array), "put"), device_name(device)
        return RemoteArray(
            placed(self._connection.session(deadline).put(*operand, deadline), worker)
        )

    @overload
    def get(self, array: RemoteArray, /, *, timeout: float | None = None) -> Array: ...

    @overload
    def get(self, *arrays: RemoteArray, timeout: float | None = None) -> tuple[Array, ...]: ...

    def get(self, *arrays: RemoteArray, timeout: float | None = None) -> Array | tuple[Array, ...]:
        """Waits for remote arrays, and returns them as NumPy arrays: several as a tuple."""
        for array in arrays:
            if not isinstance(array, RemoteArray):
                raise invalid(f"get takes remote arrays, not {quote(array)}")
        values = [array._value for array in arrays]
        results = recording.read(values, Deadline(timeout)) if values else []
        return results[0] if len(results) == 1 else tuple(results)

    def info(self) -> ServerInfo:
        """The server's versions, workers and limits."""
        request = server_pb2.GetServerInfoRequest()
        reply = server_pb2.GetServerInfoResponse
        return read_info(self._transport.unary("GetServerInfo", request, reply, Deadline()))

    def stats(self) -> Stats:
        """This client's traffic so far."""
        return self._transport.traffic.stats()

    def close(self) -> None:
        """Cancels the calls under way. It also stops the server of a `local` client."""
        self._connection.close()
        self._cleanup.close()

    def __enter__(self) -> Self:
        push_default(self._connection)
        return self

    def __exit__(self, *failure: object) -> None:
        pop_default(self._connection)
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings, token included, and a connection and arrays of its own."""
        return Client, (self._transport,)

    def __repr__(self) -> str:
        return f"<ndwire.Client of {self.address}>"


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: bool | TLS | None = None,
    insecure: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    shared_memory: bool = True,
) -> Client:
    """A client of the server at HOST:PORT or unix:PATH. Nothing is sent until it is used.

    The address defaults to `NDWIRE_ADDRESS`, and then to 127.0.0.1:50051. `timeout` is the most
    seconds to wait without a sign of life from the server, so a long op or transfer does not trip
    it. `shared_memory=False` keeps all traffic on sockets, even with a server on this host.

    `token` defaults to `NDWIRE_TOKEN`. Without TLS it goes only to loopback, unless `insecure`.
    `tls` is True for a publicly trusted server, or a `TLS`. `NDWIRE_TLS_CA` turns it on too.
    """
    address = address or os.environ.get("NDWIRE_ADDRESS") or DEFAULT_ADDRESS
    return Client(
        Transport(address, timeout, shared_memory, credentials(address, token, tls, insecure))
    )
