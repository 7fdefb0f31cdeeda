"""Real servers, started as a user starts them, and ways to talk to them without the SDK."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

import ndwire
from ndwire.v1 import run_pb2, service_pb2_grpc, session_pb2, tensor_pb2
from support.launcher import Process

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")
"""Scripts that tests run as processes, such as servers with a fault put in."""
NDWIRE = "ndwire.cli"
SERVER_DEFAULTS = {
    "NDWIRE_DEVICES": "cpu",
    "NDWIRE_HTTP": "127.0.0.1:0",
    "NDWIRE_JIT": os.environ.get("TEST_JIT", "auto"),
    # Otherwise the machine's load would decide what is in a log.
    "NDWIRE_LOG_SLOW": "1d",
    # Tests keep workers busy with work that never ends.
    "NDWIRE_MAX_POWER_ITERS": str(2**63 - 1),
    "NDWIRE_MAX_WORK": f"{10**20}d",
}


def command(*arguments, env=None, cwd=None):
    if any(name.startswith(("PYTHON", "LC_")) for name in env or ()):
        # Only a new interpreter reads these.
        line, env = [sys.executable, "-m", NDWIRE, *map(str, arguments)], {**os.environ, **env}
        return subprocess.run(line, capture_output=True, text=True, env=env, cwd=cwd, timeout=60)
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        status = Process(NDWIRE, arguments, out, err, env, cwd).wait()
        return subprocess.CompletedProcess(arguments, status, out.read_text(), err.read_text())


def run_script(folder, text):
    """Runs Python in a process that has imported ndwire but no test, and returns its stderr."""
    (script := folder / "script.py").write_text(textwrap.dedent(text))
    status = Process(script, [], folder / "out", err := folder / "err").wait()
    assert status == 0, err.read_text()
    return err.read_text()


def fake_gpus(folder, count=1):
    """The environment in which a server finds the fake CuPy."""
    return {
        "PYTHONPATH": str(Path(__file__).with_name("fake_cupy")),
        "FAKE_CUPY_DEVICES": str(count),
        "FAKE_CUPY_CONTROL": str(folder),
    }


def all_on_gpu(config, folder, *flags, **env):
    """A server that does all its work on a fake GPU, or with `--gpu` on a real one."""
    env |= {} if config.getoption("--gpu") else fake_gpus(folder)
    return Server(folder, "--devices=cuda:0", *flags, env=env, program=SCRIPTS / "all_on_gpu.py")


def eventually(condition, seconds=15):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.02)


def iterations_for(server, seconds):
    """The `power_iters` that keep a small `spectral_norm` busy for at least about that long."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        server.client.call("spectral_norm", np.eye(2), power_iters=2000)
        times.append(time.perf_counter() - began)
    return int(2000 * seconds / min(times))


def tensor(array):
    array = np.asarray(array)
    dtype = f"DTYPE_{array.dtype.name.upper()}"
    return tensor_pb2.Tensor(dtype=dtype, shape=array.shape, data=array.tobytes())


def numpy_dtype(code):
    return np.dtype(tensor_pb2.Dtype.Name(code).removeprefix("DTYPE_").lower())


def array(result):
    message = result.tensor
    return np.frombuffer(message.data, numpy_dtype(message.dtype)).reshape(message.shape)


def operand(value):
    if isinstance(value, tensor_pb2.Handle):
        return tensor_pb2.Operand(handle=value)
    return tensor_pb2.Operand(tensor=tensor(value))


@contextmanager
def fails(code, reason, match=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    info = ErrorInfo()
    assert caught.value.code().name == code, caught.value.details()
    assert rpc_status.from_call(caught.value).details[0].Unpack(info)
    assert (info.domain, info.reason) == ("ndwire", reason)
    assert match in caught.value.details()


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_unary_unary(self, go_on, details, request):
        return go_on(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_stream_unary = intercept_stream_stream = (
        intercept_unary_unary
    )


class Raw:
    """A client with nothing but the generated stub and gRPC's default limits."""

    def __init__(self, address, token=None, options=(), ca=None, pair=()):
        options = [("grpc.enable_http_proxy", 0), *options]
        if ca:
            credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (ca, *pair)))
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        if token:
            self.channel = grpc.intercept_channel(self.channel, _Bearer(token))
        self.stub = service_pb2_grpc.TensorServiceStub(self.channel)

    def request(self, kind, fields, inputs, cotangents):
        request = ParseDict(fields, kind())
        for name, value in (inputs or {}).items():
            request.inputs[name].CopyFrom(operand(value))
        for name, value in (cotangents or {}).items():
            request.gradient.cotangents[name].CopyFrom(operand(value))
        return request

    def call(self, op, values=None, cotangents=None, **fields):
        fields["op"] = op
        return self.stub.Call(self.request(run_pb2.CallRequest, fields, values, cotangents))

    def run(self, nodes, values=None, cotangents=None, **fields):
        """Each node is (op, inputs, outputs) or (op, inputs, outputs, attributes)."""
        keys = ("op", "inputs", "outputs", "attributes")
        fields["graph"] = {"nodes": [dict(zip(keys, node, strict=False)) for node in nodes]}
        return self.stub.Run(self.request(run_pb2.RunRequest, fields, values, cotangents))

    def open(self, lease=0):
        return self.stub.OpenSession(session_pb2.OpenSessionRequest(lease_seconds=lease)).session_id

    def close(self, session):
        self.stub.CloseSession(session_pb2.CloseSessionRequest(session_id=session))

    def header(self, session, dtype, shape):
        spec = {"dtype": f"DTYPE_{np.dtype(dtype).name.upper()}", "shape": shape}
        return session_pb2.UploadRequest(header={"session_id": session, "spec": spec})

    def upload(self, session, value, chunk=1 << 20):
        data = value.tobytes()
        messages = [self.header(session, value.dtype, value.shape)] + [
            session_pb2.UploadRequest(chunk=data[i : i + chunk]) for i in range(0, len(data), chunk)
        ]
        return self.stub.Upload(iter(messages)).handle

    def download(self, handle):
        first, *rest = self.stub.Download(session_pb2.DownloadRequest(handle=handle))
        data = b"".join(message.chunk for message in rest)
        return np.frombuffer(data, numpy_dtype(first.spec.dtype)).reshape(first.spec.shape)


class Server:
    def __init__(
        self,
        folder,
        *flags,
        env=None,
        listen="127.0.0.1:0",
        data=None,
        program=NDWIRE,
        token=None,
        ca=None,
    ):
        self.data = data or folder / f"data-{time.monotonic_ns()}"
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        out = self._log.with_suffix(".out")
        arguments = ["serve", f"--listen={listen}", f"--data-dir={self.data}", *flags]
        self.env = env = {**SERVER_DEFAULTS, **(env or {})}
        self.process = Process(program, arguments, out, self._log, env)
        eventually(lambda: "\n" in out.read_text() or self.process.poll() is not None, 90)
        line = out.read_text()
        assert line.startswith("ndwire is serving on "), self.log
        self.address = line.removeprefix("ndwire is serving on ").removesuffix("\n")
        self.client = ndwire.connect(self.address, token=token, tls=ca and ndwire.TLS(ca=ca))
        self.raw = Raw(self.address, token, ca=ca)

    @property
    def http(self):
        """The URL of its HTTP port."""
        return re.search(r"/healthz are at (https?://[\w.:]+)", self.log)[1]

    def get(self, path, **headers):
        """The status and text of a page."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(
                urllib.request.Request(self.http + path, None, headers), None, 30
            )
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    def metrics(self):
        """Each sample's value, by its name and then its labels' values."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {(s.name.removeprefix("ndwire_"), *s.labels.values()): s.value for s in samples}

    @property
    def log(self):
        return self._log.read_text()

    def worker(self, device="cpu"):
        return next(w for w in self.client.info().workers if w.device == device)

    def freeze(self):
        """Returns once every thread has stopped. Until then, one may still answer."""
        self.process.send_signal(signal.SIGSTOP)
        tasks = Path(f"/proc/{self.process.pid}/task")
        eventually(lambda: all("(stopped)" in path.read_text() for path in tasks.glob("*/status")))

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.client.close()
        self.raw.channel.close()
        self.process.kill()
        self.process.wait()
