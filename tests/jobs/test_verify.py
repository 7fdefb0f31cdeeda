"""`ndwire verify` names what is lost, and no server starts in silence on a copy of a live one."""

import itertools
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

import ndwire
from ndwire_server.storage.sqlite.verification import verify
from support.servers import command
from support.stores import LARGE, TENANT, Store, contents


@pytest.fixture
def data(tmp_path):
    """What a killed server leaves, with its changes still in the log."""
    with Store(tmp_path / "live") as store:
        store.put("large", b"1" * LARGE, "ada")
        store.put("small", b"tiny!!", "bob")
        store.put("whole", b"2" * (LARGE + 1))
        store.publish("f", b"3" * (LARGE + 2))
        store.submit("done", tenant="eve")
        store.complete(store.queue.claim(), b"4" * (LARGE + 3))
        return store.copy(tmp_path / "data")


def execute(data, sql):
    with closing(sqlite3.connect(data / "ndwire.db", isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def extract(version, folder):
    with tarfile.open(Path(__file__).with_name("formats") / f"v{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "data"


def test_each_damaged_thing_is_named_with_its_owner(data):
    assert verify(data) == ([], [], {"tensors": 3, "function versions": 1, "jobs": 1})
    files = {x.stat().st_size - LARGE: x for x in (data / "blobs").iterdir()}
    files[0].write_bytes(b"0" * LARGE)
    files[2].unlink()
    os.truncate(files[3], 9)
    ((small,),) = execute(data, "UPDATE blobs SET data = zeroblob(6) WHERE size = 6 RETURNING id")
    ((job,),) = execute(data, "SELECT id FROM jobs")
    before = contents(data)
    result = command("verify", data)
    assert (result.returncode, contents(data)) == (1, before)
    assert "is damaged: 4 faults" in result.stderr
    mismatch = "does not match its checksum"
    assert set(result.stdout.splitlines()) == {
        f"the tensor 'large' of 'ada' is damaged: blobs/{files[0].name} {mismatch}",
        f"the tensor 'small' of 'bob' is damaged: the blob {small:016x} in the database {mismatch}",
        f"the function 'f' of 'anonymous' is damaged: blobs/{files[2].name} is missing",
        f"the job {job!r} of 'eve' is damaged: blobs/{files[3].name} is cut short",
    }


@pytest.mark.parametrize(
    ("damage", "symptom", "named"),
    [
        (lambda d: (d / "ndwire.db-wal").unlink(), "lost its tables", ["'small' of 'bob'", "'f'"]),
        (lambda d: os.truncate(d / "ndwire.db", 0), "missing or empty", []),
        (lambda d: execute(d, "UPDATE jobs SET items = 3"), "the job", ["of 'eve' is lost"]),
        (lambda d: execute(d, "DELETE FROM blobs WHERE size = 6"), "row", ["'small' of 'bob'"]),
        (lambda d: execute(d, f"DELETE FROM blobs WHERE size = {LARGE + 3}"), "row", ["'eve'"] * 2),
    ],
)
def test_a_damaged_database_is_reported_with_what_it_costs(data, damage, symptom, named):
    damage(data)
    before = contents(data)
    (first, *rest), (note,), _ = verify(data)
    assert contents(data) == before
    assert symptom in first
    assert "--recover" in note
    assert len(rest) == len(named)
    assert all(any(name in fault for fault in rest) for name in named)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_is_verified_as_it_is(tmp_path, version):
    before = contents(data := extract(version, tmp_path))
    faults, _, counts = verify(data)
    assert (faults, counts["tensors"], counts["jobs"]) == ([], 3, 3)
    assert contents(data) == before
    for path in (data / "blobs").iterdir():
        os.truncate(path, 1)
    assert any("the tensor 'in a file' of 'anonymous'" in x for x in verify(data).faults)


def test_read_only_media_are_verified(data):
    def on_read_only(*line):
        script = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'
        line = ["unshare", "-rm", "sh", "-c", script, data, *line]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    if not shutil.which("unshare") or on_read_only("true").returncode:
        pytest.skip("a read-only mount may not be made here")
    result = on_read_only(sys.executable, "-m", "ndwire.cli", "verify", data)
    assert "is sound (tensors: 3" in result.stdout, result.stderr


def test_what_is_no_data_directory_is_not_called_sound(data, tmp_path):
    for path, why in ((tmp_path, "it has no ndwire.db"), (tmp_path / "none", "no such folder")):
        with pytest.raises(ndwire.InvalidArgument, match=f"is not a data directory: .*{why}"):
            verify(path)
    assert not (tmp_path / "none").exists()
    (data / "ndwire-format").write_text("99\n")
    with pytest.raises(ndwire.Unavailable, match="its format is version 99"):
        verify(data)


PARTS = ("ndwire-format", "ndwire.db", "ndwire.db-wal"), ("blobs", "pending"), ("manifest",)


@pytest.mark.parametrize("order", list(itertools.permutations(PARTS)), ids=str)
def test_a_live_directory_copied_in_any_order_is_caught(tmp_path, order):
    live, copy = tmp_path / "live", tmp_path / "copy"
    copy.mkdir()
    with Store(live) as store:
        for step, names in enumerate(order):
            store.put("w", bytes([step]) * LARGE)
            subprocess.run(["cp", "-a", *(live / name for name in names), copy], check=True)
    before = contents(copy)
    faults, notes, _ = verify(copy)
    assert faults
    assert "a server was using" in notes[0]
    with pytest.raises(ndwire.DataLoss, match=r"Nothing in it was changed.*--recover"):
        Store(copy)
    assert contents(copy) == before
    Store(copy, recover=True).database.close()
    with Store(copy) as store:
        assert store.names.page(TENANT, "", "", 9)


def test_a_whole_copy_of_a_live_directory_starts_with_a_warning(tmp_path, caplog):
    with Store(tmp_path / "live") as store:
        store.put("w", b"1" * LARGE)
        shutil.copytree(tmp_path / "live", tmp_path / "copy")
    for name in ("copy", "copy", "live"):
        with Store(tmp_path / name) as store:
            assert store.get("w") == b"1" * LARGE
    Store(shutil.copytree(tmp_path / "live", tmp_path / "stopped")).database.close()
    (message,) = caplog.messages
    assert "copy' was copied while a server was using it" in message


def killed_and_moved(store, target):
    return shutil.copytree(store.database.path, target, ignore=lambda *_: ["ndwire-reserve"])


def test_a_killed_directory_starts_after_a_move_whatever_the_kill_left(tmp_path):
    with Store(tmp_path / "live") as store:
        store.put("kept", b"1" * LARGE)
        store.put("deleted", b"2" * LARGE)
        held = store.names.find(TENANT, "deleted"), store.blobs.write(b"3" * LARGE, TENANT)
        store.names.delete(TENANT, "deleted")
        # A full disk or a power cut leaves a file without its mark.
        store.database.blob_store.unmark(held[1].key)
        moved = killed_and_moved(store, tmp_path / "moved")
    faults, notes, _ = verify(moved)
    assert (faults, "does not know 1 of the files" in notes[1]) == ([], True)
    with Store(moved) as store:
        assert store.get("kept") == b"1" * LARGE
    assert len(list((moved / "blobs").iterdir())) == 2


def test_only_a_new_loss_stops_a_killed_directory_that_was_moved(tmp_path):
    with Store(tmp_path / "0") as store:
        store.put("large", b"1" * LARGE)
        store.put("small", b"abc")
    next((tmp_path / "0/blobs").iterdir()).unlink()
    with Store(tmp_path / "0") as store:
        killed_and_moved(store, tmp_path / "1")
    with Store(tmp_path / "1") as store:
        store.database.query("UPDATE blobs SET data = x'010203' WHERE size = 3")
        killed_and_moved(store, tmp_path / "2")
    with pytest.raises(ndwire.DataLoss, match="not whole: the tensor 'small'"):
        Store(tmp_path / "2")
    with Store(tmp_path / "2", recover=True) as store:
        killed_and_moved(store, tmp_path / "3")
    Store(tmp_path / "3").database.close()
    assert len(verify(tmp_path / "3").faults) == 2


def test_a_crash_is_not_taken_for_a_copy(tmp_path, caplog):
    with Store(tmp_path) as store:
        store.put("w", b"1" * LARGE)
        in_use = (tmp_path / "manifest/in-use").read_bytes()
    (tmp_path / "manifest/in-use").write_bytes(in_use)
    next((tmp_path / "blobs").iterdir()).unlink()
    with Store(tmp_path):
        (message,) = caplog.messages
    assert message.startswith("the tensor 'w' of 'anonymous' is damaged")
