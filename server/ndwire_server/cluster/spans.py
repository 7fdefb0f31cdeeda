"""Keeps the scheduler's diagnostics from growing by some kilobytes with every task.

Dask opens a span whenever work follows a pause, and never forgets a span or its groups of tasks.
So all of ndwire's tasks are put in one span, which is emptied from time to time.
"""

from contextlib import AbstractContextManager
from typing import Any

import dask


def in_our_span() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = dask.annotate(
        span={"name": ("ndwire",), "ids": ("ndwire",)}
    )
    return context


async def empty_our_span(client: Any) -> None:
    # A nested function travels by value, so the scheduler needs no ndwire.
    def empty(dask_scheduler):  # type: ignore[no-untyped-def]
        spans = getattr(dask_scheduler.extensions.get("spans"), "spans", {})
        if span := spans.get("ndwire"):
            live = span.groups.intersection(dask_scheduler.task_groups.values())
            span.groups = live or {next(iter(span.groups))}
            span._metadata = None

    await client.run_on_scheduler(empty)
