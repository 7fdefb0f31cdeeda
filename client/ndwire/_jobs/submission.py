"""Reads a job's items, and sends them a batch at a time.

Small items of the same dtypes and shapes are stacked, so that they travel and run as one tensor.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from ndwire._arguments import Operand, is_sparse, why_no_array
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire._jobs.fingerprint import ALL_PARTS, SETTING_PARTS, Fingerprint
from ndwire._jobs.function import JobFunction
from ndwire._request_operands import RequestOperands, sendable
from ndwire._store.text import check_text
from ndwire._transport.retry import retry, through_restarts
from ndwire._transport.transfers import INLINE_BYTES, Transfers
from ndwire.errors import Error, InvalidArgument, quote, within
from ndwire.ops.spec import MAX_RANK, Spec, invalid
from ndwire.v1 import job_pb2, stream_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.jobs import MAX_ITEMS, other_output

_GRAPHS_PER_REQUEST = 64
_FIRST_CONTACT_SECONDS = 5.0
# An item with more bytes than this gains nothing from being stacked.
_MAX_STACKED_BYTES = INLINE_BYTES // 4


class Item:
    """An item for `Jobs.submit` that has a key, by which its result is known.

    Example:
        items = (ndwire.Item(f"{n} squared", n, n) for n in (2, 3))
        job = client.jobs.submit("multiply", items)
        assert [(r.key, r.value) for r in job.results()] == [("2 squared", 4), ("3 squared", 9)]
    """

    __slots__ = ("inputs", "key")

    def __init__(self, key: object, /, *inputs: Any) -> None:
        self.key = str(key)
        """The key, converted with `str`. It may have up to 1,024 bytes."""
        self.inputs = inputs
        """The item's inputs, in order: local arrays, remote arrays or numbers."""

    def __repr__(self) -> str:
        return f"<ndwire.Item {self.key!r} of {len(self.inputs)} inputs>"


def keyed_items(items: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yields the key and the inputs of each of `submit`'s items. The default key is the index."""
    if isinstance(items, str | PathLike):
        raise invalid(
            f"items must be arrays, not the text {quote(str(items))}; load a file with numpy.load, "
            "name the server's files with ndwire.Files, or give yours to `ndwire job submit`"
        )
    if is_sparse(items):
        raise invalid(f"items: {why_no_array(items)}")
    if isinstance(items, bytes) or not isinstance(items, Iterable):
        raise invalid(f"items must be an iterable or a mapping, not {quote(items)}")
    pairs = items.items() if isinstance(items, Mapping) else enumerate(items)
    return (
        (item.key, item.inputs)
        if isinstance(item, Item)
        else (str(key), item if isinstance(item, tuple) else (item,))
        for key, item in pairs
    )


class _Stack(NamedTuple):
    """The items of one batch that have the same dtypes and shapes."""

    graph: str
    specs: Sequence[Spec]
    nbytes: int
    """The size of one item."""
    positions: list[int]
    """Each item's index in the batch."""
    columns: list[list[bytes]]
    """For each input, the bytes of each item."""


class Submission:
    """Sends one job to the server, as a series of `SubmitJob` requests.

    `header` has the fields that every request repeats, such as the request id. `job` is the job as
    the latest reply described it.
    """

    def __init__(
        self, transfers: Transfers, header: job_pb2.SubmitJobRequest, fingerprint: Fingerprint
    ) -> None:
        self.job = job_pb2.Job()
        self._transfers = transfers
        self._header = header
        self._deadline = Deadline()
        self._fingerprint = fingerprint
        self._start_batch()

    def _start_batch(self) -> None:
        self._keys: list[str] = []
        self._bytes = 0
        self._stacks: dict[Hashable, _Stack] = {}
        self._unstacked: list[tuple[int, str, list[Operand | Value]]] = []
        self._failures: list[job_pb2.ItemFailure] = []

    def look_up(self) -> None:
        """Asks how far an earlier submission with this request id came, and claims the output."""

        def fill(request: job_pb2.SubmitJobRequest, request_operands: RequestOperands) -> None:
            # This request makes the job if there is none, and so fixes its device.
            request.bookmark = self._fingerprint.encode(["device"])

        self._fingerprint.add("device", self._header.device)
        previous = self._send(fill).bookmark
        if self._header.output and not self.job.output:
            raise invalid("this server is of version 0.1, which cannot write to an output folder")
        if self._header.output != self.job.output:
            raise other_output(self.job.id, self.job.output)
        if self._fingerprint.is_enabled:
            self._fingerprint.resume(self.job, previous)

    def add_all(
        self,
        function: JobFunction,
        items: Iterator[tuple[str, tuple[Any, ...]]],
        on_sent: Callable[[], object],
    ) -> None:
        """Sends the items that the server lacks, and calls `on_sent` after each full batch.

        Items that the server already has are still read and traced, to check that they have not
        changed. It stops early if another process completes the submission.
        """
        self._function = function
        self._fingerprint.check(SETTING_PARTS)
        for key, inputs in islice(items, self.job.items):
            if self._add(key, inputs):
                self._start_batch()
        self._start_batch()
        self._fingerprint.check(ALL_PARTS)
        for key, inputs in items:
            if self._add(key, inputs):
                self._flush(last=False)
                on_sent()
                if self.job.state != job_pb2.JOB_STATE_SUBMITTING:
                    return
        self._flush(last=True)

    def _add(self, key: str, inputs: tuple[Any, ...]) -> bool:
        """Adds an item to the batch, and returns whether that is now full."""
        position = len(self._keys)
        self._keys.append(key if len(key) < 200 and key.isascii() else check_text(key, "a key"))
        self._bytes += len(key)
        # Most items are plain arrays of a form that this batch has seen.
        forms = tuple([(x.dtype, x.shape) if type(x) is np.ndarray else None for x in inputs])
        if stack := self._stacks.get(forms):
            values: Sequence[Operand | Value | wire.Array] = inputs
            self._append(stack, position, inputs)
        else:
            values = ()
            try:
                values = operands = self._operands(inputs)
                self._add_operands(position, operands)
            except InvalidArgument as cause:
                self._add_failure(position, cause)
        if self._fingerprint.is_enabled:
            self._fingerprint.add_item(key, values)
        return len(self._keys) == MAX_ITEMS or self._bytes >= INLINE_BYTES

    def _operands(self, inputs: tuple[Any, ...]) -> list[Operand | Value]:
        """Converts an item's inputs. An `Error` among them, as from a bad file, fails the item."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        for x in inputs:
            if isinstance(x, Error):
                raise within("", x)
        return [sendable(x, f"input {i}", self._deadline) for i, x in enumerate(inputs)]

    def _add_failure(self, position: int, cause: Error) -> None:
        failure = failure_of(cause)
        self._failures.append(job_pb2.ItemFailure(position=position, failure=failure))
        self._bytes += len(failure.message)

    def _add_operands(self, position: int, values: list[Operand | Value]) -> None:
        """Adds an item that matched no stack: to a new stack if it is small and local, or alone."""
        specs = [value.spec for value in values]
        graph, nbytes = self._function.graph_for(specs), sum(spec.nbytes for spec in specs)
        local = [x for x in values if isinstance(x, Operand) and x.spec.ndim < MAX_RANK]
        if (
            len(local) == len(values) > 0
            and nbytes <= _MAX_STACKED_BYTES
            and not any(x.weak for x in specs)
        ):
            forms = tuple([(spec.dtype, spec.shape) for spec in specs])
            fresh = _Stack(
                graph=graph, specs=specs, nbytes=nbytes, positions=[], columns=[[] for _ in specs]
            )
            arrays = [wire.little_endian(x.array) for x in local]
            self._append(self._stacks.setdefault(forms, fresh), position, arrays)
            return
        # The caller may reuse an array for its next item, so it is copied. A large one fills the
        # batch, and is sent before the next item is read.
        if nbytes < INLINE_BYTES:
            values = [
                Operand(x.array.copy(), x.spec) if isinstance(x, Operand) else x for x in values
            ]
        self._unstacked.append((position, graph, values))
        self._bytes += nbytes + 128 * len(values)

    def _append(self, stack: _Stack, position: int, arrays: Sequence[wire.Array]) -> None:
        stack.positions.append(position)
        for column, array in zip(stack.columns, arrays, strict=True):
            column.append(array.tobytes())
        self._bytes += stack.nbytes

    def _send_surplus(self) -> None:
        """Sends the new graphs and shared values that would not fit in the next request."""
        function = self._function
        # Large shared values go one at a time, since the server holds each in memory meanwhile.
        for name in [
            name for name, x in function.shared.items() if x.spec.nbytes > _MAX_STACKED_BYTES
        ]:
            self._send(partial(_write_shared, {name: function.shared.pop(name)}))
        while len(function.graphs) > _GRAPHS_PER_REQUEST:
            some = dict(function.graphs.popitem() for _ in range(_GRAPHS_PER_REQUEST))
            self._send(partial(self._write_definitions, some))
            function.shared.clear()

    def _flush(self, last: bool) -> None:
        """Sends the current batch, with the graphs and shared values that are new."""
        function, first, fingerprint = self._function, self.job.items, self._fingerprint.encode()
        self._send_surplus()

        def fill(request: job_pb2.SubmitJobRequest, request_operands: RequestOperands) -> None:
            self._write_definitions(function.graphs, request, request_operands)
            self._write_batch(request.batch, request_operands)
            request.last, request.bookmark = last, fingerprint

        bookmark = self._send(fill).bookmark
        is_added = bookmark == fingerprint and self.job.items == first + len(self._keys)
        if self.job.state == job_pb2.JOB_STATE_SUBMITTING and (last or not is_added):
            raise invalid("another submission with this request_id is under way")
        function.shared.clear()
        function.graphs.clear()
        self._start_batch()

    def _write_definitions(
        self,
        graphs: Mapping[str, job_pb2.JobGraph],
        request: job_pb2.SubmitJobRequest,
        request_operands: RequestOperands,
    ) -> None:
        _write_shared(self._function.shared, request, request_operands)
        for name, graph in graphs.items():
            request.graphs[name].CopyFrom(graph)

    def _write_batch(self, batch: job_pb2.ItemBatch, request_operands: RequestOperands) -> None:
        batch.keys.extend(self._keys)
        batch.failures.extend(self._failures)
        for graph, specs, _, positions, columns in self._stacks.values():
            group = batch.groups.add(graph=graph, positions=positions, stacked=True)
            for spec, column in zip(specs, columns, strict=True):
                tensor = group.inputs.add().tensor
                tensor.dtype, tensor.data = wire.encode_dtype(spec.dtype), b"".join(column)
                tensor.shape.extend((len(positions), *spec.shape))
        for position, graph, values in self._unstacked:
            group = batch.groups.add(graph=graph, positions=[position])
            for value in values:
                request_operands.write(group.inputs.add(), value)

    def _send(
        self, fill: Callable[[job_pb2.SubmitJobRequest, RequestOperands], None]
    ) -> job_pb2.SubmitJobResponse:
        """Sends the request that `fill` writes, with retries, and returns the reply."""
        transport = self._transfers.transport

        def attempt() -> job_pb2.SubmitJobResponse:
            request = job_pb2.SubmitJobRequest(first_index=self.job.items)
            request.MergeFrom(self._header)
            with RequestOperands(self._transfers, self._deadline) as request_operands:
                fill(request, request_operands)
                return transport.unary(
                    "SubmitJob", request, job_pb2.SubmitJobResponse, self._deadline
                )

        # A server that has never answered is more likely absent than restarting.
        seconds = (
            transport.timeout if self.job.id else min(transport.timeout, _FIRST_CONTACT_SECONDS)
        )
        reply = retry(attempt, through_restarts(seconds), self._deadline)
        self.job = reply.job
        return reply


def _write_shared(
    values: Mapping[str, Operand | Value],
    request: job_pb2.SubmitJobRequest,
    request_operands: RequestOperands,
) -> None:
    for name, value in values.items():
        request_operands.write(request.shared[name], value)


def failure_of(cause: Error) -> stream_pb2.Failure:
    """Writes the error that an item is to fail with."""
    message = str(cause)[:1000].encode(errors="backslashreplace").decode()
    return stream_pb2.Failure(reason=cause.reason or "BAD_ARGUMENT", message=message)
