"""Damage is reported, nothing is deleted for it, and `--recover` keeps what is left."""

import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

import ndwire
from ndwire_server.jobs import store as job_store
from ndwire_server.storage.sqlite import database, manifest
from ndwire_server.storage.tables import JobFilter
from support.numerics import assert_same
from support.servers import Server, command
from support.stores import LARGE, TENANT, Store, contents

PAGE, FRAME = 4096, 4096 + 24
DB, LOG = "ndwire.db", "ndwire.db-wal"
# The first were saved before the log was last emptied, and the second after.
EARLY = {"early/large": np.arange(LARGE // 4, dtype="f4"), "early/small": np.arange(3)}
LATE = {f"late/{n}": np.full((LARGE // 8, 1 + n), n / 2) for n in range(5)} | {
    "replaced/large": np.ones(LARGE, "i1"),
    "replaced/small": np.array([2]),
}
ITEMS = [np.ones(2 << 20, "i1"), np.arange(3)]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A killed server's directory. `older` is beside it, a backup from before its last run."""
    folder = tmp_path_factory.mktemp("killed")
    with Server(folder) as server:
        for name, tensor in EARLY.items():
            server.client.tensors.put(name, tensor)
        server.client.tensors.put("replaced/large", np.zeros(LARGE, "i1"))
        server.client.tensors.put("replaced/small", [1])
        server.process.terminate()
        server.process.wait()
    shutil.copytree(server.data, folder / "older")
    with Server(folder, data=server.data) as server:
        server.client.jobs.submit("negative", ITEMS, name="late").wait(progress=False)
        for name, tensor in LATE.items():
            server.client.tensors.put(name, tensor)
    (server.data / "ndwire-reserve").unlink()
    # The tests' copies stand for the directory itself.
    (server.data / "manifest/in-use").unlink()
    return server.data


@pytest.fixture
def data(killed, tmp_path):
    shutil.copytree(killed.with_name("older"), tmp_path / "older")
    return shutil.copytree(killed, tmp_path / "data")


def overwrite(path, offset, new=None):
    """With no `new` bytes, it flips a bit."""
    content = bytearray(path.read_bytes())
    new = new or bytes([content[offset] ^ 1])
    offset %= len(content)
    content[offset : offset + len(new)] = new
    path.write_bytes(content)


def execute(data, sql):
    """It also empties the log into the database, as a stop does."""
    with closing(sqlite3.connect(data / DB, isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def root_page(data, name):
    ((number,),) = execute(data, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")
    return (number - 1) * PAGE


def empty_page(name):
    """Sets the count of its rows to 0, which SQLite reads without complaint."""
    return lambda data: overwrite(data / DB, root_page(data, name) + 3, bytes(2))


def checkpointed(damage):
    return lambda data: (execute(data, "SELECT count() FROM names"), damage(data))


def restore_database(data):
    (data / LOG).unlink()
    shutil.copy(data.with_name("older") / DB, data)


def restore_over(data):
    (data / LOG).unlink()
    shutil.copytree(data.with_name("older"), data, dirs_exist_ok=True)


def cut_log(data):
    os.truncate(data / LOG, (data / LOG).stat().st_size - FRAME // 2)


def count_on(data):
    """An older database that has as many commits, as another server's might."""
    restore_database(data)
    execute(data, "UPDATE sqlite_sequence SET seq = 999")


def rename_column(data):
    # A page that was split keeps a stale copy.
    (data / DB).write_bytes((data / DB).read_bytes().replace(b"bookmark", b"cookmark"))


LACKS = "lacks its last"
SMALL = {"early/small", "replaced/small"}
# The damage, what the refusal says, and what is lost after a recovery.
DAMAGES = {
    "log removed": (lambda d: (d / LOG).unlink(), LACKS, {"replaced/small", "job"}),
    "log emptied": (lambda d: os.truncate(d / LOG, 0), LACKS, {"replaced/small", "job"}),
    "log cut": (cut_log, LACKS, {"replaced/small"}),
    "log's header": (lambda d: overwrite(d / LOG, 17), LACKS, set()),
    "log's first frame": (lambda d: overwrite(d / LOG, 32 + 20), LACKS, set()),
    "log's middle": (lambda d: overwrite(d / LOG, 32 + 20 * FRAME + 2000), LACKS, set()),
    "log's last frame": (lambda d: overwrite(d / LOG, -FRAME + 20), "last 1 of", set()),
    "older database": (restore_database, LACKS, {"replaced/small", "job"}),
    "another database": (count_on, "whose file is still there", {"replaced/small", "job"}),
    "database removed": (checkpointed(lambda d: (d / DB).unlink()), "missing", {*SMALL, "job"}),
    "database of no bytes": (lambda d: os.truncate(d / DB, 0), "missing or empty", set()),
    "database of one byte": (lambda d: os.truncate(d / DB, 1), "missing or empty", set()),
    "database cut": (
        checkpointed(lambda d: os.truncate(d / DB, 2 * PAGE)),
        "cannot be read",
        {*SMALL, "job"},
    ),
    "first page": (
        checkpointed(lambda d: overwrite(d / DB, 0, bytes(PAGE))),
        "cannot be read",
        set(),
    ),
    "read-only header": (checkpointed(lambda d: overwrite(d / DB, 18)), "header or schema", set()),
    "schema": (checkpointed(rename_column), "header or schema", set()),
    "names": (empty_page("names"), "damaged page", set()),
    "index of names": (empty_page("names_by_blob"), "damaged page", set()),
    "blobs": (empty_page("blobs"), "damaged page", {*SMALL, "job's results"}),
    "jobs": (empty_page("jobs"), "damaged page", {"job"}),
    "index of jobs": (empty_page("sqlite_autoindex_jobs_1"), "damaged page", set()),
    "units": (empty_page("units"), "damaged page", {"job"}),
    "job's count": (lambda d: execute(d, "UPDATE jobs SET items = 3"), "the job", {"job"}),
    "job's state": (lambda d: execute(d, "UPDATE jobs SET state = 'x'"), "the job", {"job"}),
    "usage": (
        lambda d: execute(d, "INSERT INTO usage VALUES ('2026-02-30', 'ada', 1, 0, 0, 0, 1)"),
        "the usage of 'ada'",
        set(),
    ),
    "tensor's dtype": (
        lambda d: execute(d, "UPDATE blobs SET dtype = 'int32' WHERE dtype = 'float32'"),
        "the tensor 'early/large'",
        set(),
    ),
    "marker": (lambda d: (d / "ndwire-format").write_bytes(b"\xb1\n"), "ndwire-format", set()),
}


def tensors_lost(store):
    """Each name must give its latest value or `DataLoss`."""
    lost = set()
    for name, tensor in (EARLY | LATE).items():
        try:
            blob = store.names.find(TENANT, name)[1]
            assert blob.read_bytes() == tensor.tobytes()
            assert (blob.spec.dtype, blob.spec.shape) == (tensor.dtype, tensor.shape)
        except ndwire.DataLoss:
            lost.add(name)
    return lost


def jobs_lost(store):
    for job in store.job_store.newest(JobFilter(None, ["succeeded"]), 1):
        units = list(store.job_store.results(job, 0, 9))
        assert sum(unit.items for unit in units) == len(ITEMS)
        with suppress(ndwire.DataLoss):
            assert all(store.blobs.get(unit.blob).read_bytes() for unit in units)
            return set()
        return {"job's results"}
    return {"job"}


@pytest.mark.parametrize(("damage", "symptom", "lost"), DAMAGES.values(), ids=DAMAGES)
def test_damage_is_refused_untouched_and_then_recovered(data, caplog, damage, symptom, lost):
    damage(data)
    before = contents(data)
    with pytest.raises(ndwire.DataLoss, match=f"is damaged: .*{symptom}.*backup.*--recover"):
        Store(data)
    assert contents(data) == before
    with Store(data, recover=True) as store:
        assert tensors_lost(store) | jobs_lost(store) == lost
        store.put("new", b"1" * LARGE)
    after = {(path.name, content) for path, content in contents(data).items()}
    assert {(p.name, x) for p, x in before.items() if p.parent.name != "manifest"} <= after
    assert "does not know" not in caplog.text
    with Store(data) as store:
        assert store.get("new") == b"1" * LARGE


def test_a_server_says_what_is_damaged_and_what_to_do(data, serve):
    (data / LOG).unlink()
    result = command("serve", "--listen=127.0.0.1:0", f"--data-dir={data}")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(words in line for words in (str(data), f"{LOG} is missing or damaged", "--recover"))
    server = serve("--recover", data=data)
    tensors = server.client.tensors
    assert "the tensor 'replaced/small' of 'anonymous' is damaged" in server.log
    with pytest.raises(ndwire.DataLoss, match="save or submit it again"):
        tensors.get("replaced/small").numpy()
    tensors.put("replaced/small", LATE["replaced/small"])
    for name, tensor in (EARLY | LATE).items():
        assert_same(tensors.get(name).numpy(), tensor)
    (result,) = data.glob("damaged-*/" + "[0-9a-f]" * 16)
    assert_same(np.fromfile(result, "i1"), -ITEMS[0])
    job = server.client.jobs.submit("negative", ITEMS)
    assert [item.value[-1] for item in job.results()] == [-1, -2]


def test_a_recovered_job_gives_its_results(data, serve):
    overwrite(data / LOG, 17)
    (job,) = serve("--recover", data=data).client.jobs.list()
    for item, x in zip(job.results(), ITEMS, strict=True):
        assert_same(item.value, -x)


def test_random_damage_never_gives_a_wrong_or_absent_tensor(data, tmp_path):
    rng, refusals = random.Random(0), 0
    for trial in range(30):
        copy = shutil.copytree(data, tmp_path / str(trial), copy_function=link_blobs)
        if (name := rng.choice([DB, LOG])) == DB:
            execute(copy, "SELECT count() FROM names")
        page = rng.randrange((copy / name).stat().st_size // PAGE) * PAGE
        # A page has its header at one end, and its rows at the other.
        offset = page + rng.randrange(-200, 12) % PAGE
        overwrite(copy / name, offset, rng.randbytes(rng.choice([1, 1, 100])))
        try:
            store = Store(copy)
        except ndwire.DataLoss:
            store, refusals = Store(copy, recover=True), refusals + 1
        with store:
            assert tensors_lost(store) <= SMALL
    assert refusals >= 15


def link_blobs(source, target):
    (os.link if Path(source).parent.name == "blobs" else shutil.copy)(source, target)


def test_a_backup_copied_over_the_directory_costs_no_newer_file(data, caplog):
    restore_over(data)
    files = contents(data / "blobs")
    with Store(data):
        assert "the database does not know 7 files" in caplog.text
    assert contents(data / "blobs") == files


def test_a_name_that_the_manifest_cannot_confirm_is_reported(data, caplog):
    with Store(data) as store:
        store.names.delete(TENANT, "early/small")
    shutil.copy(data.with_name("older") / DB, data)
    with Store(data, recover=True):
        assert "'early/small' of 'anonymous' is not in the manifest" in caplog.text


def test_a_lost_or_damaged_manifest_is_written_again(data):
    for path in (data / "manifest").iterdir():
        overwrite(path, -3)
    Store(data, recover=True).database.close()
    assert not list(data.glob("damaged-*"))
    (data / DB).unlink()
    with Store(data, recover=True) as store:
        assert tensors_lost(store) == SMALL


def test_the_manifest_stays_short_and_catches_up_after_a_failed_write(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_SPARE_LINES", 3)
    names = tmp_path / "manifest/names"
    with Store(tmp_path) as store:
        store.put("missed", b"1" * LARGE)
        names.unlink()
        names.mkdir()
        store.put("missed", b"2" * LARGE)
        names.rmdir()
        store.put("deleted", b"")
        assert len(names.read_bytes().split(b"\n")) == 3
        for index in range(20):
            store.put("replaced", bytes([index]) * LARGE)
        store.names.delete(TENANT, "deleted")
    assert len(names.read_bytes().split(b"\n")) < 12
    (tmp_path / DB).unlink()
    with Store(tmp_path, recover=True) as store:
        found = {each.name: store.get(each.name) for each in store.names.page(TENANT, "", "", 9)}
    assert found == {"missed": b"2" * LARGE, "replaced": bytes([19]) * LARGE}


def test_missing_and_cut_files_are_named_at_the_start(data, caplog):
    files = {path.stat().st_size: path for path in (data / "blobs").iterdir()}
    files[LATE["late/3"].nbytes].unlink()
    os.truncate(files[ITEMS[0].nbytes], 5)
    with Store(data) as store:
        (job,) = store.job_store.newest(JobFilter(None, ["succeeded"]), 1)
        assert tensors_lost(store) == {"late/3"}
    assert sorted(message.split(" of ")[0] for message in caplog.messages) == [
        f"the job {job.id!r}",
        "the tensor 'late/3'",
    ]


def test_a_name_that_a_running_servers_database_loses_is_no_missing_name(data):
    with Store(data) as store:
        store.database.query("DELETE FROM names")
        with pytest.raises(ndwire.DataLoss, match=r"lost the tensor 'late/0'.*--recover"):
            store.get("late/0")


def test_a_lost_log_is_noticed_though_it_had_the_tables_and_there_are_no_files(tmp_path):
    with Store(tmp_path / "data") as store:
        store.put("w", b"small")
        copy = store.copy(tmp_path / "a ?#%41 copy")
    with Store(shutil.copytree(copy, tmp_path / "a ?#%41 whole copy")) as store:
        assert store.get("w") == b"small"
    (copy / LOG).unlink()
    (copy / "blobs").rmdir()
    with pytest.raises(ndwire.DataLoss, match="has lost its tables"):
        Store(copy)


def test_an_idle_server_needs_no_log(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_IDLE_SECONDS", 0)
    with Store(tmp_path / "data") as store:
        store.put("w", b"small")
        store.database.maintain()
        copy = store.copy(tmp_path / "copy")
    (copy / LOG).unlink()
    with Store(copy) as store:
        assert store.get("w") == b"small"


def test_a_kill_at_any_step_raises_no_alarm_and_leaks_nothing(tmp_path, monkeypatch, caplog):
    data, states = tmp_path / "data", {}

    def noting(function):
        def step(*args, **options):
            note()
            result = function(*args, **options)
            note()
            return result

        return step

    def note():
        files = {}
        for folder, _, names in os.walk(data):
            files[folder] = None
            for name in set(names) - {"ndwire-reserve", "in-use"}:
                with open(f"{folder}/{name}", "rb") as file:  # noqa: PTH123
                    files[file.name] = file.read()
        states[frozenset(files.items())] = files

    with monkeypatch.context() as patch:
        patch.setattr(job_store, "_PURGE_BLOBS", 1)
        patch.setattr(database.SqliteDatabase, "query", noting(database.SqliteDatabase.query))
        for method in ("open", "touch", "unlink", "mkdir", "replace"):
            patch.setattr(Path, method, noting(getattr(Path, method)))
        with Store(data) as store:
            store.put("w", b"1" * LARGE)
            held = store.names.find(TENANT, "w")
            store.put("w", b"2" * LARGE)
            del held
            job = store.submit("r", [b"3" * LARGE] * 2)
            store.complete(store.queue.claim(), b"4" * LARGE)
            store.job_store.delete(TENANT, job.id)
            store.names.delete(TENANT, "w")
    assert len(states) > 40
    for files in states.values():
        shutil.rmtree(data)
        for name, content in files.items():
            Path(name).mkdir() if content is None else Path(name).write_bytes(content)
        with Store(data) as store:
            store.job_store.expire(1e9, 1e9)
            with suppress(ndwire.NotFound):
                assert store.get("w") in (b"1" * LARGE, b"2" * LARGE)
            store.names.delete(TENANT, "w")
            store.job_store.delete(TENANT, job.id)
            assert (store.blobs.used, store.blobs.used_by_tenant()) == (0, {})
        assert {path.parent.name for path in data.glob("*/*")} == {"manifest"}
        assert not list(data.glob("manifest/*.new"))
    assert all("were running at a crash" in message for message in caplog.messages)
