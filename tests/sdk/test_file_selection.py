"""Finding tensors by globs and filters, and going on from a cursor."""

import base64
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ndwire
from ndwire._formats import cursors, selection, walk
from ndwire._formats.items import Filters
from ndwire._formats.paths import LocalPath
from ndwire._formats.selection import select, select_page
from ndwire.cli.items import files_by_key, read_items
from support.files import Watched
from support.numerics import assert_same

A = np.arange(10.0).reshape(5, 2)
HERE = LocalPath(Path())
INDEX = "d/m/model.safetensors.index.json"
FIRST, SECOND = (f"d/m/model-0000{n}-of-00002.safetensors" for n in (1, 2))
MODEL = [f"{FIRST}:a", f"{FIRST}:b", f"{SECOND}:c"]
ARCHIVE = ["d/s/t/z.npz:x/y", "d/s/t/z.npz:v"]
ALL = ["d/a.npy", "d/b[1].npy", "d/c.npz:w.npy", *MODEL, "d/s/a.npy", *ARCHIVE]


@pytest.fixture(autouse=True)
def _tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("d/m", "d/s/t", "d/.git", "d/empty", "flat"):
        Path(folder).mkdir(parents=True)
    for name in ("a", "b[1]", "c.npz:w", "s/a", ".git/a", "._a"):
        np.save(f"d/{name}.npy", A)
    np.savez("d/s/t/z.npz", **{"x/y": A, "v": A[0]})
    save_file({"a": A, "b": A[0], "unlisted": A}, FIRST)
    save_file({"c": A}, SECOND)
    save_file({"a": A}, "d/m/consolidated.safetensors")
    shards = {"c": Path(SECOND).name, "a": Path(FIRST).name, "b": Path(FIRST).name}
    Path(INDEX).write_text(json.dumps({"weight_map": shards}))
    Path("d/m/config.json").write_text("{}")
    Path("d/m/model.pkl").write_bytes(b"\x80\x04")
    Path("d/s/loop").symlink_to("..")


def keys(*globs, **options):
    """Lists the keys, with a mark before those of failures."""
    return ["!" * bool(each.failure) + each.key for each in select(HERE, globs, **options)]


def test_globs():
    for globs, wanted in {
        ("d",): ALL,
        ("d/**",): ALL,
        ("./d//", "d/s", "d/**/*.npy", INDEX): ALL,
        ("d/?.npy",): ["d/a.npy"],
        ("d/[ab]*.npy",): ["d/a.npy", "d/b[1].npy"],
        ("d/b[1].npy",): ["d/b[1].npy"],
        ("*/**/**/a.npy",): ["d/a.npy", "d/s/a.npy"],
        ("d/*/a.npy",): ["d/s/a.npy"],
        ("d/.*/a.npy", "d/._a.npy"): ["d/._a.npy", "d/.git/a.npy"],
        ("d/s/loop/a.npy",): ["d/s/loop/a.npy"],
        ("d/c.npz:w.npy",): ["d/c.npz:w.npy"],
        ("d/s/t/z.npz:x/y",): ARCHIVE[:1],
        ("d/**/*.npz:v", "d/**/*.npz:absent"): ARCHIVE[1:],
        (INDEX,): MODEL,
        ("d/*/*.json",): MODEL,
        (f"{INDEX}:[bc]",): MODEL[1:],
        (INDEX, "d/m/model-*"): [*MODEL[:2], f"{FIRST}:unlisted", MODEL[2]],
        ("d/none/*.npy", "d/empty"): [],
        ("d/none.npy", "d/none/a.npy", "d/a.npy"): ["d/a.npy", "!d/none/a.npy", "!d/none.npy"],
        ("d/s/t/z.npz:absent",): ["!d/s/t/z.npz:absent"],
        (f"{INDEX}:absent",): [f"!{INDEX}:absent"],
        ("d/m/config.json", "d/m/*.pkl"): ["!d/m/config.json", "!d/m/model.pkl"],
    }.items():
        assert keys(*globs) == wanted, globs


@pytest.mark.parametrize(
    "glob", ["", "/etc", "../d", "d/../d", "d/../a.npz:x", "s3://b/a.npy", "d/\0", "d" * 5000]
)
def test_a_glob_that_could_lead_out_is_refused(glob):
    with pytest.raises(ndwire.InvalidArgument) as failure:
        keys(glob)
    assert failure.value.reason == "BAD_ARGUMENT"


@pytest.mark.parametrize(
    "filters",
    [
        Filters(),
        Filters(["a", "x/*"]),
        Filters(ndim=1),
        Filters(ndim=1, split=True),
        Filters(ndim=0, split=True),
        Filters(["*.npz:*"], block_rows=2),
    ],
    ids=str,
)
def test_the_command_and_a_selection_give_the_same_items(filters):
    np.save("d/scalar.npy", 1.5)
    local = list(read_items(files_by_key([Path("d")]), *filters))
    found = list(select(HERE, ["d"], **filters._asdict()))
    assert [each.key for each in found] == [f"d/{item.key}" for item in local]
    for each, item in zip(found, local, strict=True):
        assert_same(each.entry.read(each.rows).reshape(each.spec.shape), item.inputs[0])


def test_the_keys_of_rows_and_blocks():
    assert keys("d/a.npy", split=True) == [f"d/a.npy[{row}]" for row in range(5)]
    assert keys("d/a.npy", block_rows=2) == ["d/a.npy[0:2]", "d/a.npy[2:4]", "d/a.npy[4:5]"]
    with pytest.raises(ndwire.InvalidArgument, match="not both"):
        keys("d", split=True, block_rows=2)


def break_some():
    Path("d/a.npy").write_bytes(Path("d/a.npy").read_bytes()[:-1])
    Path("d/gone.npy").symlink_to("nowhere")
    np.save(os.fsdecode(b"d/h\xff.npy"), A)
    save_file({"a": A}, FIRST)
    Path(SECOND).unlink()
    save_file({"a": A}, "d/s/p-1-of-3.safetensors")
    Path("d/s/t/model.safetensors.index.json").write_text("<html>")


def test_each_fault_is_one_failure_and_the_walk_goes_on():
    break_some()
    found = {each.key: each.failure for each in select(HERE, ["d"])}
    messages = {
        "d/a.npy": "truncated",
        "d/gone.npy": "links to 'nowhere'",
        "d/h\\xff.npy": "not UTF-8",
        f"{FIRST}:b": "lacks 'b'",
        SECOND: "No such file",
        "d/s/p-2-of-3.safetensors": "lacks 2 of its 3 shards",
        "d/s/p-3-of-3.safetensors": "lacks 2 of its 3 shards",
        "d/s/t/model.safetensors.index.json": "HTML",
    }
    for key, message in messages.items():
        assert message in str(found.pop(key))
    sound = [*ALL[1:4], "d/s/a.npy", "d/s/p-1-of-3.safetensors:a", *ARCHIVE]
    assert found == dict.fromkeys(sound)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_selection_goes_on_from_every_item_even_after_a_restart(is_remote, monkeypatch):
    break_some()
    root, globs = Watched(HERE, is_remote), ["d", "d/none/a.npy", "d/**/*.safetensors"]
    whole = list(select(root, globs, block_rows=2))
    wanted = [each.key for each in whole]
    assert len(set(wanted)) == len(wanted) > 25
    for module in (walk, selection):
        monkeypatch.setattr(module, "MEMORY", cursors.Memory())
    for index, each in enumerate(whole, 1):
        rest = select(root, globs, block_rows=2, after=each.cursor)
        assert [later.key for later in rest] == wanted[index:]
    for size, seconds in ((4, 60), (1000, 0)):
        assert all_pages(root, globs, Filters(block_rows=2), size, seconds)[0] == wanted


def all_pages(root, globs, filters, size, seconds=60):
    found, sizes, after = [], [], ""
    while after or not sizes:
        page, after = select_page(root, globs, filters, after, size, seconds)
        found += [each.key for each in page]
        sizes.append(len(page))
    return found, sizes


def fill_flat(count):
    for number in range(count):
        os.link("d/a.npy", f"flat/{number:04}.npy")


@pytest.mark.parametrize("is_remote", [False, True])
def test_pages_list_a_folder_and_read_a_long_header_once(is_remote):
    fill_flat(300)
    save_file({f"{n:03}": A for n in range(300)}, "flat/many.safetensors")
    root = Watched(HERE, is_remote)
    found, sizes = all_pages(root, ["flat"], Filters(), 50)
    assert (len(set(found)), sizes, root.log.listed) == (600, [50] * 12, ["flat"])
    assert root.log.opened.count("flat/many.safetensors") == 1
    assert len(root.log.opened) < 300 + 12 * (18 if is_remote else 2)
    np.save("flat/new.npy", A)
    assert keys("flat/n*") == ["flat/new.npy"]


def test_a_selection_is_lazy_and_a_page_ends_in_time_where_nothing_fits():
    fill_flat(600)
    root = Watched(HERE)
    assert next(select(root, ["flat", "d"])).key == "d/a.npy"
    assert (root.log.listed, root.log.opened) == (["d"], ["d/a.npy"])
    found, sizes = all_pages(root, ["flat/*599.npy"], Filters(), 1000, seconds=0)
    assert (found, sizes[:2]) == (["flat/0599.npy"], [0, 0])


def test_remote_headers_are_read_side_by_side():
    fill_flat(8)
    together = threading.Barrier(8, timeout=20)

    class Slow(Watched):
        def open(self):
            together.wait()
            return super().open()

    assert [each.failure for each in select(Slow(HERE, True), ["flat"])] == [None] * 8


def test_a_store_that_is_down_or_a_folder_lost_midway_ends_the_selection():
    class Down(Watched):
        def open(self):
            raise ndwire.Unavailable("it is down")

    class Closed(Watched):
        def children(self):
            raise PermissionError(13, "Permission denied")

    with pytest.raises(ndwire.Unavailable):
        list(select(Down(HERE), ["d"]))
    assert "Permission denied" in str(next(select(Closed(HERE), ["d"])).failure)
    with pytest.raises(ndwire.InvalidArgument, match="Permission denied"):
        list(select(Closed(HERE), ["d"], after=next(select(HERE, ["d"])).cursor))


def test_a_cursor_that_no_listing_gave_is_refused():
    forged = [b"[]", b"[" * 99_999, json.dumps(["a" * 24, [1], 0, 0]).encode()]
    for after in ("é", "abc", *(base64.urlsafe_b64encode(text).decode() for text in forged)):
        with pytest.raises(ndwire.InvalidArgument, match="page token"):
            keys("d", after=after)


def test_what_selections_remember_is_bounded(monkeypatch):
    monkeypatch.setattr(cursors, "_MAX_NAMES", 1000)
    memory, reads = cursors.Memory(), []
    for path in [*"abcdefgh", "h", "a"]:
        memory.recall("walk", "folder", path, lambda path=path: reads.append(path) or range(400))
    assert reads == [*"abcdefgh", "a"]
