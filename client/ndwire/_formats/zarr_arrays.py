"""Reads the rows of one Zarr array, a few chunks at a time."""

import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import zarr
from zarr.storage import StorePath

from ndwire._formats.documents import read_json
from ndwire._formats.entry import Checkpoint, Entry, is_shape, unreadable_tensor
from ndwire._formats.paths import FileChanged, FilePath, join, open_if_there
from ndwire._formats.zarr_codecs import (
    SHARDING,
    Unsupported,
    chunk_shape,
    names_v3,
    packed_limit,
    safe_codecs_v2,
    safe_codecs_v3,
)
from ndwire._formats.zarr_store import ChunkStore
from ndwire.errors import Error, quote
from ndwire.ops.dtypes import BFLOAT16, DTYPES, Dtype
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array

_PIECE_BYTES, _PIECE_CHUNKS = 16 << 20, 256
_MAX_CHUNK_BYTES = 2 << 30
_REMOTE_CHECKERS = 16

# It warns whoever writes such an array that other programs may not read it.
warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3 specification")


class Document(NamedTuple):
    """An array's metadata, and the file that it came from, which may be a group's."""

    fields: Any
    path: FilePath
    version: str


class _Layout(NamedTuple):
    dtype: Dtype
    shape: Shape
    unit: Shape
    """The least that can be decoded: a chunk, which may be one of a shard's."""
    unit_limit: int
    """The most bytes that a unit takes at any stage of its decoding."""
    index_bytes: int
    """Those of a shard's index, or 0."""
    metadata: dict[str, Any]
    """For `zarr`, with only the codecs that are safe."""

    @property
    def file_shape(self) -> Shape:
        """That of the part which one file holds: a chunk, or a shard of them."""
        if self.metadata["zarr_format"] == 2:
            return self.unit
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    @property
    def units_a_piece(self) -> int:
        return max(1, min(_PIECE_BYTES // (self.unit_limit + self.index_bytes), _PIECE_CHUNKS))

    def open(self, store: ChunkStore) -> "zarr.Array[Any]":
        return zarr.Array.from_dict(StorePath(store), self.metadata)


@contextmanager
def _as_damage(what: str) -> Iterator[None]:
    """Words whatever `zarr` and its codecs raise for bytes or fields that they did not expect."""
    try:
        yield
    except (Error, Unsupported, MemoryError, OSError):
        raise
    except Exception as cause:
        why = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
        raise ValueError(f"{what} is damaged ({why[:200]}); copy or download it again") from None


def _dtype(name: Any, is_v2: bool) -> Dtype:
    for dtype in DTYPES.values():
        spellings = [order + dtype.str[1:] for order in "<>|"] if is_v2 else [dtype.name]
        if name in spellings and dtype != BFLOAT16:
            return dtype
    if name == "|O":
        raise Unsupported("holds Python objects, which are never loaded or unpickled")
    raise Unsupported(f"has the dtype {quote(name)}, which is not supported")


def _layout(fields: dict[str, Any]) -> _Layout:
    is_v2, shape = fields["zarr_format"] == 2, tuple(fields["shape"])
    if not is_shape(shape):
        raise ValueError("its shape is none that an array can have")
    dtype = _dtype(fields["dtype" if is_v2 else "data_type"], is_v2)
    metadata: dict[str, Any] = fields | {"attributes": {}}
    index_bytes = 0
    if is_v2:
        unit = chunk_shape(fields["chunks"], len(shape))
        codecs = [*(fields.get("filters") or ()), *filter(None, [fields.get("compressor")])]
        names = [codec["id"] for codec in codecs]
        metadata |= {"filters": safe_codecs_v2(codecs, unit, dtype) or None, "compressor": None}
    else:
        if fields["chunk_grid"]["name"] != "regular" or fields.get("storage_transformers"):
            raise Unsupported("has uneven chunks or a storage transformer, which are not supported")
        unit = chunk_shape(fields["chunk_grid"]["configuration"]["chunk_shape"], len(shape))
        metadata["codecs"] = safe_codecs_v3(codecs := fields["codecs"], unit, dtype)
        # With any codec around it, a shard is decoded whole.
        if (names := names_v3(codecs)) == [SHARDING]:
            shard, settings = unit, codecs[0]["configuration"]
            unit, names = tuple(settings["chunk_shape"]), names_v3(settings["codecs"])
            index_bytes = 16 * math.prod(shard) // math.prod(unit)
    if math.prod(unit) * dtype.itemsize > _MAX_CHUNK_BYTES:
        raise Unsupported("has chunks of over 2 GiB, which are not supported")
    return _Layout(dtype, shape, unit, packed_limit(names, unit, dtype), index_bytes, metadata)


def array_entry(root: FilePath, name: str | None, document: Document) -> Entry:
    """Describes an array from its metadata. If that is at fault, the array fails alone."""
    fields = document.fields
    try:
        with _as_damage("its metadata"):
            layout = _layout(fields)
            layout.open(ChunkStore(root, 0))
    except ValueError as cause:
        shape = fields.get("shape") if isinstance(fields, dict) else None
        known = tuple(shape) if isinstance(shape, list) and is_shape(shape) else None
        why = str(cause) if isinstance(cause, Unsupported) else f"is no Zarr array: {cause}"
        return unreadable_tensor(root, name, known, why)
    folder = join(root, name.split("/")) if name else root
    source = _Chunks(folder, document.path, layout)
    return Entry(root, name, layout.dtype, layout.shape, document.version, source)


class _Chunks(NamedTuple):
    """The source of a Zarr array."""

    folder: FilePath
    described_in: FilePath
    layout: _Layout

    def scratch_bytes(self, entry: Entry, rows: range) -> int:
        layout = self.layout
        spans = zip(self._spans(rows), layout.unit, strict=True)
        units = math.prod(-(-span.stop // n) - span.start // n for span, n in spans)
        # A unit's packed and unpacked bytes, its place in its shard's result, and in the piece.
        return 4 * (layout.unit_limit + layout.index_bytes) * min(units, layout.units_a_piece)

    def _spans(self, rows: range) -> list[range]:
        return [rows, *map(range, self.layout.shape[1:])] if self.layout.shape else []

    def band(self, rows: range) -> range:
        height = self.layout.file_shape[0]
        return range(rows.start - rows.start % height, rows.stop + -rows.stop % height)

    def files(self, band: range) -> Iterator[FilePath]:
        metadata = self.layout.open(ChunkStore(self.folder, 0)).metadata
        lengths = list(self.layout.file_shape)
        for piece in _pieces(self._spans(band), lengths):
            place = tuple(span.start // n for span, n in zip(piece, lengths, strict=True))
            yield join(self.folder, metadata.encode_chunk_key(place).split("/"))

    def fill(self, entry: Entry, rows: range, out: Array, checkpoint: Checkpoint) -> None:
        layout = self._current_layout(entry)
        most = layout.units_a_piece * (layout.unit_limit + layout.index_bytes) + 4096
        store = ChunkStore(self.folder, most)
        with _as_damage("its metadata"):
            array = layout.open(store)
        chunk = "a chunk" if entry.name is None else f"a chunk of {quote(entry.name)}"
        try:
            for piece in _pieces(self._spans(rows), _piece_shape(layout)):
                checkpoint()
                place: list[Any] = [
                    slice(s.start - rows.start, s.stop - rows.start) for s in piece[:1]
                ]
                with _as_damage(chunk):
                    out[(*place, *piece[1:], ...)] = array[piece]
        except ValueError:
            # A writer explains a chunk that seems damaged.
            self._require_unchanged(entry, store, checkpoint)
            raise
        self._require_unchanged(entry, store, checkpoint)

    def _current_layout(self, entry: Entry) -> _Layout:
        """Reads an array's own metadata, if the listing had it from a group's consolidated copy."""
        own = self.folder / (".zarray" if self.layout.metadata["zarr_format"] == 2 else "zarr.json")
        if str(own) == str(self.described_in) or (file := open_if_there(own)) is None:
            return self.layout
        with closing(file), _as_damage("its metadata"):
            layout = _layout(read_json(file))
        if (layout.dtype, layout.shape, layout.unit) != (
            entry.dtype,
            entry.shape,
            self.layout.unit,
        ):
            raise ValueError(
                f"its consolidated metadata is out of date for {quote(entry.name)}; "
                "run zarr.consolidate_metadata"
            )
        return layout

    def _require_unchanged(self, entry: Entry, store: ChunkStore, checkpoint: Checkpoint) -> None:
        """Checks that all that was read is still so, and hence was so at one moment."""
        keys = store.given
        # One file's read has checked itself.
        if len(keys) > 1:
            with ThreadPoolExecutor(_REMOTE_CHECKERS) as pool:
                each: Any = pool.map if self.folder.is_remote else map
                for start in range(0, len(keys), _PIECE_CHUNKS):
                    checkpoint()
                    list(each(store.require_unchanged, keys[start : start + _PIECE_CHUNKS]))
        if (file := open_if_there(self.described_in)) is None:
            raise FileChanged
        with closing(file):
            if file.version != entry.version:
                raise FileChanged


def _piece_shape(layout: _Layout) -> list[int]:
    """Joins as many units as a piece may have, along the last axes first."""
    room, lengths = layout.units_a_piece, []
    for length, unit in zip(reversed(layout.shape), reversed(layout.unit), strict=True):
        count = min(room, -(-length // unit))
        lengths.append(count * unit)
        room //= count
    return lengths[::-1]


def _pieces(spans: list[range], steps: list[int]) -> Iterator[tuple[slice, ...]]:
    """Cuts a box at the multiples of `steps`."""
    if not spans:
        yield ()
        return
    span, step = spans[0], steps[0]
    for start in range(span.start - span.start % step, span.stop, step):
        first = slice(max(start, span.start), min(start + step, span.stop))
        for rest in _pieces(spans[1:], steps[1:]):
            yield first, *rest
