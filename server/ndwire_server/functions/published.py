"""One version of a published function, as it is held in memory."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

from ndwire.v1 import function_pb2
from ndwire_server.functions.graph_source import GraphSource
from ndwire_server.functions.models import model_source
from ndwire_server.functions.ports import Ports
from ndwire_server.functions.source import Port, Source
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.function_tables import SOURCE, Audience, FunctionRow


class Body:
    """What a version is made of. Its blobs can be read for as long as this lives."""

    def __init__(
        self, row: FunctionRow, blobs: Mapping[str, Blob], source: Source | None = None
    ) -> None:
        self.row = row
        self.ports = Ports.from_json(row.ports)
        self.blobs = blobs
        self.tensors = {name: blob for name, blob in blobs.items() if name != SOURCE}
        self.identity = blobs[SOURCE].key, row.version
        self._source = source
        self._loading = threading.Lock()
        for blob in self.tensors.values():
            blob.keep_cached, blob.owner = True, row.owner

    @property
    def size(self) -> int:
        """Estimates the memory that it takes, apart from tensors that have been loaded."""
        rows = sum(1024 + len(blob.data or b"") for blob in self.blobs.values())
        # A parsed graph takes many times its bytes.
        return rows + 8 * self.blobs[SOURCE].spec.nbytes

    def source(self) -> Source:
        with self._loading:
            if not self._source:
                stored = self.blobs[SOURCE].read_bytes()
                specs = {name: blob.spec for name, blob in self.tensors.items()}
                if self.row.kind == "onnx":
                    self._source = model_source(stored, specs)
                else:
                    self._source = GraphSource(function_pb2.GraphSource.FromString(stored), specs)
            return self._source


class Published(NamedTuple):
    """A version, with what was true of its name when it was looked up."""

    owner: str
    name: str
    version: int
    versions: tuple[int, ...]
    batched: bool
    audience: Audience
    body: Body

    @property
    def kind(self) -> str:
        """Either "graph" or "onnx"."""
        return self.body.row.kind

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.body.ports.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.body.ports.outputs

    @property
    def source(self) -> Source:
        return self.body.source()

    @property
    def tensors(self) -> Mapping[str, Blob]:
        return self.body.tensors

    @property
    def identity(self) -> tuple[int, int]:
        """A key for caches that no other version has, and that keeps no blob alive."""
        return self.body.identity
