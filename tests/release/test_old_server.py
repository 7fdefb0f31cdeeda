"""What a release's server cannot do, today's SDK refuses clearly."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ndwire
from support import servers

pytestmark = pytest.mark.release


def new_interpreter(program, arguments, out, err, env):
    with out.open("a") as stdout, err.open("a") as stderr:
        line = [sys.executable, "-m", program, *arguments]
        return subprocess.Popen(line, stdout=stdout, stderr=stderr, env=os.environ | env)


def test_published_functions_need_a_newer_server(release, serve, monkeypatch, tmp_path):
    folders = [str(release / "client"), str(release / "server")]
    with monkeypatch.context() as patch:
        # A forked server would have today's modules already.
        patch.setattr(servers, "Process", new_interpreter)
        client = serve(env={"PYTHONPATH": os.pathsep.join(folders)}).client
    # This opens a lane, on which the newer RPCs must not be sent.
    x = client.put(np.ones(1 << 18))
    for action in (
        lambda: client.functions.publish("f", lambda y: x + y, (1.0,)),
        lambda: client.functions.get("f"),
        lambda: client.functions.delete("f"),
        lambda: client.functions.share("f", "*"),
        client.functions.list,
    ):
        with pytest.raises(ndwire.Error, match="is too old for published functions; upgrade"):
            action()
    for action in (client.files.mounts, client.files.list, lambda: client.files.open("a/b.npy")):
        with pytest.raises(ndwire.Error, match="is too old for mounts; upgrade"):
            action()
    with pytest.raises(ndwire.InvalidArgument, match="unknown op 'f'"):
        client.jobs.submit("f", [1])
    assert float(x.sum()) == 1 << 18
    # Its lanes would end at a frame of headers, and the call would then be made twice.
    with ndwire.request_context(x_request_id="mine"):
        before = client.stats().round_trips
        assert client.call("negative", 1) == -1
        assert client.stats().round_trips == before + 1
        assert float((-x).sum()) == -(1 << 18)
    for _ in range(2):
        assert client.tensors.put("large", np.ones(1 << 18)).nbytes == 2 << 20
    with pytest.raises(ndwire.Error, match="is too old for appending"):
        client.tensors.append("large", np.ones(1))
    with pytest.raises(ndwire.Error, match="is too old for backups"):
        client.admin.backup(tmp_path / "backup")
    client.tensors.put("w", [1])
    for action in (
        client.admin.jobs,
        lambda: client.admin.usage(days=1),
        lambda: client.admin.disk("anonymous"),
        lambda: client.admin.delete("anonymous", "tensor", "w"),
    ):
        with pytest.raises(ndwire.Error, match="is too old for"):
            action()
    shown = servers.command("admin", "usage", f"--address={client.address}")
    assert ("anonymous" in shown.stdout, "too old for usage by day" in shown.stderr) == (True, True)
    assert client.tensors.list(shared=True) == []
    with pytest.raises(ndwire.Error, match="is too old for"):
        client.tensors.share("w", "*")
    with pytest.raises(ndwire.Error, match="is too old for retrying jobs; upgrade"):
        client.jobs.submit("negative", ["x"]).wait(progress=False).retry()
    with pytest.raises(ndwire.InvalidArgument, match="cannot write to an output folder"):
        client.jobs.submit("negative", [1], output="out/x", name="refused")
    assert "refused" not in [job.name for job in client.jobs.list()]
    # Whole replies hold no failure.
    items = ["x", *[np.ones(100_000)] * 8, "y", np.ones(200_000), np.ones(1)]
    assert [x.index for x in client.jobs.submit("negative", items).results(failed=True)] == [0, 9]
