"""Jobs whose items the server finds and reads in its mounts."""

import asyncio
import io
import json
import os
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import ndwire
from ndwire._jobs.submission import Submission
from ndwire.v1 import job_pb2, job_service_pb2_grpc
from support.servers import Server, command, eventually, fails

MIB = 1 << 20
X = np.random.default_rng(0).standard_normal((10, 4))


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    root = tmp_path_factory.mktemp("mount")
    flags = f"--mount=data={root}", "--memory-limit=48MiB"
    with Server(tmp_path_factory.mktemp("server"), *flags) as server:
        yield server, root
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def here(mounted):
    """A new folder in the shared server's mount, and its name there."""
    server, root = mounted
    (path := root / uuid.uuid4().hex[:8]).mkdir()
    return SimpleNamespace(
        server=server, jobs=server.client.jobs, path=path, name=f"data/{path.name}"
    )


def outcomes(job, folder):
    """Each item's value or error, by its key inside a folder."""
    return {item.key.removeprefix(f"{folder}/"): item.error or item.value for item in job.results()}


def assert_outcomes(job, folder, expected):
    found = outcomes(job, folder)
    assert list(found) == list(expected)
    for key, value in expected.items():
        if isinstance(value, str):
            assert found[key].reason == value, found[key]
            assert key.partition("[")[0].partition(":")[0] in str(found[key])
        else:
            assert_allclose(found[key], value, atol=1e-12, strict=True)


def disk_used(server):
    return server.metrics()["disk_used_bytes",]


def fill_every_core(jobs):
    """Submits a job that keeps later ones from starting until it is ended."""
    endless = [np.eye(2)] * os.cpu_count()
    return jobs.submit("spectral_norm", endless, attrs={"power_iters": 2**60}, priority=1)


def submit_until(monkeypatch, jobs, pages, *arguments, **options):
    """Submits, but is cut off after its first request and that many more."""
    send, left = Submission._send, iter(range(pages + 1))

    def limited(self, fill):
        if next(left, None) is None:
            raise InterruptedError
        return send(self, fill)

    with monkeypatch.context() as patch:
        patch.setattr(Submission, "_send", limited)
        with pytest.raises(InterruptedError):
            jobs.submit(*arguments, **options)


def test_each_tensor_that_passes_the_filters_is_an_item(here):
    (here.path / "deep").mkdir()
    np.save(here.path / "a.npy", np.asfortranarray(X))
    np.savez_compressed(here.path / "b.npz", w=X.astype(">f8"), empty=X[:0], one=np.float64(2))
    save_file({"fc.bias": X[0], "fc.weight": X.T.copy()}, here.path / "deep/m.safetensors")
    everything = {"a.npy": X, "b.npz:w": X, "b.npz:empty": X[:0], "b.npz:one": np.array(2.0)}
    everything |= {"deep/m.safetensors:fc.bias": X[0], "deep/m.safetensors:fc.weight": X.T}
    for globs, filters, keys in [
        (here.name, {}, everything),
        (f"{here.name}/**/*.safetensors", {"ndim": 2}, ["deep/m.safetensors:fc.weight"]),
        ([f"{here.name}/*.npz", f"{here.name}/a.*"], {"match": ["w", "a"]}, ["a.npy", "b.npz:w"]),
    ]:
        job = here.jobs.submit("negative", ndwire.Files(globs, **filters))
        assert_outcomes(job, here.name, {key: -everything[key] for key in keys})


def test_rows_and_blocks_have_their_keys(here):
    np.save(here.path / "a.npy", X)
    np.save(here.path / "b.npy", X[:2] + 1)
    job = here.jobs.submit("negative", ndwire.Files(here.name, split=True))
    rows = {f"a.npy[{i}]": -X[i] for i in range(10)} | {f"b.npy[{i}]": -1 - X[i] for i in (0, 1)}
    assert_outcomes(job, here.name, rows)
    job = here.jobs.submit("negative", ndwire.Files(here.name, block_rows=4))
    blocks = {"a.npy[0:4]": -X[:4], "a.npy[4:8]": -X[4:8], "a.npy[8:10]": -X[8:]}
    assert_outcomes(job, here.name, blocks | {"b.npy[0:2]": -1 - X[:2]})


def test_functions_are_traced_for_each_shape_and_a_wrong_one_fails_alone(here):
    for name, array in {"a": X, "b": X.T, "c": X[:3], "d": X}.items():
        np.save(here.path / f"{name}.npy", array)
    w = np.arange(4.0)
    job = here.jobs.submit(lambda x, w: x @ w + 1, ndwire.Files(here.name), shared={"w": w})
    found = outcomes(job, here.name)
    assert isinstance(found.pop("b.npy"), ndwire.InvalidArgument)
    for value, x in zip(found.values(), (X, X[:3], X), strict=True):
        assert_allclose(value, x @ w + 1)
    job = here.jobs.submit(lambda x: x[x > 0].sum(), ndwire.Files(f"{here.name}/a.npy", split=True))
    assert_allclose([item.value for item in job.results()], X.clip(0).sum(1))
    here.server.client.functions.publish("dot", lambda row: row @ w, (X[0],), batched=True)
    job = here.jobs.submit("dot", ndwire.Files(f"{here.name}/a.npy", split=True))
    assert_allclose([item.value for item in job.results()], X @ w)


def test_small_files_and_rows_run_as_stacks(here):
    for index in range(300):
        np.save(here.path / f"{index:03}.npy", X + index)
    for files, expected in [
        (ndwire.Files(here.name), [(X + index).sum() for index in range(300)]),
        (ndwire.Files(here.name, split=True), np.add.outer(np.arange(300) * 4, X.sum(1)).ravel()),
    ]:
        before = here.server.worker().completed
        assert_allclose([item.value for item in here.jobs.submit("sum", files).results()], expected)
        assert here.server.worker().completed - before < 15


def test_a_file_larger_than_memory_runs_in_blocks_and_is_copied_nowhere(here):
    array = np.arange(64 * MIB // 8).reshape(64, -1)
    np.save(here.path / "large.npy", array)
    np.save(here.path / "small.npy", X)
    client = here.server.client
    job = here.jobs.submit("sum", ndwire.Files(here.name))
    assert_outcomes(job, here.name, {"large.npy": "MEMORY_LIMIT", "small.npy": X.sum()})
    before, used = client.stats(), disk_used(here.server)
    job = here.jobs.submit("sum", ndwire.Files(f"{here.name}/large.npy", block_rows=2))
    assert disk_used(here.server) - used < MIB
    assert_array_equal([item.value for item in job.results()], array.reshape(32, -1).sum(1))
    after = client.stats()
    assert after.bytes_sent - before.bytes_sent < 2000
    assert after.bytes_received - before.bytes_received < 10_000


def test_a_file_that_is_unreadable_or_changes_after_listing_fails_alone(here, monkeypatch):
    for name in ("a", "changed", "cut", "deleted", "good", "replaced"):
        np.save(here.path / f"{name}.npy", X)
    (here.path / "bad.safetensors").write_bytes(b"no header")
    np.savez(here.path / "mixed.npz", text=np.array(["x"]), w=X[:5])
    # A last file of another shape holds the submission open, since it needs a graph.
    np.save(here.path / "z.npy", X[0, :2])
    arguments = lambda x: -x, ndwire.Files(here.name, block_rows=5)
    submit_until(monkeypatch, here.jobs, 1, *arguments, request_id=here.name)
    listing = job_pb2.SubmitJobRequest(request_id=here.name)
    stub = job_service_pb2_grpc.JobServiceStub(here.server.raw.channel)
    listing.files.selection.CopyFrom(arguments[1]._selection)
    graph = listing.graphs["g"]
    graph.item_inputs.append("x"), graph.outputs.append("y")
    graph.graph.nodes.add(op="negative", inputs=["x"], outputs=["y"])
    listing.files.choices.add(spec={"dtype": "DTYPE_FLOAT64", "shape": [5, 4]}, graph="g")
    assert [list(each.shape) for each in stub.SubmitJob(listing).needed] == [[2]]
    stamp = (here.path / "changed.npy").stat()
    np.save(here.path / "changed.npy", X + 1)
    os.utime(here.path / "changed.npy", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    os.truncate(here.path / "cut.npy", 200)
    (here.path / "deleted.npy").unlink()
    np.save(here.path / "new.npy", X + 1)
    (here.path / "new.npy").replace(here.path / "replaced.npy")
    listing.files.graph = "g"
    job = here.jobs.get(stub.SubmitJob(listing).job.id)
    found = outcomes(job, here.name)
    failed = {key: value for key, value in found.items() if isinstance(value, ndwire.Error)}
    halves = [
        f"{name}.npy[{rows}]"
        for name in ("changed", "cut", "deleted", "replaced")
        for rows in ("0:5", "5:10")
    ]
    assert set(failed) == {*halves, "bad.safetensors", "mixed.npz:text"}
    for key, cause in failed.items():
        assert f"{here.name}/{key.partition('[')[0].partition(':')[0]}" in str(cause)
    assert failed["changed.npy[0:5]"].reason == "FILE_CHANGED"
    assert len(found) - len(failed) == 6
    assert_array_equal(found["good.npy[5:10]"], -X[5:])
    assert_array_equal(found["mixed.npz:w[0:5]"], -X[:5])


def test_an_array_that_changes_between_two_pages_gives_no_values(here, monkeypatch):
    np.save(here.path / "a.npy", np.zeros(5000))
    arguments = "negative", ndwire.Files(here.name, split=True)
    submit_until(monkeypatch, here.jobs, 1, *arguments, request_id=here.name)
    np.save(here.path / "a.npy", np.ones(5000))
    job = here.jobs.submit(*arguments, request_id=here.name).wait(progress=False)
    assert (job.info.failed, job.info.succeeded) == (5000, 0)


@pytest.mark.parametrize(
    ("cut", "layout", "changed"),
    [
        ({"split": True}, {"zarr_format": 2}, [2, 3, 8, 9]),
        ({"block_rows": 1}, {"shards": (4, 4)}, [0, 1, 2, 3, 8, 9]),
    ],
)
def test_rows_of_a_zarr_array_fail_if_their_chunks_change(here, monkeypatch, cut, layout, changed):
    zarr = pytest.importorskip("zarr")
    array = zarr.create_array(
        here.path / "a.zarr", shape=X.shape, chunks=(2, 2), dtype="f8", **layout
    )
    array[:8] = X[:8]
    # Its rows fill the first page, so the submission can be cut off after that.
    np.save(here.path / "z.npy", np.ones(4096))
    arguments = "negative", ndwire.Files(here.name, **cut)
    submit_until(monkeypatch, here.jobs, 1, *arguments, request_id=here.name)
    array[2, 3] = array[9, 0] = 7
    items = list(here.jobs.submit(*arguments, request_id=here.name).results())
    assert [item.index for item in items if item.error] == changed
    assert {items[row].error.reason for row in changed} == {"FILE_CHANGED"}
    assert_array_equal([item.value.ravel() for item in items[4:8]], -X[4:8])


@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        (lambda name: ndwire.Files(f"{name}/*.npz"), ndwire.InvalidArgument, r"gives an item.*npz"),
        (lambda name: ndwire.Files(name, ndim=3), ndwire.InvalidArgument, "and ndim"),
        (lambda name: ndwire.Files("dta/*.npy"), ndwire.NotFound, "mount 'dta'"),
        (lambda name: ndwire.Files(f"{name}/../*"), ndwire.InvalidArgument, r"\.\."),
        (lambda name: ndwire.Files([]), ndwire.InvalidArgument, "at least one glob"),
        (lambda name: ndwire.Files(b"data"), ndwire.InvalidArgument, "must be text"),
        (lambda name: ndwire.Files(name, block_rows=0), ndwire.InvalidArgument, "block_rows"),
        (lambda n: ndwire.Files(n, split=True, block_rows=2), ndwire.InvalidArgument, "not both"),
    ],
)
def test_a_selection_of_nothing_is_refused_and_leaves_no_job(here, files, kind, words):
    np.save(here.path / "a.npy", X)
    with pytest.raises(kind, match=words):
        here.jobs.submit("negative", files(here.name), name=here.name)
    assert here.name not in [job.name for job in here.jobs.list()]


def test_a_request_id_that_found_nothing_can_be_used_again(here):
    with pytest.raises(ndwire.InvalidArgument, match="gives an item"):
        here.jobs.submit("negative", ndwire.Files(here.name), request_id=here.name)
    np.save(here.path / "a.npy", X)
    job = here.jobs.submit("negative", ndwire.Files(here.name), request_id=here.name)
    assert_outcomes(job, here.name, {"a.npy": -X})


def test_a_listing_resumes_after_a_crash_and_only_as_it_was(serve, restart, tmp_path, monkeypatch):
    (root := tmp_path / "files").mkdir()
    np.save(root / "a.npy", np.arange(9000))
    np.save(root / "b.npy", np.arange(6.0).reshape(3, 2))
    server, files = serve(mount := f"--mount=data={root}"), ndwire.Files("data", split=True)
    submit_until(monkeypatch, server.client.jobs, 2, lambda x: x + 1, files, request_id="r")
    jobs = restart(server, mount).client.jobs
    assert [job.info.items for job in jobs.list("submitting")] == [4096]
    with pytest.raises(ndwire.InvalidArgument, match="other files or filters"):
        jobs.submit(lambda x: x + 1, ndwire.Files("data/a.npy", split=True), request_id="r")
    with pytest.raises(ndwire.InvalidArgument, match="other files or filters"):
        jobs.submit(lambda x: x + 1, [X], request_id="r")
    with pytest.raises(ndwire.InvalidArgument, match="another body"):
        jobs.submit(lambda x: x + 2, files, request_id="r")
    job = jobs.submit(lambda x: x + 1, files, request_id="r")
    assert [item.value.tolist() for item in job.results()] == [
        *range(1, 9001),
        [1, 2],
        [3, 4],
        [5, 6],
    ]
    assert jobs.submit(lambda x: x + 1, files, request_id="r").id == job.id


def test_the_server_refuses_a_request_that_does_not_fit_the_listing(here):
    np.save(here.path / "a.npy", X)
    stub = job_service_pb2_grpc.JobServiceStub(here.server.raw.channel)

    def submit(glob=here.name, last=False, **fields):
        files = {"selection": {"globs": [glob]}, **fields}
        return stub.SubmitJob(
            job_pb2.SubmitJobRequest(request_id=here.name, files=files, last=last)
        )

    assert [list(each.shape) for each in submit().needed] == [[10, 4]]
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "other files"):
        submit("data")
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "no graph 'g'"):
        submit(graph="g")
    with fails("INVALID_ARGUMENT", "BAD_MESSAGE", "a graph or a failure"):
        submit(choices=[{}])
    with fails("INVALID_ARGUMENT", "BAD_MESSAGE", "takes the place"):
        submit(last=True)


def test_a_job_is_held_up_while_its_tenant_lacks_the_mount(serve, restart, tmp_path):
    (root := tmp_path / "files").mkdir()
    np.save(root / "a.npy", X)
    token, mount = "a-token-for-loopback-alone", f"--mount=data={root}"
    (tmp_path / "tokens").write_text(f"ada:{token}\nbob:another-{token}")
    tokens = f"--tokens={tmp_path / 'tokens'}"
    server = serve(tokens, mount, token=token)
    blocker = fill_every_core(server.client.jobs)
    job = server.client.jobs.submit("negative", ndwire.Files("data"))
    for flags in ([], [mount, "--mount-tenants=data=bob"]):
        server = restart(server, tokens, *flags, signal=15, token=token)
        server.client.jobs.get(blocker.id).cancel()
        job = server.client.jobs.get(job.id)
        with pytest.raises(ndwire.NotFound, match=r"held up.*mount 'data'"):
            job.wait(progress=False)
    job = restart(server, tokens, mount, signal=15, token=token).client.jobs.get(job.id)
    assert_outcomes(job, "data", {"a.npy": -X})


def test_opened_files_among_ordinary_items_are_read_when_they_run(here):
    array = np.arange(MIB // 2).reshape(4, -1)
    np.savez(here.path / "pair.npz", old=array, new=3 * array)
    old, new = (here.server.client.files.open(f"{here.name}/pair.npz:{n}") for n in ("old", "new"))
    items = [(new, old), (new[1:3], old[:2]), (new[2:4], old[:2]), (new, 1), (old, array[0])]
    used = disk_used(here.server)
    job = here.jobs.submit(lambda a, b: (a - b).sum(), items)
    assert disk_used(here.server) - used < 2 * MIB
    local = [(3 * array, array), (3 * array[1:3], array[:2]), (3 * array[2:4], array[:2])]
    local += [(3 * array, 1), (array, array[0])]
    assert [item.value for item in job.results()] == [(a - b).sum() for a, b in local]


def test_asyncio_submits_files(here):
    np.save(here.path / "a.npy", X)

    async def main():
        async with ndwire.aio.connect(here.server.address) as client:
            job = await client.jobs.submit("negative", ndwire.Files(here.name))
            return [item.value async for item in job.results()]

    assert_array_equal(asyncio.run(main()), [-X])


@pytest.mark.parametrize("on_server", [True, False])
def test_the_command_cuts_blocks_from_the_servers_files_or_its_own(here, on_server):
    np.save(here.path / "a.npy", X)
    where = ["--on-server", f"{here.name}/*.npy"] if on_server else [here.path]
    env = {"NDWIRE_ADDRESS": here.server.address}
    done = command("job", "submit", "sum", *where, "axis=0", "--block-rows=6", "--json", env=env)
    assert done.returncode == 0, done.stderr
    job = here.jobs.get(json.loads(done.stdout)["id"])
    assert_outcomes(job, here.name, {"a.npy[0:6]": X[:6].sum(0), "a.npy[6:10]": X[6:].sum(0)})


@pytest.mark.system
def test_a_job_waits_for_a_store_that_is_down(serve, tmp_path):
    from support.s3 import S3

    with S3(tmp_path) as s3:
        for index in range(40):
            np.save(content := io.BytesIO(), X + index)
            s3.store.put(f"in/{index:02}.npy", content.getvalue())
        server = serve(f"--mount=data={s3.url('in')}", env=s3.env)
        jobs = server.client.jobs
        blocker = fill_every_core(jobs)
        job = jobs.submit("negative", ndwire.Files("data"))
        s3.is_down = True
        blocker.delete()
        with pytest.raises(ndwire.Unavailable, match=r"held up.*mount 'data'"):
            job.wait(progress=False)
        s3.is_down, s3.drops, s3.throttles = False, 2, 2
        eventually(lambda: job.refresh().succeeded == 40)
        assert_outcomes(job, "data", {f"{index:02}.npy": -X - index for index in range(40)})
