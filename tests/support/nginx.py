"""Debian's nginx, on loopback, before one or more servers."""

import socket
import subprocess
import time

from support.programs import find
from support.servers import eventually

_WHOLE = """
daemon off; pid nginx.pid; error_log nginx.log info; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    %s
}
"""


def plain(servers, settings="", routes="", protocol="http2"):
    """The least configuration that passes gRPC on. PORT stands for nginx's own port."""
    behind = "".join(f"server {each.address};" for each in servers)
    return f"""
        upstream behind {{ {behind} }}
        server {{
            listen 127.0.0.1:PORT {protocol};
            {settings}
            {routes}
            location / {{ grpc_pass grpc://behind; }}
        }}
    """


class Nginx:
    def __init__(self, folder, configuration):
        self._folder = folder / f"nginx-{time.monotonic_ns()}"
        self._folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.start(configuration)

    def start(self, configuration):
        text = _WHOLE % configuration.replace("PORT", str(self._port))
        (self._folder / "nginx.conf").write_text(text)
        line = [find("nginx"), "-p", self._folder, "-c", "nginx.conf", "-e", "nginx.log"]
        self._process = subprocess.Popen(line, cwd=self._folder)
        eventually(lambda: self._is_listening() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log

    def stop(self):
        self._process.terminate()
        self._process.wait(30)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    @property
    def log(self):
        return (self._folder / "nginx.log").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.stop()
