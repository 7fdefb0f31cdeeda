"""Prints a float32 convolution layer as LLVM's text. `conv.py` decides its arguments.

A *vector* is a register's worth of consecutive positions of the window in one image. A block of
vectors is *packed*: for each term of the sums, which is a channel and a tap of the window, the
elements of x are copied into *panels*, each two vectors wide. A *tile* is a few filters times a
panel. It is summed in registers, from weights that are read where they lie, and is stored once,
with its bias, residual and bounds applied.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from ndwire_server.compiler.loops.llvm_ops import Code

Number = TypeVar("Number", int, str)

TILE_ROWS, MAX_BLOCK = 6, 64
_HEIGHTS = (TILE_ROWS, 4, 1)
# Channels that are packed together. More would compete for one set of the cache.
_CHANNELS = 8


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
    band: Number
    """The groups that are packed at once."""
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
    shapes = [(rows, width) for rows in _HEIGHTS for width in (2, 1)]
    main, pack, *tiles = printers = [_Printer(lanes) for _ in range(2 + len(shapes))]
    functions = [main.main(), pack.pack()]
    functions += [each.tiles(*shape) for each, shape in zip(tiles, shapes, strict=True)]
    return "\n".join([*sorted({line for p in printers for line in p.declarations}), *functions])


class _Printer(Code):
    """Prints one function.

    Each vector of a block has four `%places`: the offset of its image in x, its number in the
    image, its offset in the result's first channel, and how many of its lanes are positions.
    """

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self._lanes = lanes
        self._floats, self._ints, self._mask = (f"<{lanes} x {t}>" for t in ("float", "i32", "i1"))
        self._variables: list[str] = []
        self._given = Arguments(
            *[self._int("%arguments", i) for i in range(len(Arguments._fields))]
        )

    def _function(self, name: str, parameters: str) -> str:
        head = f"define void @{name}(ptr %arguments, {parameters}) {{"
        return "\n".join([head, *self._variables, *self.lines, "ret void", "}"])

    def _variable(self, kind: str, value: str | None = None) -> str:
        self._variables.append(f"{(name := f'%s{len(self._variables)}')} = alloca {kind}")
        if value:
            self.lines.append(f"store {kind} {value}, ptr {name}")
        return name

    @contextmanager
    def _when(self, test: str) -> Iterator[None]:
        condition, label = self(test), f"b{len(self.lines)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def _range(self, start: str, stop: str, step: int | str = 1) -> Iterator[str]:
        counter, label = self._variable("i64", start), f"r{len(self.lines)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        index = self(f"load i64, ptr {counter}")
        with self._when(f"icmp slt i64 {index}, {stop}"):
            yield index
            self.lines.append(f"store i64 {self._sum(index, step)}, ptr {counter}")
            self.lines += [f"br label %{label}", f"{label}.never:"]

    def _sum(self, first: int | str, *factors: int | str) -> str:
        """Adds a product to a number."""
        product = factors[0]
        for factor in factors[1:]:
            product = self(f"mul nsw i64 {product}, {factor}")
        return self(f"add nsw i64 {first}, {product}")

    def _at(self, base: str, *factors: int | str, kind: str = "float") -> str:
        """Moves a pointer by a product of elements."""
        return self(f"getelementptr {kind}, ptr {base}, i64 {self._sum(0, *factors)}")

    def _int(self, base: str, index: int | str) -> str:
        return self(f"load i64, ptr {self._at(base, index, kind='i64')}")

    def _pointer(self, address: str) -> str:
        return self(f"inttoptr i64 {address} to ptr")

    def _least(self, a: str, b: int | str) -> str:
        return self.intrinsic("smin.i64", "i64", [("i64", a), ("i64", str(b))])

    def _left(self, start: str, stop: str, most: int | str) -> str:
        return self._least(self(f"sub i64 {stop}, {start}"), most)

    def _splat(self, number: str, kind: str = "float") -> str:
        vector = f"<{self._lanes} x {kind}>"
        one = self(f"insertelement {vector} poison, {kind} {number}, i64 0")
        return self(f"shufflevector {vector} {one}, {vector} poison, {self._ints} zeroinitializer")

    def _load(self, address: str, mask: str | None = None) -> str:
        if not mask:
            return self(f"load {self._floats}, ptr {address}, align 4")
        given = [
            ("ptr", address),
            ("i32", "4"),
            (self._mask, mask),
            (self._floats, "zeroinitializer"),
        ]
        return self.intrinsic(f"masked.load.v{self._lanes}f32.p0", self._floats, given)

    def _store(self, value: str, address: str, mask: str | None = None) -> None:
        if mask:
            given = [(self._floats, value), ("ptr", address), ("i32", "4"), (self._mask, mask)]
            self._effect(f"masked.store.v{self._lanes}f32.p0", given)
        else:
            self.lines.append(f"store {self._floats} {value}, ptr {address}, align 4")

    def _prefetch(self, address: str) -> None:
        self._effect("prefetch.p0", [("ptr", address), ("i32", "0"), ("i32", "3"), ("i32", "1")])

    def _effect(self, name: str, args: list[tuple[str, str]]) -> None:
        """Calls a function of LLVM's own that has no result."""
        self.declarations.add(f"declare void @llvm.{name}({', '.join(t for t, _ in args)})")
        self.lines.append(f"call void @llvm.{name}({', '.join(map(' '.join, args))})")

    def main(self) -> str:
        given, places = self._given, self._variable(f"[{4 * MAX_BLOCK} x i64]")
        panels = self._pointer(self(f"and i64 {self._sum(given.panels, 63)}, -64"))
        with (
            self._range(given.first_group, given.end_group, given.band) as lead,
            self._range(given.first_vector, given.end_vector, given.block) as first,
        ):
            count = self._left(first, given.end_vector, given.block)
            band = self._left(lead, given.end_group, given.band)
            self._place(places, first, count)
            x = self._at(self._pointer(given.x), lead, given.channels, given.plane)
            self.lines.append(
                f"call void @pack(ptr %arguments, ptr {places}, ptr {panels}, i64 {count}, "
                f"ptr {x}, i64 {self._sum(0, band, given.channels)})"
            )
            with self._range("0", band) as member:
                own = self._at(panels, member, given.channels, given.taps, 2 * self._lanes)
                base = self._sum(0, self._sum(lead, member), given.filters)
                self._multiply(places, own, count, base)
        return self._function("main", "float %low, float %high")

    def _place(self, places: str, first: str, count: str) -> None:
        given = self._given
        with self._range("0", count) as vector:
            number = self._sum(first, vector)
            image, own = (self(f"{op} i64 {number}, {given.vectors}") for op in ("udiv", "urem"))
            start = self._sum(0, own, self._lanes)
            fields = (
                self._sum(0, image, given.groups, given.channels, given.plane),
                own,
                self._sum(start, image, given.groups, given.filters, given.positions),
                self._left(start, given.positions, self._lanes),
            )
            for index, field in enumerate(fields):
                place = self._at(places, self._sum(index, vector, 4), kind="i64")
                self.lines.append(f"store i64 {field}, ptr {place}")

    def _multiply(self, places: str, panels: str, count: str, base: str) -> None:
        """Goes through the filters of the group that starts at `base`, in the tallest tiles."""
        given = self._given
        row, end = self._sum(base, given.first_filter), self._sum(base, given.end_filter)
        paired = self(f"and i64 {count}, -2")
        last_place = self._at(places, paired, 4, kind="i64")
        last_panel = self._at(panels, self(f"lshr i64 {count}, 1"), given.panel_size)
        terms = self._sum(0, given.channels, given.taps)
        for rows in _HEIGHTS:
            rest = self(f"urem i64 {self(f'sub i64 {end}, {row}')}, {rows}")
            with self._range(row, row := self(f"sub i64 {end}, {rest}"), rows) as first:
                # Seeing how these differ, LLVM would add them up again for each term.
                weights = "".join(
                    f", ptr {self._at(self._pointer(given.weight), self._sum(first, i), terms)}"
                    for i in range(rows)
                )
                passed = f"i64 {first}, float %low, float %high{weights}"
                call = f"call void @tiles{rows}x{{}}(ptr %arguments, {{}}, {passed})"
                self.lines.append(call.format(2, f"ptr {places}, ptr {panels}, i64 {paired}"))
                with self._when(f"icmp ne i64 {paired}, {count}"):
                    self.lines.append(call.format(1, f"ptr {last_place}, ptr {last_panel}, i64 1"))

    def pack(self) -> str:
        """Prints the function that fills the panels from some channels."""
        given, lanes = self._given, self._lanes
        reads, indices = self._pointer(given.reads), self._pointer(given.indices)
        pitch = self._sum(0, given.taps, 2 * lanes)
        with self._range("0", "%channels", _CHANNELS) as lead, self._range("0", given.taps) as tap:
            count, planes = (
                self._left(lead, "%channels", _CHANNELS),
                self._at("%x", lead, given.plane),
            )
            row = self._at("%panels", self._sum(tap, lead, given.taps), 2 * lanes)
            with self._range("0", "%count") as vector:
                place = self._at("%places", vector, 4, kind="i64")
                image = self._at(planes, self._int(place, 0))
                entry = self._sum(self._int(place, 1), tap, given.vectors)
                start, is_adjacent = (
                    self(f"load i32, ptr {self._at(reads, self._sum(i, entry, 2), kind='i32')}")
                    for i in (0, 1)
                )
                target = self._at(row, self(f"lshr i64 {vector}, 1"), given.panel_size)
                target = self._at(target, self(f"and i64 {vector}, 1"), lanes)
                own = self._at(indices, entry, lanes, kind="i32")
                own = self(f"load {self._ints}, ptr {own}, align 4")
                mask = self(f"icmp sge {self._ints} {own}, zeroinitializer")
                with self._when(f"icmp ne i32 {is_adjacent}, 0"):
                    first = self(f"getelementptr float, ptr {image}, i32 {start}")
                    with self._range("0", count) as channel:
                        source = self._at(first, channel, given.plane)
                        self._prefetch(self._at(source, given.plane, _CHANNELS))
                        self._store(self._load(source, mask), self._at(target, channel, pitch))
                with self._when(f"icmp eq i32 {is_adjacent}, 0"):
                    safe = self._select(mask, own, "zeroinitializer", self._ints)
                    each = [
                        self(f"extractelement {self._ints} {safe}, i32 {i}") for i in range(lanes)
                    ]
                    each = [self(f"zext i32 {index} to i64") for index in each]
                    with self._range("0", count) as channel:
                        value = self._gather(self._at(image, channel, given.plane), each)
                        value = self._select(mask, value, "zeroinitializer", self._floats)
                        self._store(value, self._at(target, channel, pitch))
        return self._function("pack", "ptr %places, ptr %panels, i64 %count, ptr %x, i64 %channels")

    def _select(self, mask: str, chosen: str, other: str, kind: str) -> str:
        return self(f"select {self._mask} {mask}, {kind} {chosen}, {kind} {other}")

    def _gather(self, plane: str, indices: list[str]) -> str:
        self._prefetch(self._at(plane, self._sum(indices[0], self._given.plane, _CHANNELS)))
        value = "poison"
        for lane, index in enumerate(indices):
            one = self(f"load float, ptr {self._at(plane, index)}")
            value = self(f"insertelement {self._floats} {value}, float {one}, i32 {lane}")
        return value

    def tiles(self, rows: int, width: int) -> str:
        """Prints the function that multiplies so many filters by each of `%count` vectors."""
        given, floats = self._given, self._floats
        numbers = [self._sum("%filter", row) for row in range(rows)]
        with self._range("0", "%count", 2) as vector:
            places = [
                self._at("%places", self._sum(vector, i), 4, kind="i64") for i in range(width)
            ]
            ahead = self._sum(self._int(places[-1], 2), self._lanes - 1)
            for array in (given.out, given.residual):
                with self._when(f"icmp ne i64 {array}, 0"):
                    for number in numbers:
                        offset = self._sum(ahead, number, given.positions)
                        self._prefetch(self._at(self._pointer(array), offset))
            sums = [[self._variable(floats, "zeroinitializer") for _ in numbers] for _ in places]
            panel = self._at("%panels", self(f"lshr i64 {vector}, 1"), given.panel_size)
            terms = self._sum(0, given.channels, given.taps)
            unrolled = self(f"and i64 {terms}, -4")
            with self._range("0", unrolled, 4) as term:
                for step in range(4):
                    self._accumulate(sums, panel, self._sum(term, step))
            with self._range(unrolled, terms) as term:
                self._accumulate(sums, panel, term)
            for place, column in zip(places, sums, strict=True):
                self._finish(place, column, numbers)
        weights = "".join(f", ptr %weight{row}" for row in range(rows))
        parameters = "ptr %places, ptr %panels, i64 %count, i64 %filter, float %low, float %high"
        return self._function(f"tiles{rows}x{width}", parameters + weights)

    def _accumulate(self, sums: list[list[str]], panel: str, term: str) -> None:
        row, floats = self._at(panel, term, 2 * self._lanes), self._floats
        values = [self._load(self._at(row, i * self._lanes)) for i in range(len(sums))]
        for index, cells in enumerate(zip(*sums, strict=True)):
            factor = self._splat(self(f"load float, ptr {self._at(f'%weight{index}', term)}"))
            for cell, value in zip(cells, values, strict=True):
                operands = [(floats, each) for each in (factor, value, self._load(cell))]
                self._store(self.intrinsic(f"fma.v{self._lanes}f32", floats, operands), cell)

    def _finish(self, place: str, sums: list[str], numbers: list[str]) -> None:
        """Stores one vector of each filter's results. A masked store is slow, so few have one."""
        given, floats, used = self._given, self._floats, self._int(place, 3)
        offsets = [self._sum(self._int(place, 2), number, given.positions) for number in numbers]

        def add(cell: str, value: str) -> None:
            self._store(self(f"fadd {floats} {self._load(cell)}, {value}"), cell)

        with self._when(f"icmp ne i64 {given.bias}, 0"):
            for cell, number in zip(sums, numbers, strict=True):
                bias = self(f"load float, ptr {self._at(self._pointer(given.bias), number)}")
                add(cell, self._splat(bias))
        steps = ", ".join(f"i32 {lane}" for lane in range(self._lanes))
        limit = self._splat(self(f"trunc i64 {used} to i32"), "i32")
        is_used = self(f"icmp slt {self._ints} <{steps}>, {limit}")
        with self._when(f"icmp ne i64 {given.residual}, 0"):
            for cell, offset in zip(sums, offsets, strict=True):
                add(cell, self._load(self._at(self._pointer(given.residual), offset), is_used))
        for relation, mask in ("eq", None), ("ne", is_used):
            with self._when(f"icmp {relation} i64 {used}, {self._lanes}"):
                for cell, offset in zip(sums, offsets, strict=True):
                    value = self._load(cell)
                    for test, bound in ("olt", self._splat("%low")), ("ogt", self._splat("%high")):
                        is_beyond = self(f"fcmp {test} {floats} {value}, {bound}")
                        value = self._select(is_beyond, bound, value, floats)
                    self._store(value, self._at(self._pointer(given.out), offset), mask)
