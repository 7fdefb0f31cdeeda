"""`Client` and `connect`, where every use of the SDK starts."""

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
from ndwire._arrays.operands import ValueHolder
from ndwire._deadline import Deadline
from ndwire._exchange import Call, perform, to_operands, with_spec
from ndwire._functions.functions import Functions
from ndwire._info import ServerInfo, Stats, read_info
from ndwire._jobs.jobs import Jobs
from ndwire._outputs import pack_outputs
from ndwire._profile.profile import Profile
from ndwire._store.files import MountedFiles
from ndwire._store.tensors import Tensors
from ndwire._transport.credentials import TLS, credentials
from ndwire._transport.transport import DEFAULT_TIMEOUT, Transport
from ndwire.errors import quote
from ndwire.graph.function import check_names
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.spec import invalid
from ndwire.v1 import server_pb2
from ndwire.wire.address import DEFAULT_ADDRESS
from ndwire.wire.tensors import Array


def _local(argument: Any) -> Any:
    """Downloads a remote array, and returns any other argument as it is."""
    # `to_operand` would read it through DLPack, but NumPy cannot export bfloat16 that way.
    return np.asarray(argument) if isinstance(argument, ValueHolder) else argument


class Client:
    """A connection to a server, made by `connect` or `local`.

    Threads may share a client. In a `with` block it is the default for functions that have no
    remote operand, such as `xp.zeros`, and it is closed at the end of the block.

    A client can be pickled, to send it to another process. The copy has the same settings,
    including the token, and a connection and arrays of its own.
    """

    def __init__(self, transport: Transport, cleanup: ExitStack | None = None) -> None:
        self._connection = Connection(transport)
        self._transport = transport
        self._cleanup = cleanup or ExitStack()
        self.tensors = Tensors(self._connection)
        """The server's named tensors, as a `Tensors`."""
        self.functions = Functions(self._connection)
        """The server's published functions, as a `Functions`."""
        self.files = MountedFiles(self._connection)
        """The tensors in the files of the server's mounts, as a `MountedFiles`."""
        self.jobs = Jobs(self._connection)
        """The server's batch jobs, as a `Jobs`."""
        self.admin = Admin(transport)
        """What an admin token may do, as an `Admin`."""

    @property
    def address(self) -> str:
        """The server's address."""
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
        """Runs one op on the server, and returns its results as NumPy arrays.

        An op with one output gives an array, and one with several gives a named tuple. The arrays
        are writable.

        Args:
            op: The op's name, as `ndwire ops` lists it.
            inputs: The op's inputs, in order: NumPy arrays, remote arrays, lists, Python numbers or
                DLPack tensors.
            outputs: The outputs to compute. One name gives an array, and a list gives a named
                tuple.
            device: Where to run it, such as "cpu" or "cuda:0". By default the server chooses.
            timeout: A deadline for the whole call, in seconds. By default there is none.
            named: The op's attributes, and any inputs by name. None leaves one unset.

        Example:
            a = np.array([[1.0, 2.0], [3.0, 4.0]])
            gram = client.call("matmul", a, a, transpose_y=True)
            assert gram.tolist() == [[5, 11], [11, 25]]
            sigma = client.call("spectral_norm", a, power_iters=30, outputs="sigma")
            assert np.isclose(sigma, np.linalg.norm(a, 2))

        Arguments that break the op's contract raise `InvalidArgument`. A timeout or Ctrl-C also
        stops the work on the server.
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
        """Computes the vector-Jacobian product of one op: the gradients for its inputs.

        Returns a tuple with a NumPy array for each input that was given, in the op's order. The
        other arguments are those of `call`.

        Args:
            cotangent: The gradient of some loss for the op's first output, in that output's shape.
                For other outputs, give a dict by output name.
            wrt: The names of the inputs to differentiate for. By default, all of them.

        Example:
            x, y = np.array([1.0, 2.0]), np.array([3.0, 4.0])
            dx, dy = client.vjp("multiply", x, y, cotangent=np.ones(2))
            assert dx.tolist() == [3, 4] and dy.tolist() == [1, 2]

        An entry is None if its input has no gradient, as with integers, or if `wrt` leaves it out.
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
        call = Call(
            op=record,
            operands=operands | cotangents if wanted else operands,
            attrs=attrs,
            outputs=(),
            wrt=wanted,
            device=device_name(device),
        )
        if wanted:
            gradients = perform(call, self._connection.transfers, deadline)
        else:
            call.check()
            gradients = {}
        return tuple(gradients.get(name) for name in given)

    def put(self, array: Any, device: str | None = None) -> RemoteArray:
        """Copies an array to the server, and returns it as a `RemoteArray`.

        Args:
            array: Anything that `call` takes as an input. It may be changed once this returns.
            device: A worker to move the copy to, such as "cuda:0". Later work on it tends to run
                there.

        Example:
            x = client.put(np.arange(3.0))
            assert (x * 2).tolist() == [0, 2, 4]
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
        """Waits for remote arrays, and returns them as NumPy arrays.

        One array gives an array, and several give a tuple. Small ones share one round trip.

        Example:
            x = client.put(np.arange(3.0))
            total, largest = client.get(x.sum(), x.max())
            assert (total, largest) == (3, 2)

        After `timeout` seconds it cancels the work that it waits for, and raises
        `DeadlineExceeded`.
        """
        for array in arrays:
            if not isinstance(array, ValueHolder):
                raise invalid(f"get takes remote arrays, not {quote(array)}")
        values = [array._value for array in arrays]
        results = recording.read(values, Deadline(timeout)) if values else []
        return results[0] if len(results) == 1 else tuple(results)

    def info(self) -> ServerInfo:
        """Asks for the server's versions, workers and limits, and returns a `ServerInfo`."""
        request = server_pb2.GetServerInfoRequest()
        reply = server_pb2.GetServerInfoResponse
        return read_info(self._transport.unary("GetServerInfo", request, reply, Deadline()))

    def stats(self) -> Stats:
        """Returns this client's round trips and bytes so far, as a `Stats`."""
        return self._transport.traffic.stats()

    def profile(self) -> Profile:
        """Returns a `Profile`, which measures this client's work during a `with` block.

        Example:
            x = client.put(np.ones((200, 200)))
            with client.profile() as profile:
                total = float((x @ x).sum())
            print(profile)
        """
        return Profile(self._connection)

    def close(self) -> None:
        """Disconnects, cancels the calls under way, and frees this client's remote arrays.

        It also stops the server of a `local` client.
        """
        self._connection.close()
        self._cleanup.close()

    def __enter__(self) -> Self:
        push_default(self._connection)
        return self

    def __exit__(self, *failure: object) -> None:
        pop_default(self._connection)
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the settings, including the token. The copy makes its own connection."""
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
    """Returns a `Client` of a running server. Nothing is sent until the client is used.

    Args:
        address: `HOST:PORT` or `unix:PATH`. It defaults to `NDWIRE_ADDRESS`, and then to
            `127.0.0.1:50051`.
        token: The token to authenticate with. It defaults to `NDWIRE_TOKEN`.
        tls: True for a server with a publicly trusted certificate, or a `TLS` to name files. By
            default, TLS is used if a variable such as `NDWIRE_TLS_CA` names a file.
        insecure: Allows the token to leave this machine without TLS, which is otherwise refused.
        timeout: The most seconds to wait without a sign of life from the server. It does not limit
            how long an op or a transfer may take.
        shared_memory: Whether large tensors may pass through shared memory, if the server is on
            this machine.

    Example:
        with ndwire.connect(timeout=10) as other:
            assert other.call("add", 1, 2) == 3
    """
    address = address or os.environ.get("NDWIRE_ADDRESS") or DEFAULT_ADDRESS
    return Client(
        Transport(
            address,
            timeout=timeout,
            shared_memory=shared_memory,
            credentials=credentials(address, token=token, tls=tls, insecure=insecure),
        )
    )
