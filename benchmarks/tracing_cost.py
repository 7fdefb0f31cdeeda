"""What tracing costs a small call, when it is off and when every call is traced.

The peer for "off" is a copy of today's source, from which each statement that tracing puts in a
small call's way has been cut. What stays is a `None` that is passed to three constructors.
"""

import ast
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from peers import small_calls
from timing import Elsewhere, Row, Target, compare, medians

_ROOT = Path(__file__).resolve().parents[1]
_SIDES = "client", "server"
_PATH_OF_A_CALL = (
    "client/ndwire/_transport/transport.py",
    "client/ndwire/_transport/lane_carrier.py",
    "server/ndwire_server/rpc/lane_context.py",
    "server/ndwire_server/rpc/context.py",
    "server/ndwire_server/base/requests.py",
)
_TRACING = re.compile(r"headers|HEADERS|TRACING|end_span")
# Two processes with the same code can differ by more than what is measured.
_FRESH_PAIRS = 7


class _Cutter(ast.NodeTransformer):
    """Cuts out each test for tracing, and the SDK's look for a span."""

    cuts = 0

    def visit(self, node: ast.AST) -> ast.AST:
        is_test = isinstance(node, ast.If) and _TRACING.search(ast.unparse(node.test))
        if is_test or (isinstance(node, ast.Assign) and "current_headers" in ast.unparse(node)):
            self.cuts += 1
            return ast.Pass()
        return self.generic_visit(node)


def _copy(folder: Path, without_tracing: bool) -> dict[str, str]:
    """Copies the source, and returns the environment in which that copy is imported."""
    for side in _SIDES:
        shutil.copytree(_ROOT / side, folder / side)
    for name in _PATH_OF_A_CALL if without_tracing else ():
        cutter, path = _Cutter(), folder / name
        path.write_text(ast.unparse(cutter.visit(ast.parse(path.read_text()))))
        assert cutter.cuts, f"{name} has no tracing in it any more"
    return {"PYTHONPATH": os.pathsep.join(str(folder / side) for side in _SIDES)}


@contextmanager
def _caller(variables: Mapping[str, str]) -> Iterator[Elsewhere]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command, pipe = [sys.executable, small_calls.__file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env={**env, **variables}) as process:

        def take_turn(repeat: int, pause: float) -> list[float]:
            assert process.stdin
            assert process.stdout
            process.stdin.write(b"%d\n" % repeat)
            process.stdin.flush()
            return [float(process.stdout.readline())]

        # This waits for it to start.
        take_turn(1, 0)
        yield Elsewhere(None, take_turn)


def _race(*environments: Mapping[str, str], rounds: int, repeat: int) -> list[float]:
    with ExitStack() as stack:
        return medians([stack.enter_context(_caller(env)) for env in environments], rounds, repeat)


def _off() -> Row:
    with tempfile.TemporaryDirectory() as folder:
        copies = _copy(Path(folder, "a"), False), _copy(Path(folder, "b"), True)
        pairs = [_race(*copies, rounds=150, repeat=50) for _ in range(_FRESH_PAIRS)]
    ours, peer = map(statistics.median, zip(*pairs, strict=True))
    peers = {"with tracing cut out of the source": peer}
    return compare("A small `call` with tracing off", ours, peers, Target(1 / 1.02))


def _on() -> Row:
    sizes: list[int] = []

    def export(request: bytes, context: grpc.ServicerContext) -> bytes:
        sizes.append(len(request))
        return b""

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(export)
    receiver = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, {"Export": handler})]
    )
    endpoint = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    every = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_grpc_proxy": "127.0.0.1"}
    try:
        # Each turn is long enough to take in several of the exporter's batches.
        on, off = _race(every, {}, rounds=9, repeat=2000)
    finally:
        receiver.stop(0).wait()
    assert sizes, "no span was sent"
    work = "A small `call` with every request traced"
    return compare(work, on, {"with tracing off": off}, Target(None))


def tracing() -> Iterator[Row]:
    yield _off()
    yield _on()
