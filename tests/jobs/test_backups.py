"""A backup is one moment of a working server, and what is not a whole one is never taken for it."""

import itertools
import os
import shutil
import stat
import threading
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

import ndwire
from ndwire.v1.admin_service_pb2_grpc import AdminServiceStub
from ndwire.v1.backup_pb2 import BackupRequest, BackupResponse
from ndwire_server.storage.backup import back_up
from ndwire_server.storage.sqlite import database, inspection
from ndwire_server.storage.sqlite.verification import verify
from support.numerics import assert_same
from support.proxies import cutting_proxy
from support.servers import Server, command, eventually
from support.stores import LARGE, TENANT, Store, contents
from support.tenants import ENDLESS, as_tenant

MIB = 1 << 20


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backed-up")
    (folder / "tokens").write_text("root:root-secret:admin\nada:ada-secret\n")
    with Server(folder, f"--tokens={folder / 'tokens'}", token="root-secret") as server:
        server.tokens = f"--tokens={folder / 'tokens'}"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def ada(own):
    with as_tenant(own, "ada") as client:
        yield client
        for each in client.tensors.list():
            client.tensors.delete(each.name)
        for job in client.jobs.list():
            job.delete()


def backup_command(server, folder, token="root-secret"):
    return command("admin", "backup", folder, f"--address={server.address}", f"--token={token}")


def value(number):
    """Every other one has a file."""
    return np.arange(40_000 if number % 2 else 50) + number


class Load:
    """Each writer makes numbered changes, and `done` has how many it has been told are made."""

    def __init__(self, client):
        self.client, self.done, self.stop = client, defaultdict(int), threading.Event()
        client.tensors.put("rows", np.zeros((1, 40_000)))

    def overwrite(self, n):
        self.client.tensors.put("latest", value(2 * n + 1))

    def move(self, n):
        self.client.tensors.put(f"moving/{n}", value(n))
        if n:
            self.client.tensors.delete(f"moving/{n - 1}")

    def append(self, n):
        self.client.tensors.append("rows", np.full((1, 40_000), n + 1.0))

    def publish(self, n):
        w = value(n)
        self.client.functions.publish("f", lambda x: x + w, (np.array(1),))

    def submit(self, n):
        job = self.client.jobs.submit("negative", [value(n), "x", value(n + 1)], name=str(n))
        if n % 2:
            job.wait(progress=False)
            job.delete()

    def await_changes(self, count):
        start = dict(self.done)
        eventually(lambda: all(self.done[x] >= start.get(x, 0) + count for x in WRITERS), 60)

    def run(self, writer):
        for n in itertools.takewhile(lambda _: not self.stop.is_set(), itertools.count()):
            getattr(self, writer)(n)
            self.done[writer] = n + 1


WRITERS = "overwrite", "move", "append", "publish", "submit"


def assert_of_one_moment(client, before, after):
    """It has each change that was made before the backup, and none begun after it."""

    def check_count(writer, count):
        assert before[writer] <= count <= after[writer] + 1, writer

    latest = client.tensors.get("latest").numpy()
    assert_same(latest, value(latest[0]))
    check_count("overwrite", latest[0] // 2 + 1)
    moving = sorted(int(x.name.split("/")[1]) for x in client.tensors.list("moving/"))
    assert moving in ([moving[-1]], [moving[-1] - 1, moving[-1]])
    check_count("move", moving[-1] + 1)
    for n in moving:
        assert_same(client.tensors.get(f"moving/{n}").numpy(), value(n))
    rows = client.tensors.get("rows").numpy()
    assert (rows == np.arange(len(rows))[:, None]).all()
    check_count("append", len(rows) - 1)
    versions = client.functions.get("f").info.version
    check_count("publish", versions)
    for n in range(versions):
        assert_same(np.asarray(client.functions.get("f", version=n + 1)(np.array(1))), value(n) + 1)
    jobs = {int(x.name): x for x in client.jobs.list() if x.name.isdigit()}
    assert set(range(0, before["submit"], 2)) <= jobs.keys() <= set(range(after["submit"] + 1))
    assert not jobs.keys() & set(range(1, before["submit"], 2))
    for n, job in jobs.items():
        if job.state != "submitting":
            first, bad, last = job.results()
            assert_same(first.value, -value(n))
            assert_same(last.value, -value(n + 1))
            assert bad.error


def test_a_backup_taken_under_load_is_restored(own, ada, serve, tmp_path):
    load, moments = Load(ada), []
    with ThreadPoolExecutor(len(WRITERS)) as threads:
        running = [threads.submit(load.run, writer) for writer in WRITERS]
        try:
            for index in range(2):
                load.await_changes(2)
                before = dict(load.done)
                assert not own.client.admin.backup(tmp_path / str(index)).damaged
                moments.append((before, dict(load.done)))
        finally:
            load.stop.set()
        for each in running:
            each.result()
    ada.functions.delete("f")
    for index in range(2):
        assert verify(tmp_path / str(index))[:2] == ([], [])
    restored = serve(own.tokens, data=tmp_path / "1")
    with as_tenant(restored, "ada") as client:
        assert_of_one_moment(client, *moments[1])
    assert not any(word in restored.log for word in ("WARNING", "ERROR", "crash"))


def test_the_command_writes_a_private_backup_and_the_server_logs_it(
    own, ada, tmp_path, monkeypatch
):
    ada.tensors.put("w", value(1))
    logged = own.log.count("an admin took a backup")
    result = backup_command(own, folder := tmp_path / "new/backup")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"in {len(contents(folder))} files" in result.stdout
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes == {0o600, 0o700}
    assert own.log.count("an admin took a backup") == logged + 1
    result = command("verify", folder)
    assert (result.returncode, result.stderr) == (0, "")
    assert "is sound (tensors: 1," in result.stdout
    before = contents(folder)
    result = backup_command(own, folder)
    assert (result.returncode, contents(folder)) == (1, before)
    assert "is not empty" in result.stderr
    # Reading the database's file must not have cost the server its lock.
    monkeypatch.setattr(inspection, "LOCK_SECONDS", 0)
    with pytest.raises(ndwire.Unavailable, match="a server is using it"):
        verify(own.data)


def test_only_an_admin_may(ada, tmp_path):
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(ndwire.PermissionDenied):
            ada.admin.backup(folder)
        assert not list(tmp_path.iterdir())


def test_damage_on_the_server_is_named_and_the_rest_is_backed_up(own, ada, tmp_path):
    for index, name in enumerate(("changed", "missing", "whole")):
        ada.tensors.put(name, np.full(LARGE + index, index, "u1"))
    files = {x.stat().st_size - LARGE: x for x in (own.data / "blobs").iterdir()}
    files[0].write_bytes(b"1" * LARGE)
    files[1].unlink()
    result = backup_command(own, tmp_path)
    assert result.returncode == 1
    assert set(result.stdout.splitlines()[1:]) == {
        f"the tensor 'changed' of 'ada' is damaged: blobs/{files[0].name} does not match its "
        "checksum",
        f"the tensor 'missing' of 'ada' is damaged: blobs/{files[1].name} is missing",
    }
    with Store(tmp_path) as store:
        assert store.names.find("ada", "whole")[1].read_bytes() == b"\2" * (LARGE + 2)
        with pytest.raises(ndwire.DataLoss):
            store.names.find("ada", "changed")[1].read_bytes()


def test_a_client_that_goes_away_frees_what_was_held(own, ada):
    for index in range(2):
        ada.tensors.put(f"{index}", np.full(24 * MIB, index, "u1"))
    stream = AdminServiceStub(own.raw.channel).Backup(BackupRequest())
    next(stream)
    for index in range(2):
        ada.tensors.delete(f"{index}")
    assert list((own.data / "blobs").iterdir())
    stream.cancel()
    eventually(lambda: not list((own.data / "blobs").iterdir()))
    eventually(lambda: "an admin's backup did not finish" in own.log)


def test_a_backup_outlasts_a_cut_connection(own, ada, tmp_path):
    ada.tensors.put("w", w := np.arange(MIB))
    with (
        cutting_proxy([own], after=2 * MIB) as address,
        ndwire.connect(address, token="root-secret") as client,
    ):
        client.admin.backup(tmp_path)
    with Store(tmp_path) as store:
        assert store.names.find("ada", "w")[1].read_bytes() == w.tobytes()


def test_a_running_job_goes_on_and_has_not_crashed(own, ada, tmp_path, caplog):
    job = ada.jobs.submit("spectral_norm", [np.eye(2)], attrs=ENDLESS)
    eventually(lambda: job.refresh().state == "running")
    own.client.admin.backup(tmp_path)
    with Store(tmp_path) as store:
        unit = store.queue.claim()
        assert (unit.job.id, unit.row.alone, unit.row.crashes) == (job.id, False, 0)
    assert not caplog.messages
    # Only the first start is spared.
    with Store(tmp_path):
        assert "running at a crash" in caplog.text


class Folder:
    """Receives a backup, and calls `meanwhile` with a file's path before each of its pieces."""

    def __init__(self, path, meanwhile=len):
        self.path, self.meanwhile, self.damaged = path, meanwhile, []

    @contextmanager
    def file(self, name):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open("xb") as file:
            yield lambda piece: (self.meanwhile(name), file.write(piece))

    def damage(self, referrer, problem):
        self.damaged.append(referrer)


def fill(store, byte):
    for index in range(12):
        store.put(f"small/{index}", bytes([byte]) * 250_000)
    for index in range(3):
        store.put(f"large/{index}", bytes([byte]) * LARGE)


def test_changes_at_every_step_of_a_backup_are_not_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_IDLE_SECONDS", 0)
    steps = itertools.count(1)

    def change(name):
        if name.startswith("manifest/"):
            return
        fill(store, next(steps))
        store.database.maintain()

    with Store(tmp_path / "data") as store:
        fill(store, 0)
        used = store.blobs.used
        back_up(store.database, store.blobs, Folder(tmp_path / "backup", change))
        assert store.blobs.used == used
        assert len(list((tmp_path / "data/blobs").iterdir())) == 3
        assert store.database.query("PRAGMA wal_autocheckpoint") == [(1000,)]
    assert verify(tmp_path / "backup")[:2] == ([], [])
    with Store(tmp_path / "backup") as store:
        values = [store.get(each.name) for each in store.names.page(TENANT, "", "", 99)]
    assert values == [bytes(LARGE)] * 3 + [bytes(250_000)] * 12


def test_a_damaged_small_tensor_and_one_deleted_meanwhile_are_reported(tmp_path):
    with Store(tmp_path / "data") as store:
        store.put("small", b"abc")
        store.put("large", bytes(LARGE))
        store.database.query("UPDATE blobs SET data = x'010203' WHERE size = 3")
        (file,) = (tmp_path / "data/blobs").iterdir()
        os.truncate(file, 1)
        folder = Folder(tmp_path / "backup", lambda _: store.names.delete(TENANT, "large"))
        back_up(store.database, store.blobs, folder)
    assert folder.damaged == [("tensor", "small", TENANT), ("blob", file.name, TENANT)]


def test_backups_take_turns_at_the_database_and_share_the_blobs(tmp_path):
    def another(name):
        if name == "ndwire.db":
            with pytest.raises(ndwire.ResourceExhausted, match="another backup"):
                back_up(store.database, store.blobs, Folder(tmp_path / "refused"))
        elif name.startswith("blobs/") and not (tmp_path / "second").exists():
            back_up(store.database, store.blobs, Folder(tmp_path / "second", lambda _: None))
            fill(store, 1)

    with Store(tmp_path / "data") as store:
        fill(store, 0)
        back_up(store.database, store.blobs, Folder(tmp_path / "first", another))
    assert verify(tmp_path / "first").faults == verify(tmp_path / "second").faults == []


def test_a_backup_gives_way_before_the_log_fills_the_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=MIB)

    def crowd(name):
        fill(store, 1)
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: usage)
            store.database.maintain()

    with Store(tmp_path / "data") as store:
        store.put("large/0", bytes(LARGE))
        with pytest.raises(ndwire.ResourceExhausted, match="no room for the changes"):
            back_up(store.database, store.blobs, Folder(tmp_path / "failed", crowd))
        assert len(list((tmp_path / "data/blobs").iterdir())) == 3
        back_up(store.database, store.blobs, Folder(tmp_path / "backup"))
    assert verify(tmp_path / "backup").faults == []


@contextmanager
def server_that_sends(parts):
    """A client of a server whose `Backup` gives `parts()`."""

    def backup(request, context):
        for part in parts():
            yield part if isinstance(part, bytes) else BackupResponse(**part).SerializeToString()

    methods = {"Backup": grpc.unary_stream_rpc_method_handler(backup)}
    handler = grpc.method_handlers_generic_handler("ndwire.v1.AdminService", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with ndwire.connect(f"127.0.0.1:{port}") as client:
            yield client
    finally:
        server.stop(0).wait()


def file(path, data=b"2\n"):
    return [{"path": path}, {"chunk": data}, {"crc32": zlib.crc32(data)}]


def test_a_bad_stream_leaves_nothing(tmp_path):
    marker, end = file("ndwire-format"), {"files": 2}
    paths = "../ndwire.db", str(tmp_path / "x"), "blobs/../../x", "blobs", "", "ndwire.db\n"
    cases = [([*marker, *file(path), end], "no data directory has") for path in paths] + [
        ([*marker, *file("ndwire.db")], "ended early"),
        ([*marker, end], "files are missing"),
        ([*file("ndwire.db"), {"files": 1}], "files are missing"),
        ([*marker, *marker, end], "came twice"),
        (marker[:2], "cut short"),
        ([*marker[:2], {"crc32": 1}], "does not match"),
        (marker[1:], "out of order"),
        ([b"\xff"], "cannot be parsed"),
    ]
    with server_that_sends(lambda: parts) as client:
        for parts, why in cases:  # noqa: B007
            with pytest.raises(ndwire.DataLoss, match=why):
                client.admin.backup(tmp_path / "backup")
            assert not list(tmp_path.iterdir())


def test_what_a_killed_backup_leaves_is_refused(tmp_path):
    with Store(tmp_path / "data") as store:
        store.put("w", b"small")
    data = (tmp_path / "data/ndwire.db").read_bytes()

    def parts():
        start, chunk, end = file("ndwire-format")
        # Another encoder may pad a chunk's length.
        yield from (start, b"\x12\x82\x00" + chunk["chunk"], end)
        yield from (*file("ndwire.db", data), *file("ndwire-backup"))
        eventually((tmp_path / "backup/ndwire-backup").exists)
        shutil.copytree(tmp_path / "backup", tmp_path / "killed")
        yield {"files": 3}

    with server_that_sends(parts) as client:
        client.admin.backup(tmp_path / "backup")
        with pytest.raises(ndwire.InvalidArgument, match="has an unfinished backup"):
            client.admin.backup(tmp_path / "killed")
    assert verify(tmp_path / "backup").faults == []
    for use in (verify, Store, lambda path: Store(path, recover=True)):
        with pytest.raises(ndwire.Unavailable, match="a backup that was never finished"):
            use(tmp_path / "killed")
