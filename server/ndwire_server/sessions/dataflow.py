"""Starts each of a session's runs when its inputs are ready, whatever order they came in."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from ndwire.errors import Error, error, within
from ndwire.ops.spec import Spec
from ndwire_server.base import logs
from ndwire_server.base.context import Failures, RunContext
from ndwire_server.base.memory import out_of_memory
from ndwire_server.base.meter import METER
from ndwire_server.base.requests import record_request
from ndwire_server.base.tensor import Tensor
from ndwire_server.scheduler.partial import run_what_can_be
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.sessions.session import Run, Session, Slot
from ndwire_server.storage.blobs import Blob

log = logging.getLogger(__name__)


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


class Dataflow:
    """Hands each of a session's runs to the scheduler, and fills its output slots."""

    def __init__(self, scheduler: Scheduler, memory_wait_seconds: float) -> None:
        self._wait_seconds = memory_wait_seconds
        self._scheduler = scheduler

    def submit(self, session: Session, run: Run) -> bool:
        """Takes a run, under the session's lock.

        Returns True for one that is ready and too short to hand over: the caller then passes it
        to `perform` itself, outside the lock.
        """
        session.runs.add(run)
        for slot in run.outputs:
            slot.producer = run
        plan, tenant = run.program.executable.plan, session.tenant
        assert plan
        is_on_host = not run.device and all(self._is_on_host(slot, tenant) for slot in run.inputs)
        if is_on_host and self._scheduler.is_inline(
            plan, RunContext(run.cancelled, tenant, keep=True)
        ):
            return True

        def start() -> None:
            self._scheduler.submit(partial(self._dequeue, session, run, time.monotonic()), tenant)

        when_ready(run.inputs, start)
        return False

    def _dequeue(self, session: Session, run: Run, since: float) -> None:
        METER.spent("queue", time.monotonic() - since)
        self.perform(session, run)

    def perform(self, session: Session, run: Run) -> None:
        """Computes a run whose inputs are ready, fills its outputs, and wakes their waiters."""
        logs.current.request_id = run.request_id
        tensors: dict[Spec, Tensor] = {}
        context = RunContext(
            run.cancelled,
            device=run.device,
            keep=True,
            failures={},
            tenant=session.tenant,
            wait_seconds=self._wait_seconds,
            holding=session.pinned,
            live_tensors=tensors.values(),
        )
        values = self._compute(run, tensors, context)
        # Inputs that the client has freed go now, before the next run asks for memory.
        tensors.clear()
        failure = next((each for each in values if isinstance(each, Error)), None)
        status, reason = (failure.code, failure.reason or "") if failure else ("OK", "")
        record_request("Session.run", session.tenant, status, reason, time.monotonic() - run.began)
        with session.lock:
            outputs, run.outputs = run.outputs, ()
            session.runs.discard(run)
            for slot, value in zip(outputs, values, strict=True):
                slot.value, slot.producer = value, None
            for slot in outputs:
                while slot.waiters:
                    slot.waiters.pop()()
        if stream := session.stream:
            stream.wake()

    def _take_inputs(
        self, run: Run, tensors: dict[Spec, Tensor], context: RunContext
    ) -> Error | None:
        """Moves each input into `tensors`, or into the failures. Returns any fault of the run."""
        slots, run.inputs = run.inputs, ()
        for position, value in run.program.executable.reads:
            slot = slots[position]
            each = self._open(slot.value, context) if isinstance(slot.value, Blob) else slot.value
            if isinstance(each, Error):
                cast(Failures, context.failures)[value] = each
            elif each:
                array = each.array
                if array.shape != value.shape or array.dtype != value.dtype:
                    held = f"{array.dtype}{list(array.shape)}"
                    return error("BAD_ARGUMENT", f"the graph takes {value}, but was given {held}")
                tensors[value] = each
        return None

    def _compute(
        self, run: Run, tensors: dict[Spec, Tensor], context: RunContext
    ) -> list[Tensor | Error]:
        executable, failures = run.program.executable, cast(Failures, context.failures)
        try:
            if wrong := self._take_inputs(run, tensors, context):
                return [wrong] * len(run.outputs)
            results = run_what_can_be(self._scheduler, executable, tensors, context)
            return [results.get(value) or failures[value] for value in executable.outputs]
        except MemoryError:
            failure = out_of_memory()
        except Exception:
            log.exception("a run failed")
            failure = error("INTERNAL", "a run failed inside the server: see its log")
        return [failure] * len(run.outputs)

    def _open(self, blob: Blob, context: RunContext) -> Tensor | Error:
        try:
            return self._scheduler.open(blob, context)
        except MemoryError:
            return out_of_memory()
        except Error as cause:
            return within("", cause)

    def _is_on_host(self, slot: Slot, tenant: str) -> bool:
        if isinstance(slot.value, Blob):
            return self._scheduler.is_on_host(slot.value, tenant)
        return isinstance(slot.value, Tensor) and not slot.value.location
