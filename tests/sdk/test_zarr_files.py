"""Zarr arrays and groups, as the `zarr` library writes them."""

import json
import pickle
import sys
import tracemalloc
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import ndwire
from ndwire._formats import zarr_arrays
from ndwire._formats.files import find_tensor, tensors_in
from ndwire._formats.paths import LocalPath
from ndwire._formats.selection import select
from ndwire.cli.inputs import read_input
from ndwire.cli.items import files_by_key, read_items
from ndwire.ops.dtypes import DTYPES
from support.files import Watched
from support.numerics import assert_same
from support.servers import command

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

A = np.arange(11 * 6 * 5, dtype="f4").reshape(11, 6, 5)
ARRAY = LocalPath(Path("a.zarr"))
COMPRESSORS = {
    name: numcodecs.get_codec({"id": name})
    for name in ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")
}
VARIANTS = {
    **{f"v2 {name}": {"zarr_format": 2, "compressors": c} for name, c in COMPRESSORS.items()},
    "v2 raw": {"zarr_format": 2, "compressors": None},
    "v2 Fortran": {"zarr_format": 2, "order": "F"},
    "v2 big-endian": {"zarr_format": 2, "dtype": ">f4"},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 filters": {
        "zarr_format": 2,
        "filters": [numcodecs.Delta("f4", "f8"), numcodecs.Shuffle(8), numcodecs.CRC32()],
        "compressors": COMPRESSORS["zstd"],
    },
    "v3 zstd": {},
    "v3 raw": {"compressors": None},
    "v3 blosc": {"compressors": codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")},
    "v3 checksum": {"compressors": [codecs.Crc32cCodec(), codecs.GzipCodec()]},
    "v3 transposed": {"filters": codecs.TransposeCodec(order=(2, 0, 1))},
    "v3 big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "v3 numcodecs": {
        "filters": {"name": "numcodecs.delta", "configuration": {"dtype": "f4"}},
        "compressors": {"name": "numcodecs.lz4", "configuration": {}},
    },
    "v3 shards": {"shards": (8, 8, 5)},
    "v3 packed shards": {
        "serializer": codecs.ShardingCodec(chunk_shape=(2, 2, 5), index_location="start")
    },
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(array=A, store="a.zarr", **options):
    options = {"dtype": array.dtype, "chunks": (4, 4, 5), "overwrite": True} | options
    written = zarr.create_array(store, shape=array.shape, **options)
    written[...] = array
    return written


def amend(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_its_rows(variant, monkeypatch):
    write(**VARIANTS[variant])
    entry = find_tensor(ARRAY, None)
    assert_same(entry.read(), A)
    monkeypatch.setattr(zarr_arrays, "_PIECE_CHUNKS", 1)
    assert_same(entry.read(range(3, 9)), A[3:9])


@pytest.mark.parametrize("version", [2, 3])
def test_dtypes_fill_values_and_odd_shapes(version):
    group = zarr.open_group("a.zarr", zarr_format=version)
    wanted = {name: np.arange(3).astype(d) for name, d in DTYPES.items() if name != "bfloat16"}
    wanted |= {"scalar": np.array(1.5), "in/a/group": np.ones((0, 3))}
    for name, array in wanted.items():
        group.create_array(name, data=array)
    group.create_array("sparse", shape=(4,), chunks=(2,), dtype="f8", fill_value=np.nan)[:1] = 7
    wanted["sparse"] = np.array([7, np.nan, np.nan, np.nan])
    entries = tensors_in(ARRAY)
    assert [entry.name for entry in entries] == sorted(wanted)
    for entry in entries:
        assert_same(entry.read(), wanted[entry.name])


def test_opening_reads_no_chunk_and_rows_read_only_theirs():
    write(np.ones((64, 64), "u1"), chunks=(8, 64), shards=(32, 64), compressors=None)
    entry = find_tensor(path := Watched(ARRAY), None)
    assert set(path.log.opened) == {"a.zarr/zarr.json"}
    path.log.bytes = 0
    assert entry.read(range(41, 43)).all()
    assert set(path.log.opened) == {"a.zarr/zarr.json", "a.zarr/c/1/0"}
    assert 8 * 64 < path.log.bytes < 2 * 8 * 64


def test_an_array_may_be_larger_than_memory():
    huge = zarr.create_array("a.zarr", shape=(2**40, 8), chunks=(16, 8), dtype="i4", fill_value=3)
    huge[2**39] = 5
    assert find_tensor(ARRAY, None).read(range(2**39, 2**39 + 2))[:, 0].tolist() == [5, 3]


def test_a_read_keeps_within_its_scratch_memory(monkeypatch):
    monkeypatch.setattr(zarr_arrays, "_PIECE_BYTES", 1 << 20)
    noise = np.random.default_rng(0).integers(0, 256, (48, 1 << 18), np.uint8)
    write(noise, chunks=(1, 1 << 18), shards=noise.shape)
    entry, out = find_tensor(ARRAY, None), np.empty_like(noise)
    tracemalloc.start()
    entry.read(out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(out, noise)
    assert peak < entry.scratch_bytes() < noise.nbytes / 2


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_spares_the_listing_and_is_checked(version):
    group = zarr.open_group("a.zarr", zarr_format=version)
    for name in ("x", "g/y"):
        group.create_array(name, data=A)
    zarr.consolidate_metadata("a.zarr")
    inner, outer = tensors_in(path := Watched(ARRAY))
    assert (inner.name, outer.name, path.log.listed) == ("g/y", "x", [])
    assert_same(inner.read(), A)
    zarr.open_array("a.zarr/x").resize((2, 6, 5))
    with pytest.raises(ndwire.InvalidArgument, match="out of date for 'x'"):
        outer.read()


def test_a_writer_during_a_read_gives_an_error(monkeypatch):
    monkeypatch.setattr(zarr_arrays, "_PIECE_CHUNKS", 2)
    array = write()
    entry, pieces = find_tensor(ARRAY, None), iter(range(100))

    def overwrite_after_the_first_piece():
        if next(pieces) == 1:
            array[...] = -A

    with pytest.raises(ndwire.InvalidArgument) as failure:
        entry.read(checkpoint=overwrite_after_the_first_piece)
    assert failure.value.reason == "FILE_CHANGED"
    write()
    with pytest.raises(ndwire.InvalidArgument, match="has changed"):
        entry.read()


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


PICKLE = {"id": "pickle", "protocol": 5}
INNER = {"name": "numcodecs.pickle", "configuration": {}}
SHARD = {"chunk_shape": [1], "codecs": [{"name": "bytes"}], "index_codecs": [{"name": "bytes"}]}


@pytest.mark.parametrize(
    ("version", "fields", "message"),
    [
        (2, {"compressor": PICKLE}, "pickled"),
        (2, {"filters": [PICKLE]}, "pickled"),
        (2, {"filters": [PICKLE], "dtype": "|O"}, "never loaded"),
        (2, {"filters": [{"id": "delta", "dtype": "|O"}]}, "filter to"),
        (2, {"compressor": {"id": "imagecodecs_jpeg"}}, "codec 'imagecodecs_jpeg'"),
        (2, {"dtype": "<U3"}, "dtype '<U3'"),
        (2, {"chunks": [0]}, "damaged"),
        (2, {"chunks": [2**50]}, "over 2 GiB"),
        (2, {"shape": [-1]}, "damaged"),
        (2, {"order": 7}, "damaged"),
        (3, {"codecs": [INNER]}, "pickled"),
        (
            3,
            {
                "codecs": [
                    {"name": "sharding_indexed", "configuration": SHARD | {"codecs": [INNER]}}
                ]
            },
            "pickled",
        ),
        (
            3,
            {
                "codecs": [
                    {"name": "sharding_indexed", "configuration": SHARD | {"index_codecs": [INNER]}}
                ]
            },
            "indexes",
        ),
        (3, {"codecs": 1}, "damaged"),
        (3, {"data_type": "string"}, "dtype 'string'"),
    ],
)
def test_hostile_metadata_is_refused_and_nothing_is_unpickled(version, fields, message):
    write(np.ones(1, "u1"), chunks=(1,), zarr_format=version, compressors=None)
    amend("a.zarr/.zarray" if version == 2 else "a.zarr/zarr.json", **fields)
    Path("a.zarr/0" if version == 2 else "a.zarr/c/0").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ndwire.InvalidArgument, match=f"^cannot read 'a.zarr': .*{message}"):
        read_input("a.zarr")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_chunk_that_is_cut_short_or_a_bomb_is_refused(name):
    noise = np.random.default_rng(0).integers(0, 9, 20_000, np.uint8)
    write(noise, chunks=noise.shape, zarr_format=2, compressors=COMPRESSORS[name])
    chunk = Path("a.zarr/0")
    whole, short = chunk.read_bytes(), COMPRESSORS[name].encode(noise[1:])
    for data in (b"", whole[:3], whole[:20], whole[:-9], short):
        chunk.write_bytes(data)
        with pytest.raises(ndwire.InvalidArgument, match=r"^cannot read 'a.zarr'"):
            read_input("a.zarr")
    chunk.write_bytes(COMPRESSORS[name].encode(bytes(1 << 20)))
    with pytest.raises(ndwire.InvalidArgument, match="unpacks to more bytes"):
        read_input("a.zarr")


def test_zstandard_frames_that_do_not_state_their_size():
    def frame(count):
        return b"\x28\xb5\x2f\xfd\0\x58" + (count << 3 | 0b011).to_bytes(3, "little") + b"\7"

    write(np.ones(100, "u1"), chunks=(100,))
    Path("a.zarr/c/0").write_bytes(frame(100))
    assert read_input("a.zarr").tolist() == [7] * 100
    for count in (99, 100_000):
        Path("a.zarr/c/0").write_bytes(frame(count))
        with pytest.raises(ndwire.InvalidArgument, match="damaged"):
            read_input("a.zarr")


def test_a_shard_that_is_cut_short_is_refused():
    write(shards=(12, 8, 5))
    shard = Path("a.zarr/c/0/0/0")
    for length in (500, 10, 0):
        shard.write_bytes(shard.read_bytes()[:length])
        for rows in (None, range(2)):
            with pytest.raises(ndwire.InvalidArgument, match="damaged"):
                find_tensor(ARRAY, None).read(rows)


def test_a_bad_member_fails_alone_and_none_leads_out():
    group = zarr.open_group("a.zarr")
    for name in ("bad", "good"):
        group.create_array(name, data=A)
    zarr.consolidate_metadata("a.zarr")
    root = json.loads(Path("a.zarr/zarr.json").read_text())
    copies = root["consolidated_metadata"]["metadata"]
    copies["../bad"] = copies.pop("bad")
    amend("a.zarr/zarr.json", **root)
    outside, good = select(LocalPath(Path()), ["a.zarr"])
    assert ("outside its group" in str(outside.failure), good.failure) == (True, None)
    amend("a.zarr/zarr.json", consolidated_metadata=None)
    Path("a.zarr/bad/zarr.json").write_text("[" * 100_000)
    deep, good = select(LocalPath(Path()), ["a.zarr"])
    assert ("nested too deeply" in str(deep.failure), good.key) == (True, "a.zarr:good")


def test_globs_take_a_zarr_folder_as_one_file():
    write(store="d/a.zarr")
    zarr.open_group("d/plain").create_array("g/x", data=A)
    root = Watched(LocalPath(Path()))
    for globs, keys in {
        ("d", "d/*.zarr"): ["d/a.zarr", "d/plain:g/x"],
        ("d/**/*.zarr",): ["d/a.zarr"],
        ("d/plain:g/*",): ["d/plain:g/x"],
        ("d/plain/g/x",): ["d/plain/g/x"],
        ("d/**/*.npy",): [],
    }.items():
        found = list(select(root, globs))
        assert [each.key for each in found] == keys
        assert all(np.array_equal(each.entry.read(), A) for each in found)
    assert not any("a.zarr" in folder for folder in root.log.listed)


def test_the_command_reads_zarr(server):
    write(store="d/a.zarr")
    zarr.open_group("d/plain").create_array("g/x", data=2 * A)
    assert_same(read_input("d/plain:g/x"), 2 * A)
    items = read_items(files_by_key([Path("d/a.zarr")]), (), 2, True)
    assert [item.key for item in items] == [f"a.zarr[{row}]" for row in range(11)]
    result = command("job", "submit", "sum", "d", "--address", server.address)
    sums = {
        item.key: item.value for item in server.client.jobs.get(result.stdout.strip()).results()
    }
    assert sums == {"a.zarr": A.sum(), "plain:g/x": 2 * A.sum()}


def test_a_missing_extra_is_named(monkeypatch):
    write()
    for name in [name for name in sys.modules if name.startswith("ndwire._formats.zarr_")]:
        monkeypatch.delitem(sys.modules, name)
    for name in [name for name in sys.modules if name.partition(".")[0] == "zarr"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ndwire.InvalidArgument, match=r"^[^\n]*ndwire\[storage\]'$") as failure:
        read_input("a.zarr")
    assert failure.value.reason == "MISSING_EXTRA"
