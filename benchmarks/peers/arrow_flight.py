"""Arrow Flight: an action for a small array, and an exchange of record batches for a large one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

from peers import Floats, Negate, announce, child, own_pem
from routes import DIRECT, Route

_SCHEMA = pa.schema([("x", pa.float32())])
_BATCH = 1 << 18


def _batch(x: Floats) -> Any:
    return pa.record_batch([pa.array(x)], schema=_SCHEMA)


class _Server(flight.FlightServerBase):
    def do_action(self, context: Any, action: Any) -> list[bytes]:
        return [np.negative(np.frombuffer(action.body, np.float32)).tobytes()]

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        writer.begin(_SCHEMA)
        for chunk in reader:
            writer.write_batch(_batch(np.negative(chunk.data[0].to_numpy())))


def _exchange(client: Any, sender: ThreadPoolExecutor, x: Floats) -> Floats:
    writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b"negate"))

    def send() -> None:
        writer.begin(_SCHEMA)
        for start in range(0, len(x), _BATCH):
            writer.write_batch(_batch(x[start : start + _BATCH]))
        writer.done_writing()

    with writer:
        sending, out = sender.submit(send), np.empty_like(x)
        for index, chunk in enumerate(reader):
            out[index * _BATCH : (index + 1) * _BATCH] = chunk.data[0].to_numpy()
        sending.result()
    return out


@contextmanager
def negation(route: Route = DIRECT) -> Iterator[Negate]:
    options: dict[str, Any] = {"generic_options": [("grpc.enable_http_proxy", 0)]}
    if route.ca:
        options["tls_root_certs"] = route.ca.read_bytes()
    scheme = "grpc+tls" if route.ca else "grpc"
    with (
        child(__name__, route) as port,
        flight.connect(f"{scheme}://127.0.0.1:{port}", **options) as client,
        ThreadPoolExecutor(1) as sender,
    ):

        def negate(x: Floats) -> Floats:
            if len(x) > _BATCH:
                return _exchange(client, sender, x)
            (result,) = client.do_action(("negate", x.tobytes()))
            return np.frombuffer(result.body, np.float32)

        yield negate


def _serve() -> None:
    pem = own_pem()
    pairs = [(pem.read_bytes(), pem.read_bytes())] if pem else None
    with _Server(f"grpc{'+tls' if pem else ''}://127.0.0.1:0", tls_certificates=pairs) as server:
        announce(server.port)


if __name__ == "__main__":
    _serve()
