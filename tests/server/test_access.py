import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import ndwire
from ndwire.v1 import session_pb2, stream_pb2
from ndwire.wire.services import PATHS
from support.rude import pausing
from support.servers import Raw, Server, command, eventually, fails

X = np.arange(6.0)
TOKENS = "ada:ada-secret\nbob:bob-secret\nroot:root-secret:admin\n"
ENDLESS = {"attrs": {"power_iters": 10**12}}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "tokens").write_text(TOKENS)
    flags = f"--tokens={folder / 'tokens'}", "--log-level=debug"
    with Server(folder, *flags, token="root-secret") as server:
        yield server
        assert "secret" not in server.log


def as_(server, name):
    return ndwire.connect(server.address, token=f"{name}-secret")


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        (None, "NO_TOKEN"),
        ("ada-secret", "NO_TOKEN"),
        ("Basic ada-secret", "NO_TOKEN"),
        ("Bearer ada-secre", "BAD_TOKEN"),
        ("Bearer ada-secret2", "BAD_TOKEN"),
        ("Bearer ada", "BAD_TOKEN"),
    ],
)
def test_every_rpc_but_health_needs_a_token(guarded, header, reason):
    channel = Raw(guarded.address).channel
    metadata = [("authorization", header)] if header else []
    for path in (*PATHS.values(), "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"):
        with fails("UNAUTHENTICATED", reason):
            list(channel.stream_stream(path)(iter([b""]), metadata=metadata))
    health = health_pb2_grpc.HealthStub(channel)
    assert health.Check(health_pb2.HealthCheckRequest(), metadata=metadata).status == 1
    assert [guarded.get(path)[0] for path in ("/healthz", "/metrics", "/")] == [200] * 3


def test_the_sdk_and_the_command_take_a_token(guarded, monkeypatch):
    with ndwire.connect(guarded.address) as client:
        for use in (client.info, lambda: client.put(X)):
            with pytest.raises(ndwire.Unauthenticated, match="NDWIRE_TOKEN"):
                use()
    monkeypatch.setenv("NDWIRE_TOKEN", "ada-secret\n")
    with ndwire.connect(guarded.address) as client:
        assert (client.put(np.ones(1 << 20)) + 1).numpy().sum() == 2 << 20
        assert "secret" not in repr((client, vars(client._transport._channel)))
    assert command("call", "negative", "1", "--address", guarded.address).stdout.split()[-1] == "-1"
    refused = command("status", "--address", guarded.address, "--token=wrong")
    assert (refused.returncode, refused.stderr) == (
        1,
        "ndwire: the server does not know this token\n",
    )


@pytest.mark.parametrize("host", ["192.0.2.1", "example.invalid", "127.example.invalid"])
def test_a_token_stays_off_the_open_network(host):
    """`connect` does no I/O."""
    with pytest.raises(ndwire.InvalidArgument, match="unencrypted"):
        ndwire.connect(f"{host}:1", token="t")
    for allowed in ({"insecure": True}, {"tls": True}):
        assert ndwire.connect(f"{host}:1", token="t", **allowed).stats().round_trips == 0


def test_to_anyone_else_a_session_does_not_exist(guarded):
    ada, bob, root = (Raw(guarded.address, f"{name}-secret") for name in ("ada", "bob", "root"))
    session = ada.open()
    handle = ada.upload(session, X)
    for other in (bob, root):
        for attempt in (
            lambda raw: raw.download(handle),
            lambda raw: raw.call("negative", {"x": handle}),
            lambda raw: raw.call("negative", {"x": X}, options={"session_id": session}),
            lambda raw: raw.upload(session, X),
            lambda raw: raw.stub.RenewSession(session_pb2.RenewSessionRequest(session_id=session)),
            lambda raw: raw.stub.Free(session_pb2.FreeRequest(session_id=session, ids=[handle.id])),
            lambda raw: list(
                raw.stub.Session(iter([stream_pb2.SessionRequest(session_id=session)]))
            ),
        ):
            with fails("NOT_FOUND", "SESSION_LOST"):
                attempt(other)
        other.close(session)
    assert (ada.download(handle) == X).all()
    ada.close(session)


def test_jobs_and_named_tensors_belong_to_their_owner(guarded):
    with as_(guarded, "ada") as ada, as_(guarded, "bob") as bob:
        ada.tensors.put("w", 1)
        job = ada.jobs.submit("negative", [1], request_id="r", name="private plan")
        assert (bob.tensors.list(), bob.jobs.list()) == ([], [])
        for use in (bob.jobs.get, bob.tensors.get, bob.tensors.delete):
            with pytest.raises(ndwire.NotFound):
                use(job.id if use == bob.jobs.get else "w")
        for verb in ("cancel", "delete", "results", "wait"):
            refused = command(
                "job", verb, job.id, "--address", guarded.address, "--token=bob-secret"
            )
            assert "no job" in refused.stderr
        assert bob.jobs.submit("negative", [2], request_id="r").id != job.id
        assert [item.value for item in job.results()] == [-1]
    for name, sees in (("ada", True), ("root", True), ("bob", False), (None, False)):
        headers = {"Authorization": f"Bearer {name}-secret"} if name else {}
        paths = "/_dashboard/snapshot", "/_dashboard/jobs", "/metrics", "/"
        pages = [guarded.get(path, **headers)[1] for path in paths]
        assert [job.id in "".join(pages), "private plan" in "".join(pages)] == [sees, sees]
    assert guarded.get("/_dashboard/snapshot", Authorization="Bearer wrong")[0] == 401


def test_a_page_from_elsewhere_gets_no_job_names(server):
    server.client.jobs.submit("negative", [1], name="private plan")
    assert "private plan" in server.get("/_dashboard/jobs?search=private+plan")[1]
    assert "private plan" not in server.get("/_dashboard/jobs", Host="example.invalid")[1]


def test_an_admin_sees_who_holds_what_and_ends_it(guarded):
    admin = guarded.client.admin
    with as_(guarded, "bob") as bob:
        held = bob.put(np.ones(1 << 20))
        view = held[::2].wait()
        bob.tensors.put("big", np.ones(1 << 17))
        job = bob.jobs.submit("spectral_norm", [np.eye(2)], name="\x1b[2J", **ENDLESS)
        usage = admin.usage()[0]
        assert (usage.name, [each.id for each in usage.jobs]) == ("bob", [job.id])
        assert (usage.memory_bytes >> 20, usage.disk_bytes >> 20) == (8, 1)
        (session,) = usage.sessions
        assert (session.memory_bytes, session.tensors) == (8 << 20, 2)
        for use in (
            bob.admin.usage,
            lambda: bob.admin.end_job(job.id),
            lambda: bob.admin.end_session(session.id),
        ):
            with pytest.raises(ndwire.PermissionDenied):
                use()
        flags = "--address", guarded.address, "--token=root-secret"
        shown = command("admin", "usage", *flags).stdout
        assert (session.id in shown, job.id in shown, "\x1b" in shown) == (True, True, False)
        assert json.loads(command("admin", "usage", "--json", *flags).stdout)[0]["name"] == "bob"
        assert command("admin", "end-session", session.id, *flags).returncode == 0
        with pytest.raises(ndwire.SessionLost):
            view.numpy()
        assert command("admin", "end-job", job.id, *flags).returncode == 0
        assert job.state == "cancelled"
        admin.end_job(job.id, delete=True)
        for use in (job.refresh, lambda: admin.end_job(job.id), lambda: admin.end_session("x")):
            with pytest.raises(ndwire.NotFound):
                use()
    eventually(lambda: not any(usage.memory_bytes for usage in admin.usage()))


def test_ending_a_session_stops_its_call(guarded):
    with as_(guarded, "bob") as bob, ThreadPoolExecutor(1) as thread:
        call = thread.submit(bob.call, "spectral_norm", np.eye(600), power_iters=10**12, timeout=30)
        eventually(lambda: guarded.worker().active)
        guarded.client.admin.end_session(guarded.client.admin.usage()[0].sessions[0].id)
        assert isinstance(call.exception(), ndwire.Cancelled)


def test_the_token_file_is_read_again(serve, tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(b"\xef\xbb\xbf# team\r\n\r\n ada : ada-secret  # old laptop\r\nbob:bob-secret")
    server = serve(f"--tokens={path}")
    with (
        as_(server, "ada") as ada,
        as_(server, "bob") as bob,
        as_(server, "new") as new,
        ExitStack() as stack,
    ):
        hers, his = ada.put(X), bob.put(X)
        ada.tensors.put("w", X)
        assert float(hers.sum()) == float(his.sum()) == 15
        raw = Raw(server.address, "ada-secret")
        hello = stream_pb2.SessionRequest(session_id=raw.open())
        half_open = raw.stub.Session(stack.enter_context(pausing(hello)), timeout=20)
        next(half_open)
        (tmp_path / "draft").write_text("ada:new-secret:admin\nbob:bob-secret\nslip-secret\n")
        (tmp_path / "draft").replace(path)
        eventually(lambda: "was read again" in server.log)
        assert half_open.code().name == "CANCELLED"
        # The server ends her streams one after another.
        with pytest.raises(ndwire.Unauthenticated):
            eventually(lambda: (hers + 1).numpy() is None, 5)
        assert (his + 1).sum() == 21
        assert ([each.name for each in new.tensors.list()], len(new.admin.usage())) == (["w"], 2)
        path.unlink()
        eventually(lambda: "stay in force" in server.log)
        assert bob.call("negative", 1) == -1
    assert ("line 3 is neither" in server.log, "secret" in server.log) == (True, False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# none\n", "it has no token"),
        (b"a:1\nhunter2\n", "line 2 is neither"),
        (b"a:\n", "line 1 is neither"),
        (b"a:hunter2:root\n", "may only have admin"),
        (b"a:hunter2:admin:x\n", "line 1 is neither"),
        (b"a:hunter2 x\n", "no space"),
        (b'a:"hunter2"\n', "quotes"),
        (b"a:hunter2\nb:hunter2\n", "line 2 has the token of an earlier line"),
        ("a:hunter2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_token_file_is_explained_and_not_quoted(tmp_path, content, message):
    (tmp_path / "tokens").write_bytes(content)
    result = command(
        "serve", "--listen=127.0.0.1:0", "--tokens=tokens", "--data-dir=d", cwd=tmp_path
    )
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert "hunter2" not in result.stderr
