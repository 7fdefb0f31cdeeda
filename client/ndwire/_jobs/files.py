"""`Files`, the items of a job that the server finds in its mounts, and their submission."""

from collections.abc import Callable, Iterable
from os import PathLike

import numpy as np

from ndwire._arguments import check_integer
from ndwire._jobs.fingerprint import SETTING_PARTS, Fingerprint
from ndwire._jobs.function import JobFunction, OpFunction
from ndwire._jobs.submission import Submission, failure_of
from ndwire._request_operands import RequestOperands
from ndwire._store.selection import selection
from ndwire._transport.transfers import Transfers
from ndwire.errors import InvalidArgument
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import job_pb2, tensor_pb2
from ndwire.wire import tensors as wire


class Files:
    """The tensors in files of the server's mounts, as the items for `Jobs.submit`.

    The server lists and reads them itself, so no elements pass through the client.

    Args:
        globs: One pattern or several, each starting with a mount's name. `*` stays within a folder,
            and `**` crosses folders. A folder or a shard index stands for its files.
        match: One pattern or several. Only tensors whose name or key fits one are items.
        ndim: Only items with this many axes.
        split: Whether to make an item of each index of a tensor's first axis.
        block_rows: Makes an item of each block of this many rows. A tensor's last may be shorter.

    A key is as in "data/model.safetensors:fc.weight". A row adds "[3]", and a block "[0:64]".
    """

    __slots__ = ("_selection",)

    def __init__(
        self,
        globs: str | PathLike[str] | Iterable[str | PathLike[str]],
        *,
        match: str | Iterable[str] | None = None,
        ndim: int | None = None,
        split: bool = False,
        block_rows: int | None = None,
    ) -> None:
        if split and block_rows is not None:
            raise invalid("choose split or block_rows, not both")
        self._selection = selection(globs, match, ndim)
        self._selection.split = bool(split)
        if block_rows is not None:
            self._selection.block_rows = check_integer(block_rows, "block_rows", 1, 2**63 - 1)

    def __repr__(self) -> str:
        fields = (
            f"{field.name}={list(value) if field.name in ('globs', 'match') else value!r}"
            for field, value in self._selection.ListFields()
        )
        return f"ndwire.Files({', '.join(fields)})"


class FileSubmission(Submission):
    """Has the server list a job's files a page at a time, and sends the graphs that it asks for."""

    def __init__(
        self,
        files: Files,
        transfers: Transfers,
        header: job_pb2.SubmitJobRequest,
        fingerprint: Fingerprint,
    ) -> None:
        super().__init__(transfers, header, fingerprint)
        self._items = job_pb2.FileItems(selection=files._selection)
        fingerprint.add("files", repr(files))

    def add_all(self, function: JobFunction, items: object, on_sent: Callable[[], object]) -> None:
        """Goes on from where the server has got to, and calls `on_sent` after each page."""
        self._function, fingerprint = function, self._fingerprint
        fingerprint.check(SETTING_PARTS)
        if isinstance(function, OpFunction):
            # An op's graph depends only on how many inputs an item has.
            self._items.graph = function.graph_for([Spec(np.dtype(bool), ())])
        elif probe := fingerprint.earlier_probe:
            self._choose(tensor_pb2.TensorSpec.FromString(bytes.fromhex(probe)))
            fingerprint.check(["function"])
        while self.job.state <= job_pb2.JOB_STATE_SUBMITTING:
            self._send_surplus()
            needed = self._send(self._write_page).needed
            function.shared.clear()
            function.graphs.clear()
            del self._items.choices[:]
            self._items.choices.extend(map(self._choose, needed))
            on_sent()

    def _write_page(self, request: job_pb2.SubmitJobRequest, operands: RequestOperands) -> None:
        self._write_definitions(self._function.graphs, request, operands)
        request.files.CopyFrom(self._items)
        parts = (*SETTING_PARTS, "function") if self._fingerprint.probe else SETTING_PARTS
        request.bookmark = self._fingerprint.encode(parts)

    def _choose(self, spec: tensor_pb2.TensorSpec) -> job_pb2.GraphChoice:
        choice = choose_graph(self._function, spec)
        if choice.graph:
            self._fingerprint.probe = self._fingerprint.probe or spec.SerializeToString().hex()
        return choice


def choose_graph(function: JobFunction, spec: tensor_pb2.TensorSpec) -> job_pb2.GraphChoice:
    """Traces a function for items of a spec."""
    try:
        return job_pb2.GraphChoice(spec=spec, graph=function.graph_for([wire.decode_spec(spec)]))
    except InvalidArgument as cause:
        return job_pb2.GraphChoice(spec=spec, failure=failure_of(cause))
