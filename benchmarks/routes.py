"""The ways from a client to its server, which ndwire and its peers take alike."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import trustme

# With no limit on a request's size, and with connections to the server kept, as the peers need.
_NGINX = """
daemon off; pid nginx.pid; error_log /dev/null; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream behind { server 127.0.0.1:%d; keepalive 16; }
    server {
        listen 127.0.0.1:%d http2;
        client_max_body_size 0;
        keepalive_requests 1000000;
        location / { grpc_pass grpc://behind; }
    }
}
"""


class Route(NamedTuple):
    pem: Path | None = None
    """For TLS, a server's key and certificate."""
    ca: Path | None = None
    reach: Callable[[int], AbstractContextManager[int]] = nullcontext
    """Gives the port that leads to a server's port."""


DIRECT = Route()


@contextmanager
def tls() -> Iterator[Route]:
    with tempfile.TemporaryDirectory() as folder:
        authority, pem, ca = trustme.CA(), Path(folder, "server.pem"), Path(folder, "ca.pem")
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        yield Route(pem, ca)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _nginx(behind: int) -> Iterator[int]:
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        raise SystemExit("this benchmark needs nginx: run scripts/install_system_tools.sh")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(_NGINX % (behind, port))
        with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                while nginx.poll() is None and not _is_listening(port):
                    time.sleep(0.01)
                yield port
            finally:
                nginx.terminate()


NGINX = Route(reach=_nginx)
