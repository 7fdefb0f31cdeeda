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
        if not (book := dask_scheduler.extensions.get("spans")):
            return
        live = set(dask_scheduler.task_groups.values())
        if ours := book.spans.get("ndwire"):
            ours.groups = ours.groups & live or {next(iter(ours.groups))}
            ours._metadata = None
        # A scatter cannot name its span.
        for span in list(book.spans.values()):
            names = {group.name for group in span.groups}
            if span is not ours and names == {"ndwire_data"} and not span.groups & live:
                del book.spans[span.id]
        indexes = book.spans_search_by_name["default",], book.spans_search_by_tag["default"]
        for index in (book.root_spans, *indexes):
            index[:] = [span for span in index if span.id in book.spans]

    await client.run_on_scheduler(empty)
