"""Starts each of a session's runs when its inputs are ready, whatever order they came in."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from ndwire.errors import Error, error, within
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base import logs
from ndwire_server.base.context import Failures, RunContext
from ndwire_server.base.memory import out_of_memory
from ndwire_server.base.requests import record_request
from ndwire_server.base.stopwatch import measuring
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Span
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.calls import plan_for
from ndwire_server.scheduler.donation import donated
from ndwire_server.scheduler.partial import run_what_can_be
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.sessions.session import Run, Session, Slot
from ndwire_server.storage.lazy import LazyTensor

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def when_ready(slots: Iterable[Slot], then: Callable[[], None]) -> None:
    """Calls `then`, under the session's lock, once every slot is filled. That may be now."""
    waiting = {slot for slot in slots if slot.value is None}
    left = len(waiting)

    def count_down() -> None:
        nonlocal left
        left -= 1
        if not left:
            then()

    for slot in waiting:
        slot.waiters.append(count_down)
    if not waiting:
        then()


def cancel(slots: Iterable[Slot]) -> None:
    """Stops the unfinished runs that the slots wait for. Call it under the session's lock."""
    stack, seen = list(slots), set()
    while stack:
        if (run := stack.pop().producer) and run not in seen:
            seen.add(run)
            run.cancelled.set()
            stack.extend(run.inputs)


class _Work:
    """A run whose inputs are ready, and what it has gathered to be computed."""

    __slots__ = ("context", "failures", "plan", "run", "session", "tensors")

    def __init__(self, session: Session, run: Run, wait_seconds: float) -> None:
        self.session, self.run = session, run
        self.tensors: dict[Spec, Tensor] = {}
        self.failures: Failures = {}
        self.plan: Plan | Error | None = None
        """Its plan or its fault, once it has taken its inputs."""
        self.context = RunContext(
            run.cancelled,
            device=run.device,
            keep=True,
            failures=self.failures,
            tenant=session.tenant,
            wait_seconds=wait_seconds,
            holding=session.pinned,
            live_tensors=self.tensors.values(),
            timing=run.timing,
        )


def _measured(task: Callable[[_Work], Result], work: _Work) -> Result:
    with measuring(work.run.timing):
        return task(work)


def accept(session: Session, run: Run) -> None:
    """Makes a run one of the session's, under its lock. `Dataflow.start` must follow."""
    session.runs.add(run)
    run.timing.tenant = session.tenant
    run.timing.subject = run.program.executable, run.program.tensors
    for slot in run.outputs:
        slot.producer = run


def mismatch(value: Spec, array: Array) -> Error | None:
    """Gives the error for an input, if it is not of the form that its graph declares."""
    if array.shape == value.shape and array.dtype == value.dtype:
        return None
    held = f"{array.dtype}{list(array.shape)}"
    return error("BAD_ARGUMENT", f"the graph takes {value}, but was given {held}")


def _fill(run: Run, values: list[Tensor | Error]) -> list[Callable[[], None]]:
    """Moves the values into a run's output slots, and returns those who waited for them."""
    outputs, run.outputs = run.outputs, ()
    waiters = []
    for slot, value in zip(outputs, values, strict=True):
        slot.value, slot.producer = value, None
        waiters += slot.waiters
        slot.waiters.clear()
    values.clear()
    return waiters


def _failure_of(cause: Exception) -> Error:
    if isinstance(cause, MemoryError):
        return out_of_memory()
    log.exception("a run failed")
    return error("INTERNAL", "a run failed inside the server: see its log")


class Dataflow:
    """Hands each of a session's runs to the scheduler, and fills its output slots."""

    def __init__(self, scheduler: Scheduler, memory_wait_seconds: float) -> None:
        self._wait_seconds = memory_wait_seconds
        self._scheduler = scheduler

    def start(self, session: Session, run: Run) -> None:
        """Has an accepted run computed once it is ready. Call it outside the session's lock.

        One that is ready, and too short to hand over, is computed before this returns.
        """
        work, tenant = _Work(session, run, self._wait_seconds), session.tenant
        with session.lock:
            if run.device or not all(self._is_on_host(slot, tenant) for slot in run.inputs):
                when_ready(run.inputs, partial(self._unblock, work))
                return
        plan = work.plan = _measured(self._prepare, work) if run.profiled else self._prepare(work)
        if isinstance(plan, Error) or self._scheduler.is_inline(plan, work.context):
            self._perform(work)
        else:
            self._hand_over(work)

    def _unblock(self, work: _Work) -> None:
        work.run.timing.blocked = time.monotonic() - work.run.timing.began
        self._hand_over(work)

    def _hand_over(self, work: _Work) -> None:
        waiting = Span(work.run.timing, "queue", "a thread")
        self._scheduler.submit(partial(self._dequeue, work, waiting), work.session.tenant)

    def _dequeue(self, work: _Work, waiting: Span) -> None:
        waiting.end()
        self._perform(work)

    def _perform(self, work: _Work) -> None:
        """Computes a run whose inputs are ready, fills its outputs, and wakes their waiters."""
        session, run = work.session, work.run
        logs.current.request_id = run.timing.request_id
        values = _measured(self._compute, work) if run.profiled else self._compute(work)
        if run.profiled:
            plan = run.program.executable.plan
            run.profiled.end(run.timing, plan.steps if plan else ())
        # Inputs that the client has freed go now, before the next run asks for memory.
        work.tensors.clear()
        failure = next((each for each in values if isinstance(each, Error)), None)
        status, reason = (failure.code, failure.reason or "") if failure else ("OK", "")
        record_request("Session.run", run.timing, status, reason)
        with session.lock:
            session.runs.discard(run)
            # By the time that they wake, this thread refers to no output that they could take over.
            waiters = _fill(run, values)
            while waiters:
                waiters.pop()()
        if stream := session.stream:
            stream.wake()

    def _prepare(self, work: _Work) -> Plan | Error:
        """Takes a run's inputs, and chooses a plan that overwrites those that it alone now has."""
        executable = work.run.program.executable
        try:
            if fault := self._take_inputs(work):
                return fault
            owned = donated(work.tensors, executable.donatable)
            return plan_for(executable, work.tensors, owned)
        except Exception as cause:
            return _failure_of(cause)

    def _take_inputs(self, work: _Work) -> Error | None:
        """Moves each input into the work's tensors, or its failures. Returns the run's fault."""
        run, context = work.run, work.context
        slots, run.inputs = run.inputs, ()
        work.tensors.update(run.scalars)
        for value, slot in zip(run.program.tensors, slots, strict=True):
            if value in run.program.unread:
                continue
            each = (
                self._open(slot.value, context)
                if isinstance(slot.value, LazyTensor)
                else slot.value
            )
            if isinstance(each, Error):
                work.failures[value] = each
            elif each:
                if fault := mismatch(value, each.array):
                    return fault
                work.tensors[value] = each
        return None

    def _compute(self, work: _Work) -> list[Tensor | Error]:
        plan, outputs = work.plan or self._prepare(work), work.run.program.executable.outputs
        if isinstance(plan, Error):
            return [plan] * len(outputs)
        try:
            results = run_what_can_be(self._scheduler, plan, work.tensors, work.context)
            return [results.get(value) or work.failures[value] for value in outputs]
        except Exception as cause:
            return [_failure_of(cause)] * len(outputs)

    def _open(self, lazy: LazyTensor, context: RunContext) -> Tensor | Error:
        try:
            return self._scheduler.open(lazy, context)
        except MemoryError:
            return out_of_memory()
        except Error as cause:
            return within("", cause)

    def _is_on_host(self, slot: Slot, tenant: str) -> bool:
        if isinstance(slot.value, LazyTensor):
            return self._scheduler.is_on_host(slot.value, tenant)
        return isinstance(slot.value, Tensor) and not slot.value.location
