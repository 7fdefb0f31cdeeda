"""Prints a float32 convolution layer as LLVM's text. `conv.py` decides its arguments.

A *vector* is a register's worth of consecutive positions of the window in one image. A block of
vectors is *packed*: for each term of the sums, which is a channel and a tap of the window, the
elements of x are copied into *panels*, each two vectors wide. A *tile* is a few filters times a
panel. It is summed in registers, from weights that are read where they lie, and is stored once,
with its bias, residual and bounds applied.

A depthwise layer, with one filter for each channel, would use a packed element only once. So its
tiles are a few channels of one vector, and read x directly.
"""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from ndwire_server.backends.cpu.vector_code import VectorCode

Number = TypeVar("Number", int, str)

TILE_ROWS, MAX_BLOCK = 6, 64
_HEIGHTS = (TILE_ROWS, 4, 1)
# Channels that are packed together. More would compete for one set of the cache.
_CHANNELS = 8
_PARAMETERS = "ptr %places, ptr %panels, i64 %count, i64 %first, float %low, float %high"


class Arguments(NamedTuple, Generic[Number]):
    """What the code is called with. The arrays are row-major, and 0 stands for an absent one."""

    x: Number
    weight: Number
    bias: Number
    residual: Number
    out: Number
    reads: Number
    """For each tap and each vector of an image, two int32s: an index into a channel, and whether
    the lanes' elements follow one another from there."""
    indices: Number
    """For the same, each lane's int32 index into a channel, or -1 for padding."""
    groups: Number
    channels: Number
    """In a group, as the filters are."""
    filters: Number
    taps: Number
    plane: Number
    positions: Number
    vectors: Number
    """In an image."""
    block: Number
    """The vectors that are packed at once: an even number up to `MAX_BLOCK`."""
    panel_size: Number
    panels: Number
    """Scratch space for a block, with 64 bytes to spare for aligning it."""
    first_group: Number
    end_group: Number
    first_vector: Number
    end_vector: Number
    first_filter: Number
    end_filter: Number


def print_conv(lanes: int) -> str:
    """Prints the function `main(arguments, low, high)`, and those that it calls."""
    printers: list[_Printer] = []

    def new() -> _Printer:
        printers.append(_Printer(lanes))
        return printers[-1]

    functions = [new().main(), new().pack()]
    for rows in _HEIGHTS:
        functions += [new().tiles(rows, 2), new().tiles(rows, 1), new().depthwise(rows)]
    return "\n".join([*sorted({line for p in printers for line in p.declarations}), *functions])


class _Printer(VectorCode):
    """Prints one function.

    Each vector of a block has four `%places`: the offset of its image in x, its number in the
    image, its offset in the result's first channel, and how many of its lanes are positions.
    """

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        self._given = Arguments(
            *[self.integer("%arguments", i) for i in range(len(Arguments._fields))]
        )

    def main(self) -> str:
        given, places = self._given, self.variable(f"[{4 * MAX_BLOCK} x i64]")
        panels = self.pointer(self(f"and i64 {self.plus(given.panels, 63)}, -64"))
        width = self.plus(0, given.channels, given.filters)
        with self.counting(given.first_vector, given.end_vector, given.block) as first:
            count = self.left(first, given.end_vector, given.block)
            self._place(places, first, count)
            with self.when(f"icmp eq i64 {width}, 1"):
                for rows, group in self._by_heights(given.first_group, given.end_group):
                    self._call(f"depthwise{rows}", places, panels, count, group)
            with (
                self.when(f"icmp ne i64 {width}, 1"),
                self.counting(given.first_group, given.end_group) as group,
            ):
                self._call("pack", places, panels, count, group)
                self._multiply(places, panels, count, self.plus(0, group, given.filters))
        return self.function("main", "float %low, float %high")

    def _call(
        self, name: str, places: str, panels: str, count: str, first: str, more: str = ""
    ) -> None:
        """Calls a function that takes `_PARAMETERS`, and perhaps more."""
        self.lines.append(
            f"call void @{name}(ptr %arguments, ptr {places}, ptr {panels}, i64 {count}, "
            f"i64 {first}, float %low, float %high{more})"
        )

    def _by_heights(self, start: str, stop: str) -> Iterator[tuple[int, str]]:
        """Covers some rows with the tallest tiles. Yields each loop's height and first row."""
        for rows in _HEIGHTS:
            rest = self(f"urem i64 {self(f'sub i64 {stop}, {start}')}, {rows}")
            end = self(f"sub i64 {stop}, {rest}")
            with self.counting(start, end, rows) as first:
                yield rows, first
            start = end

    def _place(self, places: str, first: str, count: str) -> None:
        given = self._given
        with self.counting("0", count) as vector:
            number = self.plus(first, vector)
            image, own = (self(f"{op} i64 {number}, {given.vectors}") for op in ("udiv", "urem"))
            start = self.plus(0, own, self.lanes)
            fields = (
                self.plus(0, image, given.groups, given.channels, given.plane),
                own,
                self.plus(start, image, given.groups, given.filters, given.positions),
                self.left(start, given.positions, self.lanes),
            )
            for index, field in enumerate(fields):
                place = self.at(places, self.plus(index, vector, 4), kind="i64")
                self.lines.append(f"store i64 {field}, ptr {place}")

    def _multiply(self, places: str, panels: str, count: str, base: str) -> None:
        """Multiplies a block by the filters of the group whose first is number `base`."""
        given, paired = self._given, self(f"and i64 {count}, -2")
        last_place = self.at(places, paired, 4, kind="i64")
        last_panel = self.at(panels, self(f"lshr i64 {count}, 1"), given.panel_size)
        span = self.plus(base, given.first_filter), self.plus(base, given.end_filter)
        for rows, first in self._by_heights(*span):
            # Seeing how these differ, LLVM would add them up again for each term.
            weights = "".join(f", ptr {self._filter(self.plus(first, i))}" for i in range(rows))
            self._call(f"tiles{rows}x2", places, panels, paired, first, weights)
            with self.when(f"icmp ne i64 {paired}, {count}"):
                self._call(f"tiles{rows}x1", last_place, last_panel, "1", first, weights)

    def _filter(self, number: str) -> str:
        given = self._given
        return self.at(self.pointer(given.weight), number, given.channels, given.taps)

    def _readers(self, place: str, tap: str, ahead: str = "") -> Iterator[Callable[[str], str]]:
        """Yields, in a branch each, the two ways to read a tap's vector from a channel of x.

        They prefetch what is so many elements `ahead`, if that is given.
        """
        given, lanes = self._given, self.lanes
        entry = self.plus(self.integer(place, 1), tap, given.vectors)
        read = self.at(self.pointer(given.reads), entry, 2, kind="i32")
        start, is_adjacent = (self(f"load i32, ptr {self.at(read, i, kind='i32')}") for i in (0, 1))
        indices = self.at(self.pointer(given.indices), entry, lanes, kind="i32")
        indices = self(f"load {self.ints}, ptr {indices}, align 4")
        mask = self(f"icmp sge {self.ints} {indices}, zeroinitializer")

        def near(plane: str) -> str:
            first = self(f"getelementptr float, ptr {plane}, i32 {start}")
            if ahead:
                self.prefetch(self.at(first, ahead))
            return first

        def gather(plane: str) -> str:
            near(plane)
            value = "poison"
            for lane, index in enumerate(each):
                one = self(f"load float, ptr {self.at(plane, index)}")
                value = self(f"insertelement {self.floats} {value}, float {one}, i32 {lane}")
            return self.select(mask, value, "zeroinitializer", self.floats)

        with self.when(f"icmp ne i32 {is_adjacent}, 0"):
            yield lambda plane: self.load(near(plane), mask)
        with self.when(f"icmp eq i32 {is_adjacent}, 0"):
            safe = self.select(mask, indices, "zeroinitializer", self.ints)
            each = [self(f"extractelement {self.ints} {safe}, i32 {i}") for i in range(lanes)]
            each = [self(f"zext i32 {index} to i64") for index in each]
            yield gather

    def pack(self) -> str:
        """Prints the function that fills the panels from the channels of the group `%first`."""
        given, lanes = self._given, self.lanes
        x = self.at(self.pointer(given.x), "%first", given.channels, given.plane)
        pitch, ahead = self.plus(0, given.taps, 2 * lanes), self.plus(0, given.plane, _CHANNELS)
        with (
            self.counting("0", given.channels, _CHANNELS) as lead,
            self.counting("0", given.taps) as tap,
        ):
            count, planes = (
                self.left(lead, given.channels, _CHANNELS),
                self.at(x, lead, given.plane),
            )
            row = self.at("%panels", self.plus(tap, lead, given.taps), 2 * lanes)
            with self.counting("0", "%count") as vector:
                place = self.at("%places", vector, 4, kind="i64")
                image = self.at(planes, self.integer(place, 0))
                target = self.at(row, self(f"lshr i64 {vector}, 1"), given.panel_size)
                target = self.at(target, self(f"and i64 {vector}, 1"), lanes)
                for read in self._readers(place, tap, ahead):
                    with self.counting("0", count) as channel:
                        value = read(self.at(image, channel, given.plane))
                        self.store(value, self.at(target, channel, pitch))
        return self.function("pack", _PARAMETERS)

    def depthwise(self, rows: int) -> str:
        """Prints the function that computes a block for so many channels, from number `%first`."""
        given = self._given
        numbers = [self.plus("%first", row) for row in range(rows)]
        with self.counting("0", "%count") as vector:
            place = self.at("%places", vector, 4, kind="i64")
            image = self.at(self.pointer(given.x), self.integer(place, 0))
            sums = [self.variable(self.floats, "zeroinitializer") for _ in numbers]
            with self.counting("0", given.taps) as tap:
                for read in self._readers(place, tap):
                    for cell, number in zip(sums, numbers, strict=True):
                        factor = self.broadcast(self.at(self._filter(number), tap))
                        self.add_product(cell, factor, read(self.at(image, number, given.plane)))
            self._finish(place, sums, numbers)
        return self.function(f"depthwise{rows}", _PARAMETERS)

    def tiles(self, rows: int, width: int) -> str:
        """Prints the function that multiplies so many filters by each of `%count` vectors."""
        given, floats = self._given, self.floats
        numbers = [self.plus("%first", row) for row in range(rows)]
        with self.counting("0", "%count", 2) as vector:
            places = [self.at("%places", self.plus(vector, i), 4, kind="i64") for i in range(width)]
            ahead = self.plus(self.integer(places[-1], 2), self.lanes - 1)
            for array in (given.out, given.residual):
                with self.when(f"icmp ne i64 {array}, 0"):
                    for number in numbers:
                        offset = self.plus(ahead, number, given.positions)
                        self.prefetch(self.at(self.pointer(array), offset))
            sums = [[self.variable(floats, "zeroinitializer") for _ in numbers] for _ in places]
            panel = self.at("%panels", self(f"lshr i64 {vector}, 1"), given.panel_size)
            terms = self.plus(0, given.channels, given.taps)
            unrolled = self(f"and i64 {terms}, -4")
            with self.counting("0", unrolled, 4) as term:
                for step in range(4):
                    self._accumulate(sums, panel, self.plus(term, step))
            with self.counting(unrolled, terms) as term:
                self._accumulate(sums, panel, term)
            for place, column in zip(places, sums, strict=True):
                self._finish(place, column, numbers)
        weights = "".join(f", ptr %weight{row}" for row in range(rows))
        return self.function(f"tiles{rows}x{width}", _PARAMETERS + weights)

    def _accumulate(self, sums: list[list[str]], panel: str, term: str) -> None:
        row = self.at(panel, term, 2 * self.lanes)
        values = [self.load(self.at(row, i * self.lanes)) for i in range(len(sums))]
        for index, cells in enumerate(zip(*sums, strict=True)):
            factor = self.broadcast(self.at(f"%weight{index}", term))
            for cell, value in zip(cells, values, strict=True):
                self.add_product(cell, factor, value)

    def _finish(self, place: str, sums: list[str], numbers: list[str]) -> None:
        """Stores one vector of each filter's results. A masked store is slow, so few have one."""
        given, floats, used = self._given, self.floats, self.integer(place, 3)
        offsets = [self.plus(self.integer(place, 2), number, given.positions) for number in numbers]

        def add(cell: str, value: str) -> None:
            self.store(self(f"fadd {floats} {self.load(cell)}, {value}"), cell)

        with self.when(f"icmp ne i64 {given.bias}, 0"):
            for cell, number in zip(sums, numbers, strict=True):
                add(cell, self.broadcast(self.at(self.pointer(given.bias), number)))
        steps = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
        limit = self.splat(self(f"trunc i64 {used} to i32"), "i32")
        is_used = self(f"icmp slt {self.ints} <{steps}>, {limit}")
        with self.when(f"icmp ne i64 {given.residual}, 0"):
            for cell, offset in zip(sums, offsets, strict=True):
                add(cell, self.load(self.at(self.pointer(given.residual), offset), is_used))
        for relation, mask in ("eq", None), ("ne", is_used):
            with self.when(f"icmp {relation} i64 {used}, {self.lanes}"):
                for cell, offset in zip(sums, offsets, strict=True):
                    value = self.load(cell)
                    for test, bound in ("olt", self.splat("%low")), ("ogt", self.splat("%high")):
                        is_beyond = self(f"fcmp {test} {floats} {value}, {bound}")
                        value = self.select(is_beyond, bound, value, floats)
                    self.store(value, self.at(self.pointer(given.out), offset), mask)
