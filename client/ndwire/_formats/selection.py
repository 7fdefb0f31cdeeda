"""Finds the tensors that fit some globs and filters, lazily, in one order, and from any place."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from ndwire._formats.cursors import DONE, Cursor, read_cursor
from ndwire._formats.entry import Checkpoint, Entry, tensor_error
from ndwire._formats.files import pick, tensors_in
from ndwire._formats.items import Filters, fits, is_one_name, key_of
from ndwire._formats.paths import FilePath
from ndwire._formats.shards import lacks_tensors
from ndwire._formats.walk import FAULTS, MEMORY, Target, Walk, parse_globs
from ndwire.errors import Error, error, within
from ndwire.ops.spec import Spec

_REMOTE_READERS = 16
_MAX_PATTERNS = 1000


class Found(NamedTuple):
    """An item, which has an entry and a spec, or else a failure."""

    key: str
    """As in `data/a.npy`, `data/b.npz:w`, `data/a.npy[3]` or `data/a.npy[0:100]`."""
    place: Cursor
    entry: Entry | None = None
    rows: range | None = None
    """The rows to read, or None for the whole tensor."""
    spec: Spec | None = None
    """The item's own. With `split` it lacks the first axis, which reading `rows` still gives."""
    failure: Error | None = None

    @property
    def cursor(self) -> str:
        """What to pass as `after`, with the same globs and filters, to go on with the next item."""
        return str(self.place)


def select(
    root: FilePath,
    globs: Sequence[str],
    match: Sequence[str] = (),
    ndim: int | None = None,
    *,
    split: bool = False,
    block_rows: int = 0,
    after: str = "",
    until: tuple[str, ...] = (),
    checkpoint: Checkpoint = lambda: None,
) -> Iterator[Found]:
    """Yields the items of the files under `root` that fit the globs, in the order of their paths.

    A folder or a shard index stands for its files, and `FILE:NAME` for some of a file's tensors.
    What several globs fit comes once. A file or a tensor that cannot be read is one failure. Only
    `root / name` is asked of the root, unless a glob starts with a wildcard. With `until`, it ends
    after the file or folder whose path has those parts.
    """
    filters = Filters(match, ndim, split, block_rows)
    with closing(_steps(root, globs, filters, after, until)) as steps:
        for step in steps:
            checkpoint()
            if isinstance(step, Found):
                yield step


def select_page(
    root: FilePath,
    globs: Sequence[str],
    filters: Filters,
    after: str,
    size: int,
    seconds: float,
    checkpoint: Checkpoint = lambda: None,
) -> tuple[list[Found], str]:
    """Returns up to `size` items of `select`, and the cursor of the next page or "" at the end.

    The page ends early after `seconds`, even if it is empty.
    """
    page: list[Found] = []
    deadline, start = time.monotonic() + seconds, read_cursor(after)
    with closing(_steps(root, globs, filters, after)) as steps:
        for step in steps:
            checkpoint()
            if isinstance(step, Found):
                if len(page) == size:
                    return page, page[-1].cursor
                page.append(step)
            place = step.place if isinstance(step, Found) else step
            if time.monotonic() > deadline and place[1:] > start[1:]:
                return page, str(place)
    return page, ""


def _steps(
    root: FilePath, globs: Sequence[str], filters: Filters, after: str, until: tuple[str, ...] = ()
) -> Generator[Found | Cursor, None, None]:
    """Yields the items, and between them the places that have been passed."""
    if filters.split and filters.block_rows:
        raise error("BAD_ARGUMENT", "give split or block_rows, but not both")
    if filters.block_rows < 0 or len(filters.match) > _MAX_PATTERNS:
        why = f"block_rows must not be negative, and match takes at most {_MAX_PATTERNS} patterns"
        raise error("BAD_ARGUMENT", why)
    start = read_cursor(after)
    walk = Walk(start).targets((), root, parse_globs(root, globs))
    targets = (
        target
        for target in takewhile(lambda each: each.parts[: len(until)] <= until, walk)
        if (target.parts, DONE) > (start.parts, start.tensor)
    )
    with closing(_with_headers(targets, start.walk)) as files:
        for target, header in files:
            done = Cursor(start.walk, target.parts, DONE)
            try:
                entries = header()
            except FAULTS as failure:
                yield Found(key_of("/".join(target.parts), None), done, failure=within("", failure))
                continue
            here = start if target.parts == start.parts else done._replace(tensor=0)
            yield from items_of(entries, filters, here)
            yield done
            if target.parts != start.parts and not target.path.is_remote:
                MEMORY.forget(start.walk, "header", str(target.path))


def _with_headers(
    targets: Iterator[Target], walk: str
) -> Generator[tuple[Target, Callable[[], list[Entry]]], None, None]:
    """Pairs each target with a call that gives its entries. Remote ones are read ahead."""
    ahead: deque[tuple[Target, Callable[[], list[Entry]]]] = deque()
    pool = ThreadPoolExecutor(_REMOTE_READERS, "ndwire-headers")
    try:
        for target in targets:
            header = partial(_header, target, walk)
            is_remote = bool(target.wants) and target.path.is_remote
            if is_remote:
                # The context is how a path learns that its reader was cancelled.
                header = partial(pool.submit(copy_context().run, header).result)
            ahead.append((target, header))
            if len(ahead) > _REMOTE_READERS or not (is_remote or len(ahead) > 1):
                yield ahead.popleft()
        yield from ahead
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _header(target: Target, walk: str) -> list[Entry]:
    if target.failure:
        raise target.failure
    if not target.wants:
        return list(target.lacking)
    return MEMORY.recall(walk, "header", str(target.path), partial(_wanted_entries, target))


def _wanted_entries(target: Target) -> list[Entry]:
    """Lists the tensors that a file is wanted for, and then those that it should have but lacks."""
    path, wants = target.path, target.wants
    entries = tensors_in(path, sparse_parts=all(want.tensor is not None for want in wants))
    chosen: set[str | None] = set()
    lacking: dict[str, Error] = {}
    present = {entry.name for entry in entries}
    for want in wants:
        names = {
            name
            for name in (present if want.names is None else want.names)
            if want.tensor is None or fits(name or "", want.tensor)
        }
        chosen |= names
        for name in filter(None, names - present):
            why = f"cannot read the model in {str(path.parent)!r}: {lacks_tensors(path, [name])}"
            lacking[name] = error("BAD_FILE", why)
        if want.is_named and want.tensor and not names and is_one_name(want.tensor):
            try:
                pick(path, entries, want.tensor)
            except FAULTS as failure:
                lacking[want.tensor] = within("", failure)
    return [entry for entry in entries if entry.name in chosen] + [
        Entry(path, name, None, None, "", lacking[name]) for name in sorted(lacking)
    ]


def items_of(entries: Sequence[Entry], filters: Filters, start: Cursor) -> Iterator[Found | Cursor]:
    """Yields the items of a file's entries from a cursor on, and a place for each that has none."""
    path = "/".join(start.parts)
    for index in range(start.tensor, len(entries)):
        entry, done = entries[index], Cursor(start.walk, start.parts, index + 1)
        key = key_of(path, entry.name).encode(errors="backslashreplace").decode()
        if not filters.admits(key, entry):
            yield done
            continue
        try:
            if key != (path if entry.name is None else f"{path}:{entry.name}"):
                raise tensor_error(
                    entry.path, entry.name, "has a name that is not UTF-8; rename it"
                )
            first = start.row if index == start.tensor else 0
            for item, rows in filters.cut(key, entry, first):
                spec, place = entry.spec(rows), done
                if rows is not None:
                    place = Cursor(start.walk, start.parts, index, rows.stop)
                    spec = Spec(spec.dtype, spec.shape[1:]) if filters.split else spec
                yield Found(item, place, entry, rows, spec)
        except FAULTS as failure:
            yield Found(key, done, failure=within("", failure))
