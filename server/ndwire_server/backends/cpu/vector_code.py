"""Loops, addresses and float32 vectors in LLVM's text, for kernels that are printed whole."""

from collections.abc import Iterator
from contextlib import contextmanager

from ndwire_server.compiler.loops.llvm_ops import Code


class VectorCode(Code):
    """One function, whose first parameter is `%arguments`. Integers are `i64`."""

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes
        self.floats, self.ints, self.mask = (f"<{lanes} x {t}>" for t in ("float", "i32", "i1"))
        self._variables: list[str] = []

    def function(self, name: str, parameters: str) -> str:
        head = f"define void @{name}(ptr %arguments, {parameters}) {{"
        return "\n".join([head, *self._variables, *self.lines, "ret void", "}"])

    def variable(self, kind: str, value: str | None = None) -> str:
        self._variables.append(f"{(name := f'%s{len(self._variables)}')} = alloca {kind}")
        if value:
            self.lines.append(f"store {kind} {value}, ptr {name}")
        return name

    @contextmanager
    def when(self, test: str) -> Iterator[None]:
        condition, label = self(test), f"b{len(self.lines)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def counting(self, start: str, stop: str, step: int | str = 1) -> Iterator[str]:
        counter, label = self.variable("i64", start), f"r{len(self.lines)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        index = self(f"load i64, ptr {counter}")
        with self.when(f"icmp slt i64 {index}, {stop}"):
            yield index
            self.lines.append(f"store i64 {self.plus(index, step)}, ptr {counter}")
            self.lines += [f"br label %{label}", f"{label}.never:"]

    def plus(self, first: int | str, *factors: int | str) -> str:
        """Adds a product to a number."""
        product = factors[0]
        for factor in factors[1:]:
            product = self(f"mul nsw i64 {product}, {factor}")
        return self(f"add nsw i64 {first}, {product}")

    def at(self, base: str, *factors: int | str, kind: str = "float") -> str:
        """Moves a pointer by a product of elements."""
        return self(f"getelementptr {kind}, ptr {base}, i64 {self.plus(0, *factors)}")

    def integer(self, base: str, index: int | str) -> str:
        return self(f"load i64, ptr {self.at(base, index, kind='i64')}")

    def pointer(self, address: str) -> str:
        return self(f"inttoptr i64 {address} to ptr")

    def least(self, a: str, b: int | str) -> str:
        return self.intrinsic("smin.i64", "i64", [("i64", a), ("i64", str(b))])

    def left(self, start: str, stop: str, most: int | str) -> str:
        return self.least(self(f"sub i64 {stop}, {start}"), most)

    def splat(self, number: str, kind: str = "float") -> str:
        vector = f"<{self.lanes} x {kind}>"
        one = self(f"insertelement {vector} poison, {kind} {number}, i64 0")
        return self(f"shufflevector {vector} {one}, {vector} poison, {self.ints} zeroinitializer")

    def load(self, address: str, mask: str | None = None) -> str:
        if not mask:
            return self(f"load {self.floats}, ptr {address}, align 4")
        given = [
            ("ptr", address),
            ("i32", "4"),
            (self.mask, mask),
            (self.floats, "zeroinitializer"),
        ]
        return self.intrinsic(f"masked.load.v{self.lanes}f32.p0", self.floats, given)

    def store(self, value: str, address: str, mask: str | None = None) -> None:
        if mask:
            given = [(self.floats, value), ("ptr", address), ("i32", "4"), (self.mask, mask)]
            self.effect(f"masked.store.v{self.lanes}f32.p0", given)
        else:
            self.lines.append(f"store {self.floats} {value}, ptr {address}, align 4")

    def prefetch(self, address: str) -> None:
        self.effect("prefetch.p0", [("ptr", address), ("i32", "0"), ("i32", "3"), ("i32", "1")])

    def effect(self, name: str, args: list[tuple[str, str]]) -> None:
        """Calls a function of LLVM's own that has no result."""
        self.declarations.add(f"declare void @llvm.{name}({', '.join(t for t, _ in args)})")
        self.lines.append(f"call void @llvm.{name}({', '.join(map(' '.join, args))})")

    def select(self, mask: str, chosen: str, other: str, kind: str) -> str:
        return self(f"select {self.mask} {mask}, {kind} {chosen}, {kind} {other}")

    def broadcast(self, address: str) -> str:
        return self.splat(self(f"load float, ptr {address}"))

    def add_product(self, cell: str, a: str, b: str) -> None:
        operands = [(self.floats, each) for each in (a, b, self.load(cell))]
        self.store(self.intrinsic(f"fma.v{self.lanes}f32", self.floats, operands), cell)
