"""A writable mount's files appear whole or not at all, and only inside it."""

import errno
import os

import numpy as np
import pytest

import ndwire
from ndwire_server.base.mounting import MountSetting
from ndwire_server.storage.mounts.mounts import Mounts


@pytest.fixture(params=["unnamed drafts", "named drafts"])
def out(request, tmp_path, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "out").mkdir()
    return Mounts([MountSetting("out", str(tmp_path / "out"), True)]).resolve("", "out")


def test_a_file_appears_whole(out, tmp_path):
    path, file = out / "a" / "b" / "c", tmp_path / "out/a/b/c"

    def pieces(before):
        yield b"new "
        assert (file.read_bytes() if file.exists() else None) == before
        yield np.frombuffer(b"text", "u2").reshape(2, 1)

    assert path.write(pieces(None), replace=False)
    assert not path.write([b"other"], replace=False)
    assert file.read_bytes() == b"new text"
    assert path.write([b"old"])
    assert path.write(pieces(b"old"))
    assert file.read_bytes() == b"new text"
    for _ in range(2):
        path.delete()
    assert list(file.parent.iterdir()) == []


def test_a_failed_write_changes_nothing(out, tmp_path):
    def pieces():
        yield b"part"
        raise OSError(errno.ENOSPC, "No space left on device", str(tmp_path))

    (out / "c").write([b"old"])
    with pytest.raises(ndwire.ResourceExhausted, match=r"^'out/c' cannot be written: No space"):
        (out / "c").write(pieces())
    assert [each.read_bytes() for each in (tmp_path / "out").iterdir()] == [b"old"]


def test_no_link_is_followed_out(out, tmp_path):
    (tmp_path / "kept").write_bytes(b"kept")
    (tmp_path / "out/up").symlink_to("..")
    for path in (out / "up" / "kept", out / "up" / "new" / "x", out / ".." / "kept", out):
        for change in (lambda path: path.write([b"x"]), type(path).delete):
            with pytest.raises(ndwire.InvalidArgument) as caught:
                change(path)
            assert caught.value.reason == "BAD_PATH"
    (tmp_path / "out/soft").symlink_to("../kept")
    (tmp_path / "out/hard").hardlink_to(tmp_path / "kept")
    for name in ("soft", "hard"):
        (out / name).write([b"x"])
        assert (tmp_path / "out" / name).read_bytes() == b"x"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["kept", "out"]
    assert (tmp_path / "kept").read_bytes() == b"kept"


def test_a_link_that_appears_just_after_the_check_leads_nowhere(out, tmp_path, monkeypatch):
    (tmp_path / "kept").write_bytes(b"kept")
    (tmp_path / "out/way").symlink_to("inner")
    inner, resolve = tmp_path / "out/inner", os.path.realpath

    def resolve_and_swap(path):
        real = resolve(path)
        inner.rmdir()
        inner.symlink_to("..")
        return real

    path = out / "way" / "kept"
    for use in (path.open, path.delete, path.parent.children, lambda: path.write([b"x"])):
        inner.mkdir()
        with monkeypatch.context() as patch:
            patch.setattr(os.path, "realpath", resolve_and_swap)
            with pytest.raises((OSError, ndwire.InvalidArgument), match=r"Not a directory|links"):
                use()
        inner.unlink()
    assert (tmp_path / "kept").read_bytes() == b"kept"


def test_a_read_only_mount_refuses(tmp_path):
    (tmp_path / "x").write_bytes(b"kept")
    path = Mounts([MountSetting("data", str(tmp_path))]).resolve("", "data/x")
    for change in (lambda: path.write([b"new"]), path.delete):
        with pytest.raises(ndwire.PermissionDenied, match="the mount 'data' is read-only"):
            change()
    assert (tmp_path / "x").read_bytes() == b"kept"
