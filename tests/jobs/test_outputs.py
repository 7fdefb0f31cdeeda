"""Jobs that write their results to a folder of a mount."""

import asyncio
import json
import os
import re
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
from safetensors import safe_open

import ndwire
from ndwire._jobs.output_tree import output_paths
from ndwire.ops.dtypes import DTYPES
from support.numerics import assert_same
from support.output_folders import (
    INDEX,
    assert_complete,
    assert_holds,
    mixed_items,
    read_failures,
    read_shards,
)
from support.servers import ROOT, SCRIPTS, Server, command, eventually
from support.stores import contents
from support.tenants import token_flag

MIB = 1 << 20
ENDLESS = {"attrs": {"power_iters": 10**12}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def server(tmp_path_factory, root):
    mounts = f"--mount-rw=out={root}", f"--mount-rw=alias={root}", f"--mount=data={root}"
    options = {"program": SCRIPTS / "small_shards.py", "env": {"SHARD_TENSORS": "2000"}}
    with Server(tmp_path_factory.mktemp("server"), *mounts, **options) as server:
        yield server


def run(client, *arguments, **options):
    return client.jobs.submit(*arguments, **options).wait(60, progress=False)


def test_many_small_results_go_to_several_shards_and_come_back(server, client, root):
    items = np.random.default_rng(0).normal(size=(7000, 2, 2))
    items[[5, 6, 4500]] = 0
    job = run(client, "inv", items, output="out/many/")
    assert (job.state, job.info.output) == ("completed_with_failures", "out/many")
    results = list(job.results())
    good = {item.key: item.value for item in results if not item.error}
    np.testing.assert_allclose([*good.values()], np.linalg.inv(np.delete(items, [5, 6, 4500], 0)))
    metadata = assert_holds(root / "many", good)
    assert (metadata["job"], metadata["failed"], metadata["shards"] > 1) == (job.id, 3, True)
    failed = [(x.index, x.key, x.error.reason, str(x.error)) for x in results if x.error]
    assert [tuple(each.values()) for each in read_failures(root / "many")] == failed
    assert [item.index for item in job.results(failed=True)] == [5, 6, 4500]
    status = command("job", "status", job.id, f"--address={server.address}")
    assert "Its results go to out/many\n" in status.stdout
    shown = json.loads(server.get(f"/_dashboard/job?id={job.id}")[1])
    keys = [key for message in shown["reasons"][0]["messages"] for key in message["keys"]]
    assert (shown["output"], keys) == ("out/many", [key for _, key, *_ in failed])
    before = contents(root / "many")
    job.delete()
    assert contents(root / "many") == before


def test_every_dtype_and_size_is_aligned_and_reads_back(client, root):
    shapes = (), (0, 2), (3,)
    items = {
        f"{name}{shape}": np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)
        for name, dtype in DTYPES.items()
        for shape in shapes
    }
    items |= {"large": np.arange(300_000.0), "large pairs": np.arange(100_000) * (1 + 2j)}
    job = run(client, lambda x: x[...], items, output="out/dtypes")
    pairs = [key for key, x in items.items() if x.dtype == np.complex128]
    split = {key: np.stack([items[key].real, items[key].imag], -1) for key in pairs}
    assert_holds(root / "dtypes", items | split)
    marked = []
    for path in (root / "dtypes").glob("*.safetensors"):
        marked += json.loads((safe_open(path, "np").metadata() or {}).get("complex128", "[]"))
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, fields in json.loads(data[8:start]).items():
            assert (
                name not in items
                or (start + fields["data_offsets"][0]) % 8 % min(items[name].itemsize, 8) == 0
            )
    assert sorted(marked) == sorted(pairs)
    for item in job.results():
        assert_same(item.value, items[item.key])


def test_nested_outputs_are_named_by_their_paths(client, root):
    pair, x = namedtuple("Pair", "low high"), np.arange(3.0)

    def f(x):
        return {"range": pair(x.min(), x.max()), "all": [x + 1, "text", x + 2]}

    (item,) = run(client, f, {"k": x}, output="out/nested").results()
    expected = {"k:range:low": x[0], "k:range:high": x[2], "k:all:0": x + 1, "k:all:2": x + 2}
    assert_holds(root / "nested", {name: np.asarray(y) for name, y in expected.items()})
    assert (item.value["range"].high, item.value["all"][1]) == (2, "text")


@pytest.mark.parametrize(
    ("layout", "names", "paths"),
    [
        ("", ["y"], [""]),
        ("a note", ["u", "s"], [":u", ":s"]),
        ("[" * 50_000, ["u", "u"], [":0", ":1"]),
        ('{"list": [{"output": 0}, {"output": []}]}', ["u", "s"], [":u", ":s"]),
        ('{"dict": [{"output": 0}, {"output": 1}], "keys": [1, "1"]}', "us", [":0", ":1"]),
        ('{"dict": [{"output": 0}], "keys": ["\\ud800"]}', ["u"], [":0"]),
        ('{"dict": [{"output": 0}], "keys": ["%s"]}' % ("k" * 300), ["u"], [":0"]),
    ],
    ids=range(7),
)
def test_any_layout_gives_distinct_short_paths(layout, names, paths):
    assert output_paths(layout, names) == paths


def test_a_name_that_is_taken_gets_the_items_index(client, root):
    keys = ["a", "a", "__metadata__", "", "a#5", "a", '../é"\n\0', *map(str, range(4500)), "a"]
    items = (ndwire.Item(key, np.array(n)) for n, key in enumerate(keys))
    job = run(client, "positive", items, output="out/repeats")
    names = ["a", "a#1", "__metadata__#2", "#3", "a#5", "a#5#5", *keys[6:-1], "a#4507"]
    assert_holds(root / "repeats", {name: np.array(n) for n, name in enumerate(names)})
    assert [item.key for item in job.results()] == keys


@pytest.mark.parametrize("items", [[], [np.zeros((2, 2))]], ids=["no items", "no values"])
def test_a_job_without_values_has_an_empty_index(client, root, items):
    run(client, "inv", items, output=f"out/empty{len(items)}")
    assert assert_holds(root / f"empty{len(items)}", {})["failed"] == len(items)


def test_folders_that_cannot_be_had_are_refused_at_submit(client, root):
    (root / "full").mkdir()
    (root / "full/notes.txt").write_text("mine")
    (root / "outside").symlink_to(root.parent)
    (root / "link").symlink_to("busy")
    busy = client.jobs.submit("spectral_norm", [np.eye(2)], output="out/busy/in", **ENDLESS)
    before, jobs = contents(root / "full"), len(client.jobs.list())
    refusals = {
        "data/new": "MOUNT_DENIED",
        "nowhere/new": "NO_SUCH_MOUNT",
        "": "BAD_ARGUMENT",
        **dict.fromkeys(("out/../x", str(root), "s3://b/x", "out/outside/x"), "BAD_PATH"),
        **dict.fromkeys(("out/full/notes.txt", "out/full/notes.txt/x"), "BAD_PATH"),
        **dict.fromkeys(("out/full", "out/busy/in", "alias/busy/in", "out/busy"), "FOLDER_TAKEN"),
        **dict.fromkeys(("out/link/in", "out/busy/in/side"), "FOLDER_TAKEN"),
    }
    for output, reason in refusals.items():
        with pytest.raises(ndwire.Error) as caught:
            client.jobs.submit("inv", [np.eye(2)], output=output)
        assert caught.value.reason == reason, output
    assert (contents(root / "full"), len(client.jobs.list())) == (before, jobs)
    busy.cancel()
    run(client, "inv", [np.eye(2)], output="out/busy/in")
    assert_holds(root / "busy/in", {"0": np.eye(2)})
    with pytest.raises(ndwire.InvalidArgument, match="already holds"):
        client.jobs.submit("inv", [np.eye(2)], output="out/busy/in")


def test_submitting_again_needs_the_same_output(client):
    job = run(client, "inv", [np.eye(2)], output="out/again", request_id="again")
    assert run(client, "inv", [np.eye(2)], output="out/again", request_id="again").id == job.id
    for output in (None, "out/other"):
        with pytest.raises(ndwire.InvalidArgument, match="begun with the output 'out/again'"):
            client.jobs.submit("inv", [np.eye(2)], output=output, request_id="again")


def test_a_cancel_writes_what_was_done(client, root):
    def f(x):
        return ndwire.while_loop(lambda y: y > 0, lambda y: y + 0, x) + 1

    # Items of different shapes are not stacked, and a positive one never ends.
    items = [np.array(-1.0)] * 5000 + [np.array(1.0, "f4")]
    job = client.jobs.submit(f, items, output="out/cancelled")
    eventually(lambda: job.refresh().succeeded >= 4096)
    done = {item.key: item.value for item in job.cancel().results()}
    assert len(done) == job.info.succeeded
    assert assert_holds(root / "cancelled", done)["state"] == "cancelled"


def test_results_whose_shard_was_changed_or_removed_are_lost_and_not_wrong(client, root):
    items = {"small": np.ones(3), "bad": np.array("text"), "large": np.ones(200_000)}
    job = run(client, "negative", items, output="out/changed")
    for damage in (lambda x: x.write_bytes(x.read_bytes().replace(b"\xbf", b"\x3f")), os.remove):
        for path in (root / "changed").glob("*.safetensors"):
            damage(path)
        found = {item.key: type(item.error) for item in job.results()}
        assert found == dict.fromkeys(items, ndwire.DataLoss) | {"bad": ndwire.InvalidArgument}


def test_an_index_that_appears_meanwhile_holds_the_job_up_and_is_kept(server, client, root):
    def items():
        (root / "foreign" / INDEX).write_text("{}")
        yield np.eye(2)

    job = client.jobs.submit("inv", items(), output="out/foreign")
    with pytest.raises(ndwire.InvalidArgument, match=r"held up.*no job wrote"):
        job.wait(progress=False)
    assert (job.state, (root / "foreign" / INDEX).read_text()) == ("running", "{}")
    assert server.metrics()["jobs_held_up",] == 1
    (root / "foreign" / INDEX).unlink()
    eventually(lambda: job.state == "succeeded")
    assert_holds(root / "foreign", {"0": np.eye(2)})


def test_the_command_and_asyncio_take_an_output(server, root, tmp_path):
    np.save(tmp_path / "w.npy", np.eye(3))
    flags = "--output=out/command", "--wait", f"--address={server.address}"
    assert command("job", "submit", "det", tmp_path / "w.npy", *flags).returncode == 0
    assert_holds(root / "command", {"w.npy": np.array(1.0)})

    async def main():
        async with ndwire.aio.connect(server.address) as client:
            job = await client.jobs.submit("inv", [np.eye(2), np.zeros((2, 2))], output="out/aio")
            return [item.key async for item in job.results(failed=True)]

    assert asyncio.run(main()) == ["1"]
    assert list(read_shards(root / "aio")[0]) == ["0"]


def test_outputs_may_be_far_larger_than_the_data_directory(serve, tmp_path):
    (tmp_path / "out").mkdir()
    client = serve(f"--mount-rw=out={tmp_path / 'out'}", "--disk-limit=24MiB").client
    row = np.arange(150_000.0)
    client.tensors.put("row", row)
    submit = partial(client.jobs.submit, "add", np.arange(8.0), shared={"x2": "row"})
    jobs = [submit(output=f"out/{n}") for n in range(12)]
    for n, job in enumerate(jobs):
        assert [item.value[0] for item in job.results(6)] == [6, 7]
        assert_holds(tmp_path / f"out/{n}", {str(n): row + n for n in range(8)})


@pytest.mark.also_on_cluster
def test_large_results_and_failures_reach_the_folder(serve, tmp_path):
    (tmp_path / "out").mkdir()
    client, (items, *outcome) = serve(f"--mount-rw=out={tmp_path / 'out'}").client, mixed_items(12)
    assert_complete(run(client, "cumulative_sum", items, output="out"), tmp_path / "out", *outcome)


def test_the_example_in_the_docs_reads_an_output_again(client, monkeypatch):
    monkeypatch.setenv("NDWIRE_ADDRESS", client.address)
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/outputs.md").read_text(), re.S)
    exec(block, names := {})
    with names["client"]:
        assert_same(names["inverse"].numpy(), np.eye(2) / 2)
        found = {item.key.rpartition(":")[2]: item.value for item in names["norms"].results()}
    assert found == pytest.approx({"a": 2**0.5, "b": 0.5**0.5})


def test_retries_end_with_every_item_in_the_folder_once(client, root):
    (inputs := root / "inputs").mkdir()
    expected = {f"data/inputs/{n}.npy": np.full(2, -float(n)) for n in range(4)}

    def save(*numbers):
        for n in numbers:
            np.save(inputs / f"{n}.npy", np.full(2, float(n)))

    save(0, 2)
    for n in (1, 3):
        (inputs / f"{n}.npy").write_text("not yet")
    first = run(client, "negative", ndwire.Files("data/inputs"), output="out/retried")
    assert [x["key"] for x in read_failures(root / "retried")] == [*expected][1::2]
    save(1)
    second = first.retry().wait(progress=False)
    assert [x["key"] for x in read_failures(root / "retried")] == ["data/inputs/3.npy"]
    with pytest.raises(ndwire.InvalidArgument, match=f"last written by job '{second.id}'"):
        first.retry()
    first.delete()
    save(3)
    third = second.retry().wait(progress=False)
    assert (third.state, third.retry().state) == ("succeeded", "succeeded")
    metadata = assert_holds(root / "retried", expected)
    assert (metadata["job"], metadata["shards"], metadata["failed"]) == (third.id, 3, 0)
    assert not read_failures(root / "retried")
    assert [item.key for item in second.results() if not item.error] == ["data/inputs/1.npy"]
    further = run(client, "negative", ndwire.Files("out/retried"))
    assert [item.value[0] for item in further.results()] == [0, 2, 1, 3]


@pytest.mark.parametrize("rows", [1000, 5000])
def test_after_a_retry_is_cancelled_the_job_before_can_be_retried(client, root, rows):
    def f(x):
        return ndwire.while_loop(lambda y: y > 0, lambda y: y + 0, x) + 1

    (inputs := root / f"inputs{rows}").mkdir()
    folder, files = root / f"stopped{rows}", ndwire.Files(f"data/{inputs.name}", split=True)
    for name in "ab":
        (inputs / f"{name}.npy").write_text("not yet")
    first = run(client, f, files, output=f"out/{folder.name}")
    before = contents(folder)
    np.save(inputs / "a.npy", np.full(rows, -1.0))
    # A positive item never ends, and with a dtype of its own it is not stacked with the rest.
    np.save(inputs / "b.npy", np.ones(1, "f4"))
    stopped, fills_shard = first.retry(), rows > 2000
    eventually(lambda: stopped.refresh().succeeded >= rows // 2)
    eventually(lambda: bool([*folder.glob("*.safetensors")]) == fills_shard)
    assert [item.value for item in stopped.cancel().results()] == [0] * stopped.info.succeeded
    np.save(inputs / "b.npy", np.full(1, -1, "f4"))
    if fills_shard:
        with pytest.raises(ndwire.InvalidArgument, match=f"{stopped.id}.*retry that was stopped"):
            first.retry()
        for path in folder.glob(f"*-{stopped.id}.safetensors"):
            path.unlink()
    assert contents(folder) == before
    assert first.retry().wait(60, progress=False).state == "succeeded"
    expected = {f"data/{inputs.name}/a.npy[{n}]": np.array(0.0) for n in range(rows)}
    assert_holds(folder, expected | {f"data/{inputs.name}/b.npy[0]": np.array(0, "f4")})


def test_an_output_with_no_values_is_a_folder_of_no_tensors(client):
    run(client, "inv", [np.zeros((2, 2))], output="out/both/none")
    run(client, "inv", [np.eye(2)], output="out/both/one")
    for glob in ("out/both", f"out/both/*/{INDEX}"):
        assert run(client, "det", ndwire.Files(glob)).info.items == 1
    with pytest.raises(ndwire.InvalidArgument, match="no tensor file on the server gives an item"):
        client.jobs.submit("det", ndwire.Files("out/both/none"))


def test_a_tenant_reaches_neither_anothers_output_nor_its_job(serve, tmp_path):
    (private := tmp_path / "private").mkdir()
    flags = f"--mount-rw=own={private}", "--mount-tenants=own=ada", token_flag(tmp_path)
    server = serve(*flags, token="ada-secret")
    job = run(server.client, "inv", [np.eye(2), np.zeros((2, 2))], output="own/a")
    before = contents(private)
    with ndwire.connect(server.address, token="bob-secret") as bob:
        for act, reason in [
            (partial(bob.jobs.submit, "inv", [np.eye(2)], output="own/b"), "NO_SUCH_MOUNT"),
            (partial(bob.jobs.submit, "inv", ndwire.Files("own/a")), "NO_SUCH_MOUNT"),
            (partial(bob.jobs.submit, "inv", ndwire.Files("**")), "BAD_ARGUMENT"),
            (bob.jobs._reference(job.id).retry, "NO_SUCH_JOB"),
            (lambda: next(bob.jobs._reference(job.id).results(failed=True)), "NO_SUCH_JOB"),
        ]:
            with pytest.raises(ndwire.Error) as caught:
                act()
            assert caught.value.reason == reason
        assert not bob.jobs.list()
    assert contents(private) == before
