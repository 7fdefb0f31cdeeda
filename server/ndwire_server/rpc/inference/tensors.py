"""The inference protocol's tensors: their datatypes, and their elements as bytes or numbers."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ndwire.errors import Error, error, quote, within
from ndwire.ops.dtypes import BOOL, DTYPES, Dtype, is_inexact
from ndwire.ops.spec import Spec, invalid
from ndwire.wire.tensors import Array
from ndwire_server.rpc.inference.inference_pb2 import InferTensorContents

DATATYPES: dict[Dtype, str] = {
    dtype: name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    for name, dtype in DTYPES.items()
    if dtype.kind != "c"
}
"""The protocol's name for each dtype that it has."""

_DTYPES = {name: dtype for dtype, name in DATATYPES.items()}
# Each datatype's field of `InferTensorContents`, and the dtype of that field's numbers.
_CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    "INT64": ("int64_contents", "int64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
}
# Ignoring one of these would give a response that its client misreads.
_OTHER_EXTENSIONS = ("classification", "shared_memory_region")


@contextmanager
def reading(name: str, earlier: Container[str]) -> Iterator[None]:
    """Refuses an input that came before, and puts the input's name in any other error."""
    try:
        if name in earlier:
            raise invalid("it is given twice")
        yield
    except Error as cause:
        raise within(f"input {quote(name)}", cause) from None


def check_parameters(parameters: Container[str]) -> None:
    """Refuses a tensor's parameter that needs an extension which this server lacks."""
    for name in _OTHER_EXTENSIONS:
        if name in parameters:
            raise invalid(f"the parameter {quote(name)} is not supported")


def spec_of(datatype: str, shape: Sequence[int]) -> Spec:
    if datatype not in _DTYPES:
        known = ", ".join(_DTYPES)
        raise error("BAD_TENSOR", f"the datatype {quote(datatype)} is not one of {known}")
    if any(abs(size) >= 2**63 for size in shape):
        raise error("BAD_TENSOR", "a size must fit in 64 bits")
    return Spec(_DTYPES[datatype], shape)


def from_bytes(data: bytes, spec: Spec) -> Array:
    """Reads little-endian elements. Any byte but 0 is true."""
    if len(data) != spec.nbytes:
        raise error("BAD_TENSOR", f"{spec} takes {spec.nbytes} bytes, but {len(data)} came")
    if spec.dtype == BOOL:
        return np.frombuffer(data, np.uint8).astype(BOOL).reshape(spec.shape)
    return np.frombuffer(data, spec.dtype).reshape(spec.shape)


def from_numbers(numbers: Array, spec: Spec) -> Array:
    """Converts a flat array of a wider dtype, and raises if a number does not fit."""
    if numbers.size != spec.size:
        raise error("BAD_TENSOR", f"{spec} takes {spec.size} numbers, but {numbers.size} came")
    with np.errstate(all="ignore"):
        array = numbers.astype(spec.dtype, copy=False)
    is_float = is_inexact(spec.dtype)
    wrong = np.isfinite(numbers) & ~np.isfinite(array) if is_float else array != numbers
    if wrong.any():
        raise error("BAD_TENSOR", f"it has {numbers[wrong][0]}, which is no {spec.dtype}")
    return array.reshape(spec.shape)


def from_contents(contents: InferTensorContents, spec: Spec) -> Array:
    if (datatype := DATATYPES[spec.dtype]) not in _CONTENTS:
        raise error("BAD_TENSOR", f"{datatype} must come in raw_input_contents")
    field, dtype = _CONTENTS[datatype]
    for other, _ in contents.ListFields():
        if other.name != field:
            raise error("BAD_TENSOR", f"{datatype} must come in {field}, not {other.name}")
    numbers = getattr(contents, field)
    return from_numbers(np.fromiter(numbers, dtype, len(numbers)), spec)
