"""Lists the tensors of .safetensors files.

The header is parsed here, since the library maps the file into memory, and refuses all of it for
one unknown dtype.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from ndwire._formats.dense import Dense
from ndwire._formats.diagnosis import TRUNCATED
from ndwire._formats.documents import MAX_DOCUMENT_BYTES, parse_json
from ndwire._formats.entry import Entry, is_shape, unreadable_tensor
from ndwire._formats.paths import File, FilePath, read_bytes
from ndwire.errors import quote
from ndwire.ops.dtypes import BFLOAT16, Dtype
from ndwire.ops.spec import Shape

# bfloat16 holds every value of these exactly.
_FLOAT8: dict[str, Dtype] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_DTYPES: dict[str, Dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **_FLOAT8,
}


def safetensors_entries(path: FilePath, file: File) -> list[Entry]:
    """Describes each tensor of a .safetensors file, in the order of their names."""
    length = int.from_bytes(read_bytes(file, 0, 8), "little")
    if length > MAX_DOCUMENT_BYTES:
        raise ValueError("it does not start as a safetensors file does")
    if (size := file.size - 8 - length) < 0:
        raise ValueError(TRUNCATED)
    try:
        header = parse_json(read_bytes(file, 8, length))
    except ValueError:
        header = None
    if not isinstance(header, dict):
        raise ValueError("its header is damaged; copy or download it again")
    header.pop("__metadata__", None)
    described = {name: _description(name, header[name]) for name in sorted(header)}
    filled = 0
    for start, end in sorted(span for _, _, span in described.values()):
        if start != filled:
            raise ValueError(
                "its header is damaged: its tensors overlap, or have gaps between them"
            )
        filled = end
    if filled != size:
        raise ValueError(TRUNCATED if filled > size else "it has more bytes than its header says")

    def entry(name: str, code: str, shape: Shape, start: int) -> Entry:
        if (stored := _DTYPES.get(code)) is None:
            why = f"is {quote(code)[1:-1]}, which is not supported"
            return unreadable_tensor(path, name, shape, why)
        dtype = BFLOAT16 if code in _FLOAT8 else stored
        return Entry(path, name, dtype, shape, file.version, Dense(8 + length + start, stored))

    return [entry(name, code, shape, span[0]) for name, (code, shape, span) in described.items()]


def _description(name: str, fields: Any) -> tuple[str, Shape, tuple[int, int]]:
    """Checks one tensor's fields in a header, and returns its dtype, shape and span."""
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if is_shape(
            shape
        ) and is_shape([start, end]):
            dtype = _DTYPES.get(code)
            if start <= end and (dtype is None or end - start == math.prod(shape) * dtype.itemsize):
                return code, tuple(shape), (start, end)
    raise ValueError(f"its header is damaged, at the tensor {quote(name)}")
