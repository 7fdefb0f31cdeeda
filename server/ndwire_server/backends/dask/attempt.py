"""One try at having Dask produce something: scatter, submit and wait."""

import math
import pickle
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from operator import call
from pkgutil import resolve_name
from threading import Lock
from typing import Any

from dask.task_spec import Task, TaskRef
from distributed import KilledWorker

from ndwire.errors import Error, error
from ndwire.wire.tensors import Array
from ndwire_server.backends.dask import node
from ndwire_server.backends.dask.internals import in_our_span, is_running
from ndwire_server.backends.dask.lineage import FutureRef, Lineage, Replica, Submission, TaskOutput
from ndwire_server.backends.dask.members import Member, Members
from ndwire_server.backends.dask.payload import TaskPayload
from ndwire_server.backends.dask.priorities import Priorities
from ndwire_server.backends.dask.task import resource
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Span
from ndwire_server.storage.blobs import Blob

NETWORK_BYTES = 3e8
"""A nominal rate between two processes, per second."""

_POLL_SECONDS = 0.05
# A refusal must arrive before the caller's own clock runs out.
_NOTICE_SECONDS = 0.2
_BACKLOG_LOCK = Lock()


class RetryableLoss(Exception):
    """A worker or the scheduler went away. Another attempt may succeed."""


def crashed() -> Error:
    return error(
        "CRASHED",
        "the workers that ran this died, one after another; if it is their memory that ran out, "
        "their logs say so",
    )


def lost(why: str) -> Error:
    return error("SESSION_LOST", f"a tensor was lost with a worker or the scheduler, and {why}")


def eligible(members: Members, device: str) -> list[Member]:
    """Lists the ready workers that can run work pinned to a device. "" is any device."""
    ready = list(members.ready.values())
    named = [member for member in ready if not device or device in member.names]
    # A GPU's worker has a core too.
    return named or (ready if device == "cpu" else [])


def _memory(member: Member) -> int:
    return member.status.memory_limit_bytes


def _with_room(members: Sequence[Member], submission: Submission) -> list[Member]:
    return [member for member in members if _memory(member) >= submission.memory_bytes]


class _Unhashed:
    """Wraps bytes so that Dask does not hash them.

    They arrive as plain bytes. Dask would hash their `repr`, which takes 60 ms a megabyte.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __dask_tokenize__(self) -> int:
        return len(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._data,)


def _task(key: object, function: str, *arguments: object) -> Any:
    """Makes a Dask task that calls a function in `node.py`.

    The function goes by its name, so that Dask's scheduler needs no ndwire.
    """
    return Task(key, call, Task(None, resolve_name, f"{node.__name__}:{function}"), *arguments)


class Attempt(ExitStack):
    """One try at running a task or fetching a tensor, with whatever must be rebuilt for it.

    `reserve` sets memory aside for what comes back. It is entered after the inputs have gone.
    """

    def __init__(
        self,
        members: Members,
        priorities: Priorities,
        context: RunContext,
        wait_seconds: float,
        reserve: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__()
        self._reserve = reserve
        self._members, self._priorities = members, priorities
        self._context = context
        self._wait_seconds = wait_seconds
        self._task_id = secrets.token_hex(8)
        self.sent = 0.0
        """When its task left for the cluster, by `time.monotonic`."""
        self._client: Any = None
        self._copies: dict[Lineage, FutureRef] = {}
        self._rebuilt: dict[Submission, list[FutureRef]] = {}

    def run(self, submission: Submission) -> tuple[list[FutureRef], TaskPayload]:
        """Runs a task. Returns the results that stay on the cluster, and a payload of the rest."""
        with self._choose(submission) as member:
            kept, reply = self._submit(submission, member, with_reply=True)
            assert reply
            self.sent = time.monotonic()
            self.callback(reply.future.release)
            try:
                inputs = [self._copies[lineage] for lineage in submission.lineages]
                with self._members.tally.watching(self._task_id, self._context.timing):
                    return kept, self._gather(reply, inputs)
            except BaseException:
                for copy in kept:
                    copy.future.release()
                raise

    def fetch(self, lineage: Lineage, span: range | None = None) -> TaskPayload:
        """Brings a value to the server, or a span of its elements in row-major order."""
        members = self._await_members("")
        copy = self._copy(lineage, None)
        if span is None:
            return self._gather(copy, [])
        key = "ndwire_piece", secrets.token_hex(8)
        task = _task(key, "piece", TaskRef(copy.future.key), span.start, span.stop)
        need = next((m for m in members if m.address == copy.address), members[0]).kind
        (future,) = self._send({key: task}, [key], need, 0.0)
        self.callback(future.release)
        return self._gather(FutureRef(future, copy.address, frozenset([need])), [copy])

    def _await_members(self, device: str) -> list[Member]:
        """Waits until some worker has the device, and returns those that do."""
        members, context = self._members, self._context
        end = context.deadline - _NOTICE_SECONDS
        if end == math.inf:
            end = time.monotonic() + self._wait_seconds
        while not ((found := eligible(members, device)) and (client := members.client)):
            self._check_cancelled()
            # With no worker at all, a job's unit holds up nothing by waiting.
            if time.monotonic() >= end and (members.ready or not context.is_job):
                what = f"no worker with {device}" if members.ready else "no worker"
                why = members.outage or f"the cluster has {what}; start one with `ndwire worker`"
                if context.deadline < time.monotonic() + _NOTICE_SECONDS:
                    raise error("DEADLINE_NO_WORKERS", f"the deadline has come, and {why}")
                raise error("NO_WORKERS", why)
            with Span(context.timing, "queue", "a worker to join"):
                time.sleep(_POLL_SECONDS)
        self._client = self._client or client
        if self._client is not client:
            raise RetryableLoss
        return found

    def _check_cancelled(self) -> None:
        if self._context.cancelled.is_set():
            raise error("CANCELLED", "it was cancelled")

    @contextmanager
    def _choose(self, submission: Submission) -> Iterator[Member]:
        """Picks the worker that should finish the task first, and adds to its backlog.

        Unless the task is marked `spread`, Dask may run it elsewhere.
        """
        members = self._await_members(submission.task.device)
        members = [each for each in members if each.reads(submission.mounts)] or members
        members = _with_room(members, submission) or [max(members, key=_memory)]
        held = dict.fromkeys((member.address for member in members), 0)
        for lineage in submission.lineages:
            copy = (replica := lineage.replica()) and replica.copy
            if copy and copy.address in held:
                held[copy.address] += lineage.spec.nbytes
        total = sum(lineage.spec.nbytes for lineage in submission.lineages)
        on_host = sum(lineage.spec.nbytes for lineage in submission.lineages if not lineage.on_gpu)

        def finish(member: Member) -> tuple[float, int]:
            moving = (total - held[member.address]) / NETWORK_BYTES
            speed = member.speed
            own = speed.seconds(submission.cost) + on_host / speed.transfer_bytes
            return member.backlog_seconds + moving + own, member.stored_bytes

        with _BACKLOG_LOCK:
            member = min(members, key=finish)
            seconds = member.speed.seconds(submission.cost)
            member.backlog_seconds += seconds
        try:
            yield member
        finally:
            with _BACKLOG_LOCK:
                member.backlog_seconds = round(member.backlog_seconds - seconds, 9)

    def _submit(
        self, submission: Submission, member: Member, with_reply: bool
    ) -> tuple[list[FutureRef], FutureRef | None]:
        """Submits a task. Returns the futures of its kept results, and that of its reply."""
        operands = [
            self._copy(x, member) if isinstance(x, Lineage) else x for x in submission.inputs
        ]
        others = eligible(self._members, submission.task.device)
        fits_only_some = 0 < len(_with_room(others, submission)) < len(others)
        need = member.address if submission.spread or fits_only_some else submission.task.device
        need = need if need in member.names else member.kind
        needs = frozenset([need]).union(*(x.needs for x in operands if isinstance(x, FutureRef)))
        token = secrets.token_hex(8)
        seconds = member.speed.seconds(submission.cost)
        priority, flow = self.enter_context(self._priorities.rank(submission.task, seconds))
        # Dask learns how long tasks take by their names, so a name says about how long.
        size = "abcdefgh"[min(int(seconds * 100).bit_length() // 2, 7)]
        main = f"ndwire_{size}", token, flow
        task = submission.task._replace(id=self._task_id if with_reply else "")
        graph: dict[Any, Any] = {
            main: _task(
                main,
                "perform",
                _Unhashed(pickle.dumps(task)),
                flow,
                *(
                    TaskRef(x.future.key) if isinstance(x, FutureRef) else _Unhashed(x)
                    for x in operands
                ),
            )
        }
        keys: list[Any] = [main]
        if len(submission.kept) > 1:
            keys = [("ndwire_pick", token, index) for index in range(len(submission.kept))]
            graph |= {key: _task(key, "pick", TaskRef(main), key[-1]) for key in keys}
        if submission.kept and with_reply:
            keys.append(key := ("ndwire_rest", token))
            graph[key] = _task(key, "rest", TaskRef(main), len(submission.kept))
        futures = self._send(graph, keys, need, priority)
        kept = [
            FutureRef(future, member.address, needs) for future in futures[: len(submission.kept)]
        ]
        return kept, FutureRef(
            futures[-1], member.address, frozenset([need])
        ) if with_reply else None

    def _send(self, graph: dict[Any, Any], keys: list[Any], need: str, priority: float) -> Any:
        resources = {resource(need): 1}
        self._members.submitted += 1
        try:
            with in_our_span():
                return self._client.get(
                    graph, keys, sync=False, resources=resources, priority=priority
                )
        except Exception as cause:
            if is_running(self._client):
                raise
            raise RetryableLoss from cause

    def _is_usable(self, copy: FutureRef) -> bool:
        """Whether a copy is on the cluster, or Dask is able to bring it back."""
        future = copy.future
        if future.client is not self._client or self._members.client is not self._client:
            return False
        is_coming = future.status in ("pending", "lost") and copy.needs <= self._members.offered
        return is_coming or bool(future.status == "finished")

    def _copy(self, lineage: Lineage, near: Member | None) -> FutureRef:
        """Returns a value's copy on the cluster, restoring it if it has no usable one."""
        if lineage not in self._copies:
            replica = lineage.replica() or Replica()
            with replica.lock:
                if not ((copy := replica.copy) and self._is_usable(copy)):
                    copy = replica.copy = self._restore(lineage, near)
                self._copies[lineage] = copy
        return self._copies[lineage]

    def _restore(self, lineage: Lineage, near: Member | None) -> FutureRef:
        """Puts a value on the cluster, by running its task again or by scattering it."""
        origin = lineage.origin
        if isinstance(origin, TaskOutput):
            submission = origin.submission
            if submission not in self._rebuilt:
                # A value is the same on any device, and its own may never come back.
                again = (
                    submission
                    if eligible(self._members, submission.task.device)
                    else replace(submission, task=submission.task._replace(device=""))
                )
                with self._choose(again) as member:
                    self._rebuilt[submission] = self._submit(again, member, with_reply=False)[0]
                for reference, copy in zip(
                    submission.replicas, self._rebuilt[submission], strict=True
                ):
                    replica = reference()
                    if replica and not ((old := replica.copy) and self._is_usable(old)):
                        replica.copy = copy
            return self._rebuilt[submission][origin.position]
        member = near or self._await_members("")[0]
        array = load(origin, self._context, may_map=True) if isinstance(origin, Blob) else origin
        payload = TaskPayload([Tensor(array)], on_gpu=lineage.on_gpu)
        member.stored_bytes += lineage.spec.nbytes
        self._members.submitted += 1

        async def scatter() -> Any:
            key = "ndwire_data", secrets.token_hex(8)
            sent = await self._client.scatter({key: payload}, [member.address], direct=True)
            return sent[key]

        with Span(self._context.timing, "transfer", "to a worker"):
            return FutureRef(self._wait(scatter(), [], member.address), member.address)

    def _gather(self, copy: FutureRef, inputs: Sequence[FutureRef]) -> TaskPayload:
        async def gather() -> Any:
            return await self._client.gather(copy.future, direct=True)

        self.enter_context(self._reserve())
        payload: TaskPayload = self._wait(gather(), [copy, *inputs])
        return payload

    def _wait(
        self, coroutine: Coroutine[Any, Any, Any], copies: Sequence[FutureRef], address: str = ""
    ) -> Any:
        """Waits for a coroutine. Raises `RetryableLoss` if its copies or its worker are lost.

        The coroutine is never cancelled, since Dask shares one transfer among several.
        """
        # It is popped from its list, so that no cycle through an exception keeps tensors alive.
        pending = [self._members.start(_capture(coroutine))]
        while not wait(pending, _POLL_SECONDS).done:
            self._check_cancelled()
            has_left = address and address not in self._members.offered
            stuck = [copy for copy in copies if not self._is_usable(copy)]
            if (has_left or stuck) and not wait(pending, _POLL_SECONDS).done:
                for copy in stuck:
                    copy.future.release()
                raise RetryableLoss
        value, failure = pending.pop().result()
        if failure is KilledWorker:
            raise crashed()
        if failure:
            raise RetryableLoss(f"{address}: {value}" if address else value)
        return value


async def _capture(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, type | None]:
    """Awaits a coroutine. Returns its value and None, or its exception's text and type."""
    try:
        return await coroutine, None
    except GeneratorExit:
        raise
    except BaseException as cause:
        # What Dask raises for a lost key is a `CancelledError`.
        return repr(cause)[:200], type(cause)


def load(blob: Blob, context: RunContext, may_map: bool = False) -> Array:
    """Reads a blob. A spooled one that is damaged is reported as a lost tensor."""
    try:
        return blob.map() if may_map and blob.is_large else blob.load(context)
    except Error as cause:
        if cause.reason == "DATA_LOSS" and not blob.is_synced:
            raise lost(f"its copy on disk is gone too: {cause}") from None
        raise
