"""The codecs that a Zarr array may name, with a bound on what each compressor unpacks.

Metadata can name any installed codec, and one of those unpickles. So only the codecs listed here
reach `zarr`. Its own compressors unpack as much as a chunk says, so ours take their place.
"""

import asyncio
import bz2
import lzma
import math
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numcodecs
import numpy as np
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec

from ndwire._formats.entry import is_shape
from ndwire.errors import quote
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape

if TYPE_CHECKING:
    from zarr.abc.buffer import Buffer
    from zarr.core.array_spec import ArraySpec

SHARDING = "sharding_indexed"
_COMPRESSORS = {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"}
_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
_RESIZING = {"astype", "delta", "fixedscaleoffset", "quantize", SHARDING}
_CODECS = {"bitround", "bytes", "packbits", "shuffle", "transpose"} | _CHECKSUMS | _RESIZING
_DTYPE_FIELDS = ("dtype", "astype", "encode_dtype", "decode_dtype")
_MAX_CODECS, _MAX_CHUNKS_A_SHARD = 16, 1 << 22
_MAX_LZMA_BYTES = 128 << 20
_TOO_LARGE = "a chunk unpacks to more bytes than its shape needs"
_CUT = "a chunk is truncated"


class Unsupported(ValueError):
    """An array's metadata is sound, but asks for what is not read. The text follows its name."""


@dataclass(frozen=True)
class _Unpacker:
    name: str
    size: int
    """The bytes of a chunk's elements."""
    limit: int
    """The most that filters and checksums can make of those."""

    def __call__(self, packed: Any) -> Any:
        data = np.frombuffer(packed, np.uint8)
        head = data[:18].tobytes()
        match self.name:
            case "blosc":
                # Blosc trusts the length in its header, and would read past a shorter chunk's end.
                if len(head) < 16 or _number(head[12:16]) > len(data):
                    raise ValueError(_CUT)
                self._checked(_number(head[4:8]))
                return numcodecs.Blosc().decode(data)
            case "lz4":
                self._checked(_number(head[:4]))
                return numcodecs.LZ4().decode(data)
            case "zstd":
                size = self._checked(_zstd_size(head) or self.size)
                return numcodecs.Zstd().decode(data, np.empty(size, np.uint8))
            case "bz2":
                stream: Any = bz2.BZ2Decompressor()
            case "lzma":
                stream = lzma.LZMADecompressor(memlimit=_MAX_LZMA_BYTES)
            case _:
                # This takes the header of either gzip or zlib.
                stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
        unpacked = stream.decompress(data, self.limit + 1)
        self._checked(len(unpacked))
        if not stream.eof:
            raise ValueError(_CUT)
        return unpacked

    def _checked(self, size: int) -> int:
        if size > self.limit:
            raise ValueError(_TOO_LARGE)
        return size


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _zstd_size(head: bytes) -> int:
    """Reads the unpacked size in a Zstandard frame's header, or returns 0 if it has none."""
    if len(head) < 6:
        raise ValueError(_CUT)
    flags = head[4]
    is_one_segment = flags >> 5 & 1
    start = 6 - is_one_segment + (0, 1, 2, 4)[flags & 3]
    width = (is_one_segment, 2, 4, 8)[flags >> 6]
    return _number(head[start : start + width]) + (256 if width == 2 else 0)


class _CompressorV2(Codec):  # type: ignore[misc]
    codec_id = "ndwire"

    def __init__(self, unpack: _Unpacker) -> None:
        self._unpack = unpack

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError

    def decode(self, buf: Any, out: Any = None) -> Any:
        return self._unpack(buf)


@dataclass(frozen=True)
class _CompressorV3(BytesBytesCodec):
    unpack: _Unpacker
    is_fixed_size = False

    async def _decode_single(self, chunk_data: "Buffer", chunk_spec: "ArraySpec") -> "Buffer":
        unpacked = await asyncio.to_thread(self.unpack, chunk_data.as_numpy_array())
        return chunk_spec.prototype.buffer.from_bytes(unpacked)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: "ArraySpec") -> int:
        raise NotImplementedError


def chunk_shape(lengths: Any, axes: int) -> Shape:
    if not (isinstance(lengths, list) and is_shape(lengths) and len(lengths) == axes):
        raise ValueError("its chunks have no shape that fits the array's")
    if 0 in lengths:
        raise ValueError("its chunks are empty")
    return tuple(lengths)


def packed_limit(names: list[str], shape: Shape, dtype: Dtype) -> int:
    """Bounds the bytes of one chunk at any stage of these codecs."""
    # The widest element has 16 bytes, and so has a shard's index for each of its chunks.
    width = 32 if _RESIZING.intersection(names) else dtype.itemsize
    return math.prod(shape) * width * 9 // 8 + 4096


def _check(name: str, settings: dict[str, Any]) -> None:
    if name in ("pickle", "msgpack2", "json2"):
        raise Unsupported("holds pickled or other Python objects, which are never loaded")
    if name not in _CODECS | _COMPRESSORS or (name == "lzma" and settings.get("format") == 3):
        raise Unsupported(f"has the codec {quote(name)}, which is not supported")
    for field in _DTYPE_FIELDS:
        if settings.get(field) is not None and np.dtype(settings[field]).kind not in "biufc":
            raise Unsupported(f"has a filter to {quote(settings[field])}, which is not supported")


def _unpacker(name: str, names: list[str], shape: Shape, dtype: Dtype) -> _Unpacker:
    if len(names) > _MAX_CODECS:
        raise Unsupported(f"has over {_MAX_CODECS} codecs")
    return _Unpacker(name, math.prod(shape) * dtype.itemsize, packed_limit(names, shape, dtype))


def safe_codecs_v2(codecs: list[dict[str, Any]], shape: Shape, dtype: Dtype) -> list[Any]:
    """Checks the filters and the compressor of version 2, and returns what to give `zarr`."""
    names = [codec["id"] for codec in codecs]
    for name, codec in zip(names, codecs, strict=True):
        _check(name, codec)
    return [
        _CompressorV2(_unpacker(name, names, shape, dtype))
        if name in _COMPRESSORS
        else numcodecs.get_codec(codec)
        for name, codec in zip(names, codecs, strict=True)
    ]


def names_v3(codecs: list[dict[str, Any]]) -> list[str]:
    return [codec["name"].removeprefix("numcodecs.") for codec in codecs]


def safe_codecs_v3(codecs: list[dict[str, Any]], shape: Shape, dtype: Dtype) -> list[Any]:
    """Checks the codecs of version 3, with those inside shards, and returns what to give `zarr`."""
    names, safe = names_v3(codecs), list[Any]()
    for name, codec in zip(names, codecs, strict=True):
        _check(name, settings := codec.get("configuration", {}))
        if name in _COMPRESSORS:
            safe.append(_CompressorV3(_unpacker(name, names, shape, dtype)))
        elif name == SHARDING:
            inner = chunk_shape(settings["chunk_shape"], len(shape))
            if not math.prod(inner) <= math.prod(shape) <= _MAX_CHUNKS_A_SHARD * math.prod(inner):
                raise Unsupported(f"must have 1 to {_MAX_CHUNKS_A_SHARD} chunks in a shard")
            if not set(names_v3(settings["index_codecs"])) <= {"bytes", "transpose", *_CHECKSUMS}:
                raise Unsupported("has a codec for its shards' indexes that is not supported")
            settings = settings | {"codecs": safe_codecs_v3(settings["codecs"], inner, dtype)}
            safe.append(codec | {"configuration": settings})
        else:
            safe.append(codec)
    return safe
