"""A retry of a job over mounted files, which it reads as they are now."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ndwire
from support.output_folders import assert_holds
from support.servers import Server

EYE, ZERO = np.eye(2), np.zeros((2, 2))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("mount")


@pytest.fixture(scope="module")
def client(tmp_path_factory, root):
    with Server(tmp_path_factory.mktemp("server"), f"--mount-rw=m={root}") as server:
        yield server.client


@pytest.fixture
def folder(root, request):
    (path := root / request.node.name.replace("[", "-").strip("]")).mkdir()
    return path


def files(folder, *globs, **filters):
    return ndwire.Files([f"m/{folder.name}/{glob}" for glob in globs or ["*"]], **filters)


def outcomes(job):
    """Each item's value or reason, with its key inside the test's folder."""
    return [
        (x.key.split("/", 2)[2], x.error.reason if x.error else x.value.tolist())
        for x in job.wait(30, progress=False).results()
    ]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20])


def test_a_checkpoint_that_is_downloaded_again_joins_the_output(client, folder):
    tensors = {"a.w": 2 * EYE, "a.bias": np.ones(2), "b.w": 4 * np.eye(3), "skipped": EYE}
    for name in ("1", "2", "3"):
        save_file(tensors, folder / f"{name}.safetensors")
    cut_short(folder / "2.safetensors")
    np.savez(folder / "4.npz", **{"good.w": EYE, "singular.w": ZERO})
    output = f"m/{folder.name}-out"
    job = client.jobs.submit("inv", files(folder, match="*.*w", ndim=2), output=output)
    failed = [("2.safetensors", "BAD_FILE"), ("4.npz:singular.w", "BAD_VALUE")]
    assert [each for each in outcomes(job) if isinstance(each[1], str)] == failed
    second = job.retry()
    assert outcomes(second) == failed
    with pytest.raises(ndwire.Error, match=f"last written by job '{second.id}'"):
        job.retry()
    save_file(tensors, folder / "2.safetensors")
    np.savez(folder / "4.npz", **{"good.w": ZERO, "singular.w": np.eye(4)})
    third = client.jobs.get(second.id).retry()
    keys = ["2.safetensors:a.w", "2.safetensors:b.w", "4.npz:singular.w"]
    assert sorted(key for key, _ in outcomes(third)) == keys
    want = {
        f"{n}.safetensors:{x}": np.linalg.inv(tensors[x]) for n in "123" for x in ("a.w", "b.w")
    }
    want |= {"4.npz:good.w": EYE, "4.npz:singular.w": np.eye(4)}
    written = folder.with_name(f"{folder.name}-out")
    metadata = assert_holds(written, {f"m/{folder.name}/{key}": x for key, x in want.items()})
    assert (metadata["failed"], (written / "failures.jsonl").exists()) == (0, False)


@pytest.mark.parametrize("cut", ["split", "blocks"])
def test_rows_stay_the_same_rows(client, folder, cut):
    stack = np.arange(1.0, 9).reshape(8, 1, 1)
    np.save(folder / "x.npy", stack * np.reshape([1, 0, 0, 1, 1, 1, 0, 0], (8, 1, 1)))
    options = {"split": True} if cut == "split" else {"block_rows": 2}
    job = client.jobs.submit("inv", files(folder, **options)).wait(30, progress=False)
    np.save(folder / "x.npy", stack[:7].astype("f4"))
    rows = {"1": 1, "2": 2, "6": 6} if cut == "split" else {"0:2": slice(2), "2:4": slice(2, 4)}
    want = [(f"x.npy[{key}]", (1 / stack.astype("f4")[at]).tolist()) for key, at in rows.items()]
    last = "x.npy[7]" if cut == "split" else "x.npy[6:8]"
    assert outcomes(again := job.retry()) == [*want, (last, "BAD_ARGUMENT")]
    np.save(folder / "x.npy", stack)
    assert outcomes(again.retry()) == [
        (last, (1 / (stack[7] if cut == "split" else stack[6:])).tolist())
    ]


def test_a_file_may_give_more_items_than_fit_in_a_batch(client, folder):
    for name in "abc":
        (folder / f"{name}.npy").write_bytes(b"junk")
    job = client.jobs.submit("negative", files(folder, split=True)).wait(30, progress=False)
    np.save(folder / "a.npy", np.arange(4095))
    (folder / "b.npy").unlink()
    np.save(folder / "c.npy", np.arange(5000))
    np.save(folder / "new.npy", EYE)
    rows = [[(f"{x}.npy[{i}]", -i) for i in range(n)] for x, n in (("a", 4095), ("c", 5000))]
    assert outcomes(job.retry()) == [*rows[0], ("b.npy", "NO_SUCH_FILE"), *rows[1]]


def test_a_tensor_that_no_longer_passes_the_filters_is_no_item(client, folder):
    np.savez(folder / "x.npz", a=ZERO, b=ZERO, c=ZERO)
    job = client.jobs.submit("inv", files(folder, ndim=2)).wait(30, progress=False)
    np.savez(folder / "x.npz", a=np.ones(2), b=EYE)
    assert outcomes(job.retry()) == [("x.npz:b", EYE.tolist()), ("x.npz:c", "NO_SUCH_FILE")]


def test_a_file_gives_only_the_tensors_that_its_glob_names(client, folder):
    (folder / "x.npz").write_bytes(b"junk")
    job = client.jobs.submit("sum", files(folder, "x.npz:w*")).wait(30, progress=False)
    np.savez(folder / "x.npz", w=EYE, other=EYE)
    assert outcomes(job.retry()) == [("x.npz:w", 2)]


@pytest.mark.parametrize("fault", ["shards", "shards of an index", "index", "named index"])
def test_a_sharded_model_ends_up_with_each_tensor_once(client, folder, fault):
    shards = {f"w{n}": f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
    index = folder / "model.safetensors.index.json"

    def download(names):
        for name in names:
            save_file({name: EYE}, folder / shards[name])
        if fault != "shards":
            index.write_text(json.dumps({"weight_map": shards}))

    download(["w1"] if "shards" in fault else shards)
    if "shards" not in fault:
        cut_short(index)
    job = client.jobs.submit("sum", files(folder, index.name if fault == "named index" else ""))
    first = outcomes(job)
    again = job.retry()
    assert len(outcomes(again)) == again.info.failed == job.info.failed > 0
    download(shards)
    good = [each for each in first if each[1] == 2] + outcomes(again.retry())
    assert good == [(f"{shard}:{name}", 2) for name, shard in shards.items()]


@pytest.mark.parametrize(
    ("globs", "missing"),
    [
        (["*index*"], []),
        (["**/*.json"], ["w2"]),
        (["model.safetensors.index.json", "model-00001-*"], []),
        (["*.json", "*.safetensors:w1"], []),
        (["", "model.safetensors.index.json"], []),
        ([""], ["w2"]),
    ],
)
@pytest.mark.parametrize("has_variant", [False, True])
def test_a_mended_index_adds_just_the_tensors_that_were_left_out(
    client, folder, globs, missing, has_variant
):
    shards = {f"w{n}": f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
    index, expected = folder / "model.safetensors.index.json", [*shards]
    if has_variant:
        save_file({"half": EYE}, folder / "fp16.safetensors")
        variant = json.dumps({"weight_map": {"half": "fp16.safetensors"}})
        (folder / "model.safetensors.index.fp16.json").write_text(variant)
        expected += ["half"] * (globs[0] != index.name)

    def download(names):
        for name in names:
            save_file({name: EYE}, folder / shards[name])
        index.write_text(json.dumps({"weight_map": shards}))

    download(shards.keys() - missing)
    cut_short(index)
    job = client.jobs.submit("sum", files(folder, *globs))
    first = [key for key, value in outcomes(job) if value == 2]
    download(missing)
    again = outcomes(job.retry())
    assert {value for _, value in again} <= {2}
    keys = first + [key for key, _ in again]
    assert sorted(key.partition(":")[2] for key in keys) == sorted(expected)


def test_each_name_that_an_index_lacks_fails_alone_and_is_retried_alone(client, folder):
    index = folder / "model.safetensors.index.json"

    def save(names):
        for name in names:
            save_file({name: EYE}, folder / f"{name}.safetensors")
        index.write_text(json.dumps({"weight_map": {x: f"{x}.safetensors" for x in names}}))

    save("a")
    job = client.jobs.submit("sum", files(folder, *(f"{index.name}:{x}" for x in "abc")))
    failed = [(f"{index.name}:{x}", "BAD_FILE") for x in "bc"]
    assert outcomes(job) == [("a.safetensors:a", 2), *failed]
    save("ab")
    assert outcomes(job.retry()) == [(f"{index.name}:b", 2), failed[1]]


def test_a_new_shape_is_traced_by_the_job_that_has_the_function(serve, restart, tmp_path):
    (folder := tmp_path / "mount/in").mkdir(parents=True)
    server = serve(flag := f"--mount=m={folder.parent}")
    client, offset = server.client, np.arange(3.0)
    np.save(folder / "a.npy", np.ones(1))
    for name in "bcd":
        (folder / f"{name}.npy").write_bytes(b"junk")
    client.tensors.put("scale", 2.0)

    def f(x, scale):
        return x.sum() / len(x) * scale + offset[: len(x)] * x

    job = client.jobs.submit(f, files(folder), shared={"scale": "scale"}).wait(30, progress=False)
    client.tensors.delete("scale")
    restart(server, flag)
    for name, size in {"b": 1, "c": 3, "d": 4}.items():
        np.save(folder / f"{name}.npy", np.ones(size))
    elsewhere = client.jobs.get(job.wait(progress=False).id).retry()
    assert outcomes(elsewhere)[:2] == [("b.npy", [2]), ("c.npy", "BAD_ARGUMENT")]
    assert "never traced for float64[3]" in str(next(elsewhere.results(1)).error)
    for _ in range(2):
        want = [("b.npy", [2]), ("c.npy", [2, 3, 4]), ("d.npy", "BAD_ARGUMENT")]
        assert outcomes(again := job.retry()) == want
    np.save(folder / "d.npy", np.ones(2))
    assert outcomes(again.retry()) == [("d.npy", [2, 3])]


def test_tensors_that_a_client_opened_are_read_again_if_they_have_their_forms(client, folder):
    for name in "ab":
        np.save(folder / f"{name}.npy", ZERO)
    keys = [f"m/{folder.name}/{name}.npy" for name in "ab"]
    job = client.jobs.submit("inv", {key: client.files.open(key) for key in keys})
    assert outcomes(job) == [("a.npy", "BAD_VALUE"), ("b.npy", "BAD_VALUE")]
    np.save(folder / "a.npy", EYE)
    np.save(folder / "b.npy", np.eye(3))
    assert outcomes(job.retry()) == [("a.npy", EYE.tolist()), ("b.npy", "FILE_CHANGED")]
