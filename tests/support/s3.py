"""A real S3 server, MinIO, on loopback, behind a proxy that can throttle, cut and stall requests.

Tests that use it need the `system` marker.

    with S3(folder) as s3:
        s3.store.put("weights/w.npy", content)
        server = Server(folder, f"--mount=data={s3.url('weights')}", env=s3.env)
        s3.throttles = 3
"""

import http.client
import os
import socket
import subprocess
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from obstore.store import S3Store

from support.programs import find
from support.servers import eventually

BUCKET, KEY, SECRET = "tensors", "dummy-key", "dummy-secret"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Slow down.</Message></Error>"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _pass_on(self):
        s3 = self.server.s3
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        s3.requests.append(Request(self.command, self.path, dict(self.headers)))
        if "range" in self.headers or not s3.stalls_only_ranges:
            s3.flowing.wait()
        if s3.is_down:
            self.close_connection = True
        elif s3.take("throttles"):
            self._answer(503, [("Content-Length", len(_SLOW_DOWN))], _SLOW_DOWN)
        else:
            with closing(http.client.HTTPConnection("127.0.0.1", s3.port, timeout=60)) as far:
                # The Host header goes on unchanged, since it is signed.
                far.request(self.command, self.path, body, dict(self.headers))
                reply = far.getresponse()
                content = reply.read()
            headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
            if reply.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(content)))
            if self.command == "GET" and len(content) > 1 and s3.take("drops"):
                content, self.close_connection = content[: len(content) // 2], True
            self._answer(reply.status, headers, content)

    def _answer(self, status, headers, content):
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _pass_on


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """Servers under test are killed in mid-request."""


class S3:
    def __init__(self, folder):
        self.flowing = threading.Event()
        """Requests stall while this is clear."""
        self._lock = threading.Lock()
        self.reset()
        home = folder / f"minio-{time.monotonic_ns()}"
        (home / "data" / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Otherwise it refuses a folder on the system's own disk.
            "MINIO_CI_CD": "1",
        }
        line = [find("minio"), "server", "--quiet", f"--address=127.0.0.1:{self.port}", "data"]
        with (home / "log").open("w") as log:
            self._process = subprocess.Popen(line, cwd=home, env=env, stdout=log, stderr=log)
        try:
            eventually(lambda: self._is_ready() or self._process.poll() is not None, 60)
            assert self._process.poll() is None, (home / "log").read_text()
        except BaseException:
            self._process.kill()
            raise
        self.store = S3Store(
            BUCKET,
            endpoint=f"http://127.0.0.1:{self.port}",
            region="us-east-1",
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )
        """The bucket, past the proxy, for a test's own reads and writes."""
        self._proxy = _Proxy(("127.0.0.1", 0), _Handler)
        self._proxy.s3 = self
        threading.Thread(target=self._proxy.serve_forever, args=[0.05], daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._proxy.server_port}"
        self.env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": endpoint,
            "NO_PROXY": "127.0.0.1",
        }
        """The variables with which a server or a worker reaches the bucket through the proxy."""

    def reset(self):
        self.throttles = 0
        """This many of the next requests get 503 SlowDown."""
        self.drops = 0
        """This many of the next replies to GET are cut in mid-body."""
        self.is_down = False
        """Connections are closed without a reply."""
        self.stalls_only_ranges = False
        self.requests = []
        self.flowing.set()

    def take(self, fault):
        with self._lock:
            left = getattr(self, fault)
            setattr(self, fault, max(left - 1, 0))
            return left > 0

    def url(self, prefix=""):
        return f"s3://{BUCKET}/{prefix}"

    def _is_ready(self):
        probe = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with closing(probe), suppress(OSError):
            probe.request("GET", "/minio/health/cluster")
            return probe.getresponse().status == 200
        return False

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.flowing.set()
        self._proxy.shutdown()
        self._proxy.server_close()
        self._process.kill()
        self._process.wait()
