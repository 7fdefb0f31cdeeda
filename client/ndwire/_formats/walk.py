"""Finds the files that fit some globs, in the order of their paths, each once.

All the globs go down the tree together. At each folder, a `Want` is what is left of one of them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from heapq import merge
from itertools import chain
from typing import NamedTuple

from ndwire._formats.cursors import Cursor, Memory
from ndwire._formats.diagnosis import BINARY, ZARR, file_errors, looks_like_tensors, suffix_of
from ndwire._formats.entry import Entry
from ndwire._formats.files import ZARR_MARKERS, is_zarr, split_key
from ndwire._formats.items import fits, is_one_name
from ndwire._formats.paths import Child, FilePath, exists
from ndwire._formats.shards import gaps_in_numbering, is_index, lacks_shards, shards_of
from ndwire.errors import Error, InvalidArgument, NotFound, PermissionDenied, error, unknown

FAULTS = (InvalidArgument, NotFound, PermissionDenied)
"""The errors that are one file's. Any other, such as a store that is down, ends the selection."""

_MAX_GLOBS, _MAX_GLOB_LENGTH, _MAX_DEPTH = 1000, 4096, 100
# No name sorts after this one, so it stands for a folder's end.
_END = "\U0010ffff" * 2
_NAMES_BETWEEN_MARKS = 256
MEMORY = Memory()


class Want(NamedTuple):
    """The rest of a glob. Without steps, it asks for the whole of the file or folder it is at."""

    steps: tuple[str, ...]
    tensor: str | None = None
    """The pattern after the glob's colon."""
    names: frozenset[str] | None = None
    """For a shard, the tensors that its index assigns to it. Its steps are no patterns."""
    is_named: bool = False
    """The path has had no wildcard, so it is a failure if nothing is there."""


class Target(NamedTuple):
    """A file or a Zarr folder to read, or a failure. With neither, it only marks progress."""

    parts: tuple[str, ...]
    path: FilePath
    wants: Sequence[Want] = ()
    failure: Error | None = None
    lacking: Sequence[Entry] = ()
    """For a shard index, the tensors that were asked of it by name, and that it does not have."""


@dataclass(frozen=True, slots=True)
class _Listing:
    """A folder's sorted names, with all that takes a pass over them."""

    children: list[Child]
    indexes: list[str]
    is_zarr: bool
    gaps: dict[str, str]
    """What to say of each numbered shard that a model lacks."""

    def __len__(self) -> int:
        return len(self.children)


def _list(folder: FilePath) -> _Listing:
    with file_errors("read", folder):
        # In S3 an object and a folder may share a name. The folder sorts last, and counts.
        children = list({child.name: child for child in sorted(folder.children())}.values())
    names = [child.name for child in children if not is_hidden(child.name)]
    indexes = list(filter(is_index, names))
    gaps: dict[str, str] = {}
    for missing, count in gaps_in_numbering(names):
        gaps |= dict.fromkeys(missing, lacks_shards(missing, count))
    return _Listing(children, indexes, any(c.name in ZARR_MARKERS for c in children), gaps)


def is_hidden(name: str) -> bool:
    # This includes the `._x.npy` that macOS leaves beside a copied file.
    return name.startswith(".")


def _is_pattern(step: str) -> bool:
    return "*" in step or "?" in step or "[" in step


def _is_literal(want: Want) -> bool:
    return bool(want.steps) and (want.names is not None or not _is_pattern(want.steps[0]))


def parse_globs(root: FilePath, globs: Sequence[str]) -> list[Want]:
    if not 0 < len(globs) <= _MAX_GLOBS or max(map(len, globs)) > _MAX_GLOB_LENGTH:
        why = f"give 1 to {_MAX_GLOBS} globs, of at most {_MAX_GLOB_LENGTH} characters each"
        raise error("BAD_ARGUMENT", why)
    wants = []
    for glob in globs:
        steps, tensor = split_key(root, glob)
        if not _is_pattern(steps[0]):
            # An unknown mount is the request's fault, and no file's.
            root / steps[0]
        is_named = not any(map(_is_pattern, steps))
        while steps[-1:] == ("**",):
            steps = steps[:-1]
        wants.append(Want(steps, tensor, is_named=is_named))
    return wants


def depths_reached(want: Want, parts: Sequence[str]) -> set[int]:
    """Finds how many of a path's first parts a glob's steps can stand for, by their names alone."""
    depths = {0}
    for step in want.steps:
        ahead = set(depths) if step == "**" else set()
        for depth, name in enumerate(parts):
            is_here = depth in (ahead if step == "**" else depths)
            if is_here and (is_hidden(step) or not is_hidden(name)) and fits(name, step):
                ahead.add(depth + 1)
        depths = ahead
    return depths


class Walk:
    """One pass down the tree, from a cursor's file on."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def targets(
        self, parts: tuple[str, ...], folder: FilePath, wants: Iterable[Want]
    ) -> Iterator[Target]:
        """Yields what is wanted of a folder, or of the root if there are no `parts`."""
        wants = set(wants)
        ends = [want for want in wants if not want.steps]
        listing, is_resumed = None, parts == self._cursor.parts[: len(parts)]
        try:
            if len(parts) > _MAX_DEPTH:
                raise error("BAD_FILE", f"cannot read {str(folder)!r}: it is nested too deeply")
            # A Zarr array may have millions of chunks, so its name spares it the listing.
            with file_errors("read", folder):
                is_store = bool(parts) and suffix_of(parts[-1]) == ZARR and is_zarr(folder)
            if not is_store and not all(map(_is_literal, wants)):
                listing = self._listing(folder)
                is_store = listing.is_zarr
            if is_store and ends:
                yield Target(parts, folder, ends)
                return
            if is_store:
                wants = {want for want in wants if want.steps[0] != "**"}
                if not all(map(_is_literal, wants)):
                    listing = listing or self._listing(folder)
        except FAULTS as failure:
            # A failure at the folder's own place would lie before the cursor, and be lost.
            if is_resumed and self._cursor.parts[len(parts) :] not in ((), (_END,)):
                raise
            yield Target(parts, folder, failure=failure)
            return
        yield from self._inside(parts, folder, _past_stars(wants), listing)
        if not is_resumed:
            yield Target((*parts, _END), folder)
            # A caller may go on from any item that it got, so a remote listing stays.
            if not folder.is_remote:
                MEMORY.forget(self._cursor.walk, "folder", str(folder))

    def _listing(self, folder: FilePath) -> _Listing:
        walk = self._cursor.walk
        return MEMORY.recall(walk, "folder", str(folder), partial(_list, folder), folder.is_remote)

    def _inside(
        self, parts: tuple[str, ...], folder: FilePath, wants: set[Want], listing: _Listing | None
    ) -> Iterator[Target]:
        failures: dict[str, Error] = {}
        indexes = self._follow_indexes(folder, wants, listing, failures)
        # While an index cannot be read, only the files' own names say what the folder holds.
        has_index = bool(
            listing and listing.indexes and failures.keys().isdisjoint(listing.indexes)
        )
        if listing and not has_index and any(not want.steps for want in wants):
            for name, why in listing.gaps.items():
                failures[name] = error("BAD_FILE", f"cannot read {str(folder / name)!r}: {why}")
        lacking = {name: entries for name, entries in indexes.items() if entries}
        literal: dict[str, list[Want]] = {name: [] for name in (*failures, *lacking)}
        for want in filter(_is_literal, wants):
            if len(want.steps) > 1 or want.steps[0] not in indexes:
                literal.setdefault(want.steps[0], []).append(want._replace(steps=want.steps[1:]))
        wild = [want for want in wants if not _is_literal(want)]

        names = self._names(parts, listing.children if listing else [], literal)
        for count, (name, child) in enumerate(names, 1):
            here, below = (*parts, name), [*literal.get(name, ())]
            if child and name not in indexes:
                below += (step for want in wild for step in _step(want, child, has_index))
            if name in failures:
                yield Target(here, folder, failure=failures[name])
            elif name in lacking:
                yield Target(here, folder / name, lacking=lacking[name])
            elif below:
                yield from self._at(here, folder, child, below)
            elif count % _NAMES_BETWEEN_MARKS == 0:
                yield Target(here, folder)

    def _at(
        self, parts: tuple[str, ...], folder: FilePath, child: Child | None, wants: list[Want]
    ) -> Iterator[Target]:
        """Yields what is wanted of one name in a folder. `child` is None if no listing has it."""
        try:
            with file_errors("read", path := folder / parts[-1]):
                if child:
                    is_folder = child.is_folder
                else:
                    # Asking would take a request for each file.
                    is_file = path.is_remote and suffix_of(path.name) in BINARY
                    is_folder = not is_file and path.is_folder()
                if not is_folder:
                    wants = [
                        w for w in wants if w.is_named or (not w.steps and (child or exists(path)))
                    ]
        except FAULTS as failure:
            yield Target(parts, folder, failure=failure)
            return
        yield from (
            self.targets(parts, path, wants) if is_folder else _file_targets(parts, path, wants)
        )

    def _names(
        self, parts: tuple[str, ...], children: list[Child], literal: Iterable[str]
    ) -> Iterator[tuple[str, Child | None]]:
        """Merges the listed and the literal names, in order, from the cursor on."""
        first = ""
        if self._cursor.parts[: len(parts)] == parts and len(self._cursor.parts) > len(parts):
            first = self._cursor.parts[len(parts)]
        start = bisect_left(children, first, key=lambda child: child.name)
        listed = ((children[i].name, children[i]) for i in range(start, len(children)))
        named = ((name, None) for name in sorted(literal) if name >= first)
        last = None
        for name, child in merge(listed, named, key=lambda pair: pair[0]):
            if name != last:
                yield name, child
            last = name

    def _follow_indexes(
        self,
        folder: FilePath,
        wants: set[Want],
        listing: _Listing | None,
        failures: dict[str, Error],
    ) -> dict[str, list[Entry]]:
        """Adds to `wants` the shards of each wanted index, and returns what each lacks, by name.

        It comes before the folder's files, since an index's name sorts after those of its shards.
        """
        wanted: dict[str, set[str | None]] = {}
        for want in wants:
            if len(want.steps) > 1:
                continue
            if _is_literal(want):
                is_json = suffix_of(name := want.steps[0]) == ".json"
                names = [name] if is_json and _is_file(folder / name, want) else []
            else:
                names = listing.indexes if listing else []
                names = [name for name in names if not want.steps or fits(name, want.steps[0])]
            for name in names:
                wanted.setdefault(name, set()).add(want.tensor)
        lacking: dict[str, list[Entry]] = {name: [] for name in wanted}
        for name, tensors in wanted.items():
            index = folder / name
            try:
                read = partial(shards_of, index)
                shards = MEMORY.recall(self._cursor.walk, "index", str(index), read, is_slow=True)
                for tensor in sorted(tensors, key=str):
                    fitting = [
                        Want(shard, tensor, listed, is_named=True)
                        for shard, listed in shards.items()
                        if tensor is None or any(fits(each, tensor) for each in listed)
                    ]
                    if not fitting and tensor and is_one_name(tensor):
                        why = unknown("tensor", tensor, chain(*shards.values()))
                        cause = error("BAD_FILE", f"cannot read {str(index)!r}: {why}")
                        lacking[name].append(Entry(index, tensor, None, None, "", cause))
                    wants.update(fitting)
            except FAULTS as failure:
                failures[name] = failure
        return lacking


def _is_file(path: FilePath, want: Want) -> bool:
    # What is wrong with a path is told when its turn comes.
    with suppress(OSError, *FAULTS):
        return not path.is_folder() and (want.is_named or exists(path))
    return False


def _past_stars(wants: set[Want]) -> set[Want]:
    """Adds what each `**` leaves when it stands for no folder."""
    for want in list(wants):
        while want.names is None and want.steps[:1] == ("**",):
            wants.add(want := want._replace(steps=want.steps[1:]))
    return wants


def _step(want: Want, child: Child, has_index: bool) -> Iterator[Want]:
    """Yields what is left of a folder's want or a pattern at one of the folder's names."""
    name, step = child.name, want.steps[0] if want.steps else "**"
    if is_hidden(name) and not is_hidden(step):
        return
    if step == "**":
        # Links to folders could go round in circles.
        if child.is_folder and not child.is_link:
            yield want._replace(is_named=False)
        elif not want.steps and not child.is_folder:
            # Beside an index, only the shards that it names belong to the model.
            suffix = suffix_of(name)
            if suffix in BINARY and not (has_index and suffix == ".safetensors"):
                yield want._replace(is_named=False)
    elif fits(name, step):
        # `*.pt` asks for such files, so it is told why they cannot be read. `*` does not.
        is_asked = looks_like_tensors(name) and not step.endswith("*")
        if child.is_folder or suffix_of(name) in BINARY or is_asked:
            yield want._replace(steps=want.steps[1:])


def _file_targets(parts: tuple[str, ...], path: FilePath, wants: list[Want]) -> Iterator[Target]:
    """Yields a file, and a failure for each named path that goes on below it."""
    if ends := [want for want in wants if not want.steps]:
        yield Target(parts, path, ends)
    for steps in sorted({want.steps for want in wants if want.steps}):
        why = f"cannot read {'/'.join((str(path), *steps))!r}: No such file or directory"
        yield Target((*parts, *steps), path, failure=error("BAD_FILE", why))
