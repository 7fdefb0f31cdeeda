"""Where in the mounts' files one input of a job's items lies."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from ndwire._formats.stamps import Stamp
from ndwire.ops.spec import Spec
from ndwire.v1 import tensor_pb2


class Extent(NamedTuple):
    """A tensor in a file, or some of its rows, which consecutive items share equally."""

    path: str
    name: str | None
    version: str
    rows: range | None
    items: int
    offset: int | None = None
    """Where the tensor starts in the file, if its elements can be read without its header."""
    stamp: Stamp | None = None
    """For rows of a tensor in many files, what those were at the listing."""

    @classmethod
    def of(cls, file: tensor_pb2.FileTensor, items: int) -> "Extent":
        rows = range(file.rows.start, file.rows.stop) if file.HasField("rows") else None
        name = file.name if file.HasField("name") else None
        version, start = file.version, file.offset
        offset = start.bytes if version and start.version == version else None
        stamp = None
        if file.HasField("stamp"):
            stamp = Stamp(range(file.stamp.band.start, file.stamp.band.stop), file.stamp.digest)
        return cls(file.path, name, version, rows, items, offset, stamp)

    @property
    def mount(self) -> str:
        return self.path.partition("/")[0]

    def part(self, start: int, stop: int) -> "Extent":
        """The extent of some of its items."""
        if self.rows is None:
            return self
        each = len(self.rows) // self.items
        return self._replace(rows=self.rows[start * each : stop * each], items=stop - start)

    def is_followed_by(self, other: "Extent") -> bool:
        """Whether the other has the next rows of the same tensor."""
        rows, more = self.rows, other.rows
        is_alike = self[:3] == other[:3] and self.stamp == other.stamp
        return bool(rows and more and rows.stop == more.start and is_alike)


class FileInput:
    """The extents of one mount that hold an input for some items, in their order.

    `spec` is that of one item. It has no elements and no open file, so a worker can be sent one.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.extents: list[Extent] = []
        self._starts = [0]
        """The first item of each extent, and then the number of items."""

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def mount(self) -> str:
        return self.extents[0].mount

    def append(self, extent: Extent) -> None:
        """Adds more items. Rows that continue the last extent join it, to be read at once."""
        count = len(self) + extent.items
        if self.extents and (last := self.extents[-1]).is_followed_by(extent):
            assert last.rows
            assert extent.rows
            rows = range(last.rows.start, extent.rows.stop)
            self.extents[-1] = last._replace(rows=rows, items=last.items + extent.items)
            self._starts[-1] = count
        else:
            self.extents.append(extent)
            self._starts.append(count)

    def take(self, items: range) -> "FileInput":
        """The input of some of its items."""
        some, starts = FileInput(self.spec), self._starts
        index = bisect_right(starts, items.start) - 1
        while (first := starts[index]) < items.stop:
            stop = min(starts[index + 1], items.stop)
            some.append(self.extents[index].part(max(items.start - first, 0), stop - first))
            index += 1
        return some

    def spans(self) -> Iterator[tuple[range, Extent]]:
        """Yields each extent with the items that it holds."""
        return zip(map(range, self._starts, self._starts[1:]), self.extents, strict=True)
