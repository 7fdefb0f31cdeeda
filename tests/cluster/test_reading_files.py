"""Workers read a job's files for themselves, and the server reads those that they cannot."""

import json
import os
import shutil

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import ndwire
from ndwire._formats.paths import without_inode
from support.clusters import Cluster, await_members
from support.servers import Server

ARRAYS = [np.arange(1 << 17) + index for index in range(16)]
BYTES = sum(array.nbytes for array in ARRAYS)
SUMS = [array.sum() for array in ARRAYS]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    (root / "real").mkdir()
    for index, array in enumerate(ARRAYS):
        np.save(root / f"real/{index:02}.npy", array)
    # A decoy has the same names, sizes and mtimes, and one other element.
    shutil.copytree(root / "real", root / "decoy")
    for path in (root / "decoy").iterdir():
        status, array = path.stat(), np.load(path)
        array[len(array) // 3] += 1
        np.save(path, array)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    (root / "decoy/03.npy").unlink()
    (root / "changing").mkdir()
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    """One of its two workers has mounts, of which `other` is not the server's."""
    folder = tmp_path_factory.mktemp("cluster")
    own = [["data", f"{root}/real"], ["other", f"{root}/decoy"], ["changing", f"{root}/changing"]]
    flags = [f"--mount={name}={root}/real" for name in ("data", "other", "unshared")]
    with Cluster(folder) as cluster:
        cluster.add(1, env={"DASK_NDWIRE__MOUNTS": json.dumps(own)})
        cluster.add(1)
        flags += [f"--mount=changing={root}/changing", f"--cluster={cluster.address}"]
        with Server(folder, *flags) as server:
            await_members(server, 2)
            # The first job has the server import and compile.
            list(server.client.jobs.submit("sum", ndwire.Files("unshared/00.npy")).results())
            yield server
            assert "Traceback" not in server.log, server.log
            assert not server.worker().completed


def sums_and_bytes(server, files):
    """A job's values, and the bytes that the server's process read from files for it."""
    process = psutil.Process(server.process.pid)
    before = process.io_counters().read_chars
    values = [item.value for item in server.client.jobs.submit("sum", files).results()]
    return values, process.io_counters().read_chars - before


def test_the_data_bypasses_the_server_if_a_worker_has_the_mount(server):
    counted = server.metrics()["mount_bytes_total", "read", "data"]
    values, read = sums_and_bytes(server, ndwire.Files("data"))
    assert_array_equal(values, SUMS)
    assert read < BYTES / 20
    assert server.metrics()["mount_bytes_total", "read", "data"] - counted >= BYTES
    values, read = sums_and_bytes(server, ndwire.Files("data/0[01].npy", block_rows=64))
    assert_array_equal(values, np.reshape(ARRAYS[:2], (-1, 64)).sum(1))


def test_the_server_reads_and_sends_what_no_worker_has(server):
    values, read = sums_and_bytes(server, ndwire.Files("unshared"))
    assert_array_equal(values, SUMS)
    assert read >= BYTES


def test_a_workers_mount_with_other_files_is_not_believed(server):
    for _ in range(2):
        assert_array_equal(sums_and_bytes(server, ndwire.Files("other"))[0], SUMS)
    assert server.log.count("cannot read in ['other'] what the server can") == 1


def test_a_bad_file_fails_alone_and_is_not_held_against_the_worker(server, root):
    for name in "abc":
        np.savez_compressed(root / f"changing/{name}.npz", x=ARRAYS[0])
    with (root / "changing/b.npz").open("r+b") as file:
        file.seek(50_000)
        file.write(bytes(1000))
    a, b, c = server.client.jobs.submit("sum", ndwire.Files("changing")).results()
    assert a.value == c.value == SUMS[0]
    assert "changing/b.npz" in str(b.error)
    assert "['changing']" not in server.log


@pytest.mark.parametrize(
    ("ours", "is_same"),
    [
        ("7-80-5f5e101-5f5e103", True),
        ("9-80-5f5e101-5f5e103", True),
        ("7-81-5f5e101-5f5e103", False),
        ("7-80-5f5e102-5f5e103", False),
        ("7-80-5f5e101-5f5e104", False),
        ('"an-etag"', False),
    ],
)
def test_another_host_may_number_inodes_differently(ours, is_same):
    assert (without_inode("7-80-5f5e101-5f5e103") == without_inode(ours)) == is_same
    # Times in whole seconds could be those of two files.
    assert without_inode("7-80-3b9aca00-3b9aca00") != without_inode("9-80-3b9aca00-3b9aca00")
