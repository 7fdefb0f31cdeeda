"""The descriptions of published functions."""

from dataclasses import dataclass
from datetime import UTC, datetime

from ndwire._store.sharing import read_audience
from ndwire.errors import printable
from ndwire.ops.dtypes import Dtype
from ndwire.v1 import function_pb2
from ndwire.wire.tensors import decode_dtype


@dataclass(frozen=True, kw_only=True)
class PortInfo:
    """An input or an output of a published function."""

    name: str
    """Its name, which for an input is also its keyword."""
    dtype: Dtype
    """Its NumPy dtype."""
    shape: tuple[int | str, ...] | None
    """Its shape, with a name or "?" for each size that may differ. None if its rank may too."""
    optional: bool
    """Whether it is an input that a call may leave out."""

    @property
    def form(self) -> str:
        """Its dtype and shape as text, such as "int64[batch, 16]"."""
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return printable(f"{self.dtype}[{sizes}]")

    def __str__(self) -> str:
        return f"{printable(self.name)}: {self.form}{' = default' * self.optional}"


@dataclass(frozen=True, kw_only=True)
class FunctionInfo:
    """The description of one version of a published function."""

    name: str
    """The name to get it by: "embed", or "ada/embed" for one that ada shares."""
    version: int
    """This version's number. The first is 1."""
    versions: tuple[int, ...]
    """Every version that can be called, oldest first."""
    inputs: tuple[PortInfo, ...]
    """Its inputs in order, each a `PortInfo`."""
    outputs: tuple[PortInfo, ...]
    """Its outputs in order, each a `PortInfo`."""
    batched: bool
    """Whether each input and output has a first axis of independent rows."""
    source: str
    """What it was made from: "graph" for a Python function, or "onnx" for a model."""
    published: datetime
    """When it was published, in UTC."""
    nbytes: int
    """The size of its graph or model, and its tensors."""
    shared_with: tuple[str, ...]
    """The tenants who may also call it, or "*" alone for all. Only its owner is told."""

    @property
    def signature(self) -> str:
        """Its inputs and outputs as text, such as "(x: float32[3]) -> (output: float32[])"."""
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"


def _read_port(message: function_pb2.FunctionPort) -> PortInfo:
    names = dict(enumerate(message.size_names))
    shape = [names.get(axis) or "?" if n < 0 else n for axis, n in enumerate(message.shape)]
    return PortInfo(
        name=message.name,
        dtype=decode_dtype(message.dtype),
        shape=None if message.unknown_rank else tuple(shape),
        optional=message.optional,
    )


def read_function(message: function_pb2.FunctionInfo) -> FunctionInfo:
    return FunctionInfo(
        name=message.name,
        version=message.version,
        versions=tuple(message.versions),
        inputs=tuple(map(_read_port, message.inputs)),
        outputs=tuple(map(_read_port, message.outputs)),
        batched=message.batched,
        source=message.source,
        published=datetime.fromtimestamp(message.published_time, UTC),
        nbytes=message.size_bytes,
        shared_with=read_audience(message.shared_with),
    )
