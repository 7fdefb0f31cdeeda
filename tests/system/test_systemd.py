"""The systemd unit, which is checked and whose commands are run, but which is never installed."""

import os
import shlex
import socket
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

import ndwire
from support.programs import attempt, output
from support.servers import ROOT, eventually

pytestmark = pytest.mark.system


@pytest.fixture
def unit(tmp_path):
    """A copy of the unit, whose paths lead to this environment and to a temporary folder."""
    text = (ROOT / "systemd/ndwire.service").read_text().replace("/opt/ndwire", sys.prefix)
    (path := tmp_path / "ndwire.service").write_text(text.replace("=/var/", f"={tmp_path}/var/"))
    return path


def settings(unit):
    values = defaultdict(list)
    for line in unit.read_text().splitlines():
        key, _, value = line.partition("=")
        values[key].append(value)
    return values


def test_systemd_finds_no_fault(unit):
    verdict = attempt("systemd-analyze", "verify", unit)
    # An unknown key or a bad value is only a warning.
    assert (verdict.returncode, verdict.stderr) == (0, "")
    # The threshold is in tenths of systemd's score for exposure, where 10 is the worst.
    output("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)


def test_its_commands_start_reload_and_stop_a_server(unit, tmp_path):
    service, log = settings(unit), tmp_path / "log"
    env = dict(each.split("=", 1) for each in service["Environment"])
    stop_seconds = int(service["TimeoutStopSec"][0].removesuffix("s"))
    assert stop_seconds >= int(env["NDWIRE_DRAIN_TIMEOUT"].removesuffix("s")) + 15
    name, address = f"ndwire-test-{os.getpid()}", f"unix:{tmp_path}/s"
    env |= {"NOTIFY_SOCKET": f"@{name}", "NDWIRE_LISTEN": address, "NDWIRE_HTTP": "127.0.0.1:0"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, log.open("w") as stderr:
        manager.bind(f"\0{name}")
        manager.settimeout(60)
        server = subprocess.Popen(shlex.split(service["ExecStart"][0]), env=env, stderr=stderr)
        try:
            assert manager.recv(64) == b"READY=1"
            assert (tmp_path / "s").is_socket()
            reload = service["ExecReload"][0].replace("$MAINPID", str(server.pid))
            subprocess.run(shlex.split(reload), check=True)
            eventually(lambda: "reloading the tokens" in log.read_text())
            with ndwire.connect(address) as client:
                client.tensors.put("kept", np.arange(3))
            server.terminate()
            assert server.wait(stop_seconds) == 0
        finally:
            server.kill()
            server.wait()
    assert any((tmp_path / "var/lib" / service["StateDirectory"][0]).iterdir())
