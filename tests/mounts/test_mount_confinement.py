"""Clients reach only what is inside the mounts that they may use, and learn nothing of the rest."""

import json
import os
import threading
from collections import Counter

import numpy as np
import pytest
import zarr
from safetensors.numpy import save_file

import ndwire
from ndwire.v1 import run_pb2
from support.servers import command, fails
from support.tenants import as_tenant

INSIDE, SECRET = np.zeros(3), np.full(3, 7.0)


@pytest.fixture(scope="module")
def secret(mounted):
    np.save(path := mounted.folder / "outside/w.npy", SECRET)
    return path


def refusal(mounted, key, client=None):
    with pytest.raises(ndwire.Error) as caught:
        (client or mounted.client).files.open(key).numpy()
    if str(mounted.folder) not in key:
        assert str(mounted.folder) not in str(caught.value)
    return caught.value


def call_on(mounted, path):
    mounted.raw.stub.Call(run_pb2.CallRequest(op="sum", inputs={"x": {"file": {"path": path}}}))


def test_no_path_leaves_its_mount(mounted, secret):
    for path in (
        "data/../outside/w.npy",
        "../outside/w.npy",
        "data/x/../../outside/w.npy",
        "data/..\\outside\\w.npy",
        "data\\..\\outside\\w.npy",
        "data/w.npy\0",
        str(secret),
        f"file://{secret}",
        f"{mounted.http}/healthz",
        "s3://bucket/w.npy",
        "data/" + "a/" * 3000,
        "",
    ):
        assert isinstance(refusal(mounted, path), ndwire.InvalidArgument), path
        with fails("INVALID_ARGUMENT", "BAD_PATH"):
            call_on(mounted, path)
        try:
            assert all(each.error for each in mounted.client.files.list(path)), path
        except ndwire.InvalidArgument:
            continue
    for path in (f"data/{secret}", "data/%2e%2e/outside/w.npy", "data/~/w.npy"):
        assert refusal(mounted, path).reason == "NO_SUCH_FILE"


def test_links_work_only_if_they_stay_inside(mounted, here, secret):
    np.save(here / "w.npy", INSIDE)
    np.save(mounted.folder / "private/w.npy", SECRET)
    inside = {"near.npy": "w.npy", "far.npy": here / "w.npy", "same": f"../{here.name}"}
    outside = {
        "absolute.npy": secret,
        "relative.npy": "../../outside/w.npy",
        "twice.npy": "relative.npy",
        "other_mount.npy": "../../private/w.npy",
        "gone.npy": secret.with_name("gone.npy"),
        "folder": secret.parent,
    }
    for name, target in (inside | outside | {"loop.npy": "loop.npy"}).items():
        (here / name).symlink_to(target)
    files, at = mounted.client.files, f"data/{here.name}/"
    for name in ("near.npy", "far.npy", "same/same/near.npy"):
        assert files.open(at + name).tolist() == INSIDE.tolist()
    for name in (*outside, "folder/w.npy", "folder/gone.npy"):
        failure = refusal(mounted, at + name)
        assert failure.reason == "BAD_PATH"
        assert "leads out of its mount" in str(failure)
    assert refusal(mounted, at + "loop.npy").reason == "BAD_FILE"
    listed = files.list([at + "**", at + "folder/*", at + "f*/*.npy"])
    assert [x.key.removeprefix(at) for x in listed if not x.error] == [
        "far.npy",
        "near.npy",
        "w.npy",
    ]
    assert not any(str(mounted.folder) in str(x.error) or "folder/w" in x.key for x in listed)


def test_a_shard_index_cannot_lead_out(mounted, here, secret):
    save_file({"w": SECRET}, shard := secret.with_suffix(".safetensors"))
    (here / "link").symlink_to(secret.parent)
    for name in (str(shard), "../../outside/w.safetensors", "link/w.safetensors"):
        (here / "m.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
        key = f"data/{here.name}/m.safetensors.index.json"
        with pytest.raises(ndwire.InvalidArgument, match=r"outside its folder|leads out"):
            mounted.client.files.open(f"{key}:w")
        assert all(each.error for each in mounted.client.files.list(key))


def test_a_zarr_chunk_cannot_lead_out(mounted, here, secret):
    zarr.create_array(here / "z.zarr", data=np.ones((2, 3)), chunks=(1, 3), compressors=None)
    (chunk := secret.with_name("chunk")).write_bytes(SECRET.tobytes())
    (here / "z.zarr/c/1/0").unlink()
    (here / "z.zarr/c/1/0").symlink_to(chunk)
    assert mounted.client.files.open(f"data/{here.name}/z.zarr")[0].tolist() == [1, 1, 1]
    assert "leads out" in str(refusal(mounted, f"data/{here.name}/z.zarr"))


def test_a_mount_whose_folder_is_gone_may_come_back(mounted):
    folder = mounted.folder / "out"
    np.save(folder / "w.npy", INSIDE)
    w = mounted.client.files.open("out/w.npy")
    folder.rename(away := folder.with_name("away"))
    try:
        assert refusal(mounted, "out/w.npy").reason == "MOUNT_FAILED"
        with pytest.raises(ndwire.Unavailable, match="'out' is unavailable"):
            mounted.client.files.list("out/*")
    finally:
        away.rename(folder)
    assert w.tolist() == INSIDE.tolist()


def test_a_link_that_is_swapped_in_is_never_followed(mounted, here, secret):
    (here / "real").mkdir()
    np.save(here / "real/w.npy", INSIDE)
    (here / "evil").symlink_to(secret.parent)
    (here / "way.npy").symlink_to("x/w.npy")
    is_done, outcomes = threading.Event(), Counter()

    def swap():
        while not is_done.is_set():
            for name in ("real", "evil"):
                (here / name).rename(here / "x")
                is_done.wait(0.0002)
                (here / "x").rename(here / name)

    (swapper := threading.Thread(target=swap)).start()
    try:
        while outcomes.total() < 200 or not (outcomes[0] and outcomes["BAD_PATH"]):
            key = f"data/{here.name}/" + ("x/w.npy", "way.npy")[outcomes.total() % 2]
            try:
                outcomes[float(mounted.client.files.open(key).sum())] += 1
            except ndwire.Error as failure:
                outcomes[failure.reason] += 1
    finally:
        is_done.set()
        swapper.join()
    assert outcomes.keys() <= {0, "BAD_PATH", "BAD_FILE", "NO_SUCH_FILE"}


def test_a_hugging_face_cache_works(mounted, here):
    repository, store = here / "models--org--name", here / "blobs/ab"
    for folder in (repository / "blobs", repository / "snapshots/0123", store):
        folder.mkdir(parents=True)
    save_file({"w": INSIDE}, store / "abcd")
    (repository / "blobs/ef01").symlink_to("../../blobs/ab/abcd")
    (repository / "snapshots/0123/model.safetensors").symlink_to("../../blobs/ef01")
    (found,) = mounted.client.files.list(f"data/{here.name}")
    assert found.key.endswith("/models--org--name/snapshots/0123/model.safetensors:w")
    assert mounted.client.files.open(found.key).tolist() == INSIDE.tolist()


def test_odd_files_fail_alone_and_never_block(mounted, here):
    os.mkfifo(here / "pipe.npy")
    np.save(here / "w.npy", INSIDE)
    for name in ("back\\slash.npy", "line\n.npy", os.fsdecode(b"\xff.npy")):
        np.save(here / name, INSIDE)
    assert "no regular file" in str(refusal(mounted, f"data/{here.name}/pipe.npy"))
    assert refusal(mounted, f"data/{here.name}/pipe.npy/w.npy").reason == "NO_SUCH_FILE"
    listed = mounted.client.files.list(f"data/{here.name}")
    assert [each.key for each in listed if not each.error] == [f"data/{here.name}/w.npy"]
    assert len(listed) == 5


def test_a_mount_that_one_may_not_use_looks_like_none(mounted):
    np.save(mounted.folder / "private/v.npy", SECRET)
    w = mounted.client.files.open("private/v.npy")
    assert w.tolist() == SECRET.tolist()
    assert "private" not in mounted.get("/metrics")[1]
    with as_tenant(mounted, "bob") as bob:
        hidden, absent = (refusal(mounted, f"{name}/v.npy", bob) for name in ("private", "privaty"))
        assert hidden.reason == "NO_SUCH_MOUNT"
        assert str(hidden) == str(absent).replace("privaty", "private")
        assert bob.files.list("p*/*.npy") == []
        with pytest.raises(ndwire.NotFound):
            bob.files.list("private/*")
        # Not even with all that the server told another, and has cached.
        stolen = ndwire.RemoteArray(bob.put(0)._value.session.put_file(w._value.file))
        for use in (stolen.numpy, lambda: bob.tensors.put("stolen", stolen)):
            with pytest.raises(ndwire.NotFound, match="unknown mount 'private'"):
                use()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mount=a", "--mount takes NAME=PATH_OR_URL, not 'a'"),
        ("--mount-rw=a/b=files", "--mount-rw: a mount's name is"),
        ("--mount=a=files --mount-rw=a=files", "two mounts named 'a'"),
        ("--mount=a=gone", "--mount a: 'gone' cannot be listed: No such file or directory"),
        ("--mount=a=files/file", "cannot be listed: Not a directory"),
        ("--mount=a=gs://bucket", "a folder or an s3:// URL, and not 'gs://'"),
        ("--mount=a=files --mount-tenants=b=ada", "unknown mount 'b'"),
        ("--mount=a=files --mount-tenants=a=ada,", "a tenant's name is empty"),
        ("--mount=a=files --mount-tenants=a=ada", "needs --tokens or --tls-client-ca"),
        ("--mount=a=.", "holds or lies in the data directory"),
        ("--mount=a=link", "holds or lies in the data directory"),
    ],
)
def test_bad_flags_stop_the_start(tmp_path, flags, cause):
    for folder in ("files", "state/blobs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "files/file").touch()
    (tmp_path / "link").symlink_to("state/blobs")
    own = "--listen=127.0.0.1:0", "--data-dir=state", "--devices=cpu"
    result = command("serve", *own, *flags.split(), cwd=tmp_path)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_a_worker_checks_its_mounts_before_it_joins(tmp_path):
    result = command("worker", "tcp://127.0.0.1:1", "--mount=a=gone", cwd=tmp_path)
    assert result.returncode == 1
    assert "--mount a: 'gone' cannot be listed" in result.stderr
