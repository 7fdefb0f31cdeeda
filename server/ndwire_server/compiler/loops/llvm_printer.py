"""Prints a loop as LLVM's text, with vectors along its innermost axis.

A row is done a strip at a time, which stays in the first cache. A strip has stages, between which
NumPy's own loops compute functions such as `exp` on all of it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ndwire.ops.dtypes import BOOL, Dtype
from ndwire_server.compiler.loops.form import Loop, Operand, Store, Stride
from ndwire_server.compiler.loops.llvm_ops import Code, element, is_inline
from ndwire_server.compiler.loops.ufunc_loops import inner_loop

_STRIP = 512
_VECTOR_BYTES = 64
_PREFETCH_BYTES = 1024


def print_loop(loop: Loop) -> str:
    """Prints the function `main(frame, arguments)`, where `frame` holds the registers."""
    return _Printer(loop).text()


def _joining(store: Store, dtype: Dtype) -> str:
    return "sum" if (store.combine, dtype.kind) == ("add", "f") else store.combine


def _identity(combine: str, dtype: Dtype) -> str:
    """Writes the number that a reduction starts from."""
    is_least, bits = combine == "maximum", 8 * dtype.itemsize
    if combine == "add":
        return "0.0" if dtype.kind == "f" else "0"
    if dtype.kind == "f":
        return "0xFFF0000000000000" if is_least else "0x7FF0000000000000"
    if dtype.kind == "i":
        return str(-(1 << bits - 1) if is_least else (1 << bits - 1) - 1)
    return "0" if is_least else "-1"


class _Printer:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._code = loop, Code()
        self._variables: list[str] = []
        nodes = loop.nodes
        self._is_call = [
            node.op != "load" and not is_inline(node.op, nodes[node.args[0]].dtype)
            for node in nodes
        ]
        self._is_uniform: list[bool] = []
        """Whether each node is the same all along a row."""
        ready: list[int] = []
        for node, is_call in zip(nodes, self._is_call, strict=True):
            is_load = node.op == "load"
            ready.append(0 if is_load else max(ready[arg] for arg in node.args) + is_call)
            self._is_uniform.append(
                loop.operands[node.args[0]].stride is Stride.ZERO
                if is_load
                else all(self._is_uniform[arg] for arg in node.args)
            )
        self._last = max(ready)
        self._stage = self._stages(ready)
        widest = max(node.dtype.itemsize for node in nodes)
        is_scattered = any(each.stride is Stride.ANY for each in loop.operands)
        # Two registers a value hide latency, unless there are too few registers for that.
        nbytes = _VECTOR_BYTES // (1 + (len(loop.stores) > 4))
        lanes = 4 if is_scattered else min(nbytes // widest, 32)
        self._widths = sorted({lanes, lanes // 4 or 1, 1} if loop.ndim else {1}, reverse=True)
        self._folds = [
            s for s in loop.stores if s.combine and self._operand(s).stride is Stride.ZERO
        ]
        """The reductions along the innermost axis."""

    def _operand(self, store: Store) -> Operand:
        return self._loop.operands[store.operand]

    def _stages(self, ready: list[int]) -> list[int]:
        """Puts each node in the last stage that can compute it. A call follows its stage."""
        stage = [self._last] * len(ready)
        for index, node in reversed(list(enumerate(self._loop.nodes))):
            if self._is_call[index]:
                stage[index] = ready[index] - 1
            for arg in () if node.op == "load" else node.args:
                stage[arg] = min(stage[arg], stage[index])
        return stage

    def text(self) -> str:
        loop, code = self._loop, self._code
        sizes = [self._argument(axis) for axis in range(loop.ndim)] or ["1"]
        self._rows, self._steps = [], []
        """For each operand, the address of this row, and the stride along it."""
        strides = []
        for place in map(loop.place, range(len(loop.operands))):
            register = code(f"getelementptr ptr, ptr %frame, i64 {self._argument(place)}")
            self._rows.append(
                self._moved(code(f"load ptr, ptr {register}"), self._argument(place + 1))
            )
            strides.append([self._argument(place + 2 + axis) for axis in range(loop.ndim)])
            self._steps.append(strides[-1][-1] if loop.ndim else "0")
        self._strips = self._strip_buffers()
        with ExitStack() as outer:
            for axis, size in enumerate(sizes[:-1]):
                index = outer.enter_context(self._counting(self._counter(), size, 1))
                self._rows = [
                    self._moved(row, code(f"mul i64 {index}, {steps[axis]}"))
                    for row, steps in zip(self._rows, strides, strict=True)
                ]
            self._row(sizes[-1])
        header = "define i64 @main(ptr %frame, ptr %arguments) nounwind {"
        return "\n".join(
            [*sorted(code.declarations), header, *self._variables, *code.lines, "ret i64 0", "}"]
        )

    def _argument(self, index: int) -> str:
        return self._code(
            f"load i64, ptr {self._code(f'getelementptr i64, ptr %arguments, i64 {index}')}"
        )

    def _moved(self, address: str, nbytes: str) -> str:
        return self._code(f"getelementptr i8, ptr {address}, i64 {nbytes}")

    def _variable(self, kind: str, first: str = "") -> str:
        self._variables.append(f"{(name := f'%x{len(self._variables)}')} = alloca {kind}, align 64")
        if first:
            self._code.lines.append(f"store {kind} {first}, ptr {name}")
        return name

    def _counter(self) -> str:
        return self._variable("i64", "0")

    @contextmanager
    def _counting(self, counter: str, stop: str, step: int, whole: bool = True) -> Iterator[str]:
        """Repeats a block while the counter has a `whole` step, or any, left before `stop`."""
        code, label = self._code, f"b{len(self._code.lines)}"
        code.lines += [f"br label %{label}", f"{label}:"]
        index = code(f"load i64, ptr {counter}")
        end = code(f"add nsw i64 {index}, {step}")
        goes_on = code(f"icmp sle i64 {end}, {stop}" if whole else f"icmp slt i64 {index}, {stop}")
        code.lines += [
            f"br i1 {goes_on}, label %{label}.body, label %{label}.end",
            f"{label}.body:",
        ]
        yield index
        code.lines += [f"store i64 {end}, ptr {counter}", f"br label %{label}", f"{label}.end:"]

    def _strip_buffers(self) -> dict[int, str]:
        """Makes room for a strip of each node that a call or a later stage reads."""
        loop, kept = self._loop, {index for index, is_call in enumerate(self._is_call) if is_call}
        for index, node in enumerate(loop.nodes):
            for arg in () if node.op == "load" else node.args:
                source = loop.nodes[arg]
                if source.op != "load":
                    kept |= (
                        {arg}
                        if self._is_call[index] or self._stage[arg] < self._stage[index]
                        else set()
                    )
                elif self._is_call[index] and loop.operands[source.args[0]].stride is Stride.ANY:
                    kept.add(arg)
        kept |= {
            s.node
            for s in loop.stores
            if self._stage[s.node] < self._last and loop.nodes[s.node].op != "load"
        }
        # The spare elements keep the buffers from competing for the same lines of the cache.
        return {
            index: self._variable(f"[{_STRIP + 16} x {element(loop.nodes[index].dtype, True)}]")
            for index in sorted(kept)
        }

    def _row(self, length: str) -> None:
        loop, code = self._loop, self._code
        self._uniform = {
            node.args[0]: self._load(self._rows[node.args[0]], node.dtype, 1)
            for node in loop.nodes
            if node.op == "load" and loop.operands[node.args[0]].stride is Stride.ZERO
        }
        if not (self._last or self._folds):
            self._pass(0, "0", length)
            return
        totals = [(self._accumulator(s, 1), self._accumulator(s, 1)) for s in self._folds]
        with self._counting(self._counter(), length, _STRIP, whole=False) as start:
            left = code(f"sub i64 {length}, {start}")
            count = code.intrinsic("smin.i64", "i64", [("i64", left), ("i64", str(_STRIP))])
            for stage in range(self._last):
                self._pass(stage, start, count)
                for index, is_call in enumerate(self._is_call):
                    if is_call and self._stage[index] == stage:
                        self._call(index, start, count)
            parts = self._pass(self._last, start, count)
            for store, variables, part in zip(self._folds, totals, parts, strict=True):
                self._accumulate(store, *variables, part)
        for store, (total, lost) in zip(self._folds, totals, strict=True):
            dtype = self._operand(store).dtype
            value = self._get(total, dtype, 1)
            if (store.combine, dtype.kind) == ("add", "f"):
                mended = code.apply("add", dtype, 1, value, self._get(lost, dtype, 1))
                value = code.apply(
                    "where", dtype, 1, code.apply("isfinite", dtype, 1, mended), mended, value
                )
            self._store(store, self._rows[store.operand], value, 1)

    def _accumulator(self, store: Store, lanes: int) -> str:
        dtype = self._operand(store).dtype
        first = f"splat ({element(dtype)} {_identity(store.combine, dtype)})"
        return self._variable(f"<{lanes} x {element(dtype)}>", first)

    def _get(self, variable: str, dtype: Dtype, lanes: int) -> str:
        return self._code(f"load <{lanes} x {element(dtype)}>, ptr {variable}")

    def _join(self, store: Store, variable: str, value: str, lanes: int) -> str:
        """Combines a value into a reduction's variable, and returns what that then holds."""
        dtype = self._operand(store).dtype
        new = self._code.apply(
            _joining(store, dtype), dtype, lanes, self._get(variable, dtype, lanes), value
        )
        self._code.lines.append(f"store <{lanes} x {element(dtype)}> {new}, ptr {variable}")
        return new

    def _accumulate(self, store: Store, total: str, lost: str, part: str) -> None:
        """Adds a strip's result to its row's. Knuth's two-sum keeps what a float addition loses."""
        dtype, apply = self._operand(store).dtype, self._code.apply
        old = self._get(total, dtype, 1)
        new = self._join(store, total, part, 1)
        if (store.combine, dtype.kind) == ("add", "f"):
            added = apply("subtract", dtype, 1, new, old)
            of_old = apply("subtract", dtype, 1, old, apply("subtract", dtype, 1, new, added))
            self._join(
                store,
                lost,
                apply("add", dtype, 1, of_old, apply("subtract", dtype, 1, part, added)),
                1,
            )

    def _pass(self, stage: int, start: str, count: str) -> list[str]:
        """Computes one stage of a strip, by ever narrower vectors. Returns its reductions."""
        loop, code, counter = self._loop, self._code, self._counter()
        stores = loop.stores if stage == self._last else ()
        folds = [store for store in stores if store in self._folds]
        kept = [i for i in self._strips if self._stage[i] == stage and not self._is_call[i]]
        parts = [self._accumulator(store, 1) for store in folds]
        for lanes in self._widths if kept or stores else ():
            vectors = [self._accumulator(store, lanes) for store in folds]
            with self._counting(counter, count, lanes) as index:
                at = code(f"add nsw i64 {start}, {index}")
                known: dict[int, str] = {}
                if lanes == self._widths[0] and loop.prefetched:
                    self._prefetch(at)
                for node in kept:
                    value = self._value(node, stage, at, index, lanes, known)
                    self._put(self._in_strip(node, index), value, loop.nodes[node].dtype, lanes)
                values = [self._value(s.node, stage, at, index, lanes, known) for s in stores]
                for store, value in zip(stores, values, strict=True):
                    if store in folds:
                        self._join(store, vectors[folds.index(store)], value, lanes)
                    else:
                        self._store(store, self._address(store.operand, at, lanes), value, lanes)
            for store, part, vector in zip(folds, parts, vectors, strict=True):
                self._join(store, part, self._across_lanes(store, vector, lanes), 1)
        return [self._get(p, self._operand(s).dtype, 1) for s, p in zip(folds, parts, strict=True)]

    def _prefetch(self, at: str) -> None:
        """Asks for memory further along each large operand, which may be past its end."""
        for operand in self._loop.prefetched:
            ahead = self._moved(str(self._address(operand, at, 1)), str(_PREFETCH_BYTES))
            self._code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
            self._code.lines.append(
                f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)"
            )

    def _across_lanes(self, store: Store, variable: str, lanes: int) -> str:
        dtype = self._operand(store).dtype
        value = self._get(variable, dtype, lanes)
        while lanes > 1:
            whole, lanes = f"<{lanes} x {element(dtype)}>", lanes // 2
            picks = (", ".join(f"i32 {first + i}" for i in range(lanes)) for first in (0, lanes))
            halves = [
                self._code(
                    f"shufflevector {whole} {value}, {whole} poison, <{lanes} x i32> <{each}>"
                )
                for each in picks
            ]
            value = self._code.apply(store.combine, dtype, lanes, *halves)
        return value

    def _value(
        self, number: int, stage: int, at: str, index: str, lanes: int, known: dict[int, str]
    ) -> str:
        """Computes a node at the element `at` of the row, which is `index` of the strip."""
        if number in known:
            return known[number]
        (op, dtype, args), code, nodes = self._loop.nodes[number], self._code, self._loop.nodes
        if op == "load" and args[0] in self._uniform:
            one = f"<1 x {element(dtype)}>"
            spread = (
                f"{one} {self._uniform[args[0]]}, {one} poison, <{lanes} x i32> zeroinitializer"
            )
            value = code(f"shufflevector {spread}")
        elif op == "load":
            value = self._load(self._address(args[0], at, lanes), dtype, lanes)
        elif self._stage[number] < stage:
            value = self._load(self._in_strip(number, index), dtype, lanes)
        else:
            operands = [self._value(arg, stage, at, index, lanes, known) for arg in args]
            source = nodes[args[-1]].dtype
            value = (
                code.cast(operands[0], source, dtype, lanes)
                if op == "cast"
                else code.apply(op, source, lanes, *operands)
            )
        known[number] = value
        return value

    def _in_strip(self, node: int, index: str) -> str:
        kind = element(self._loop.nodes[node].dtype, True)
        return self._code(f"getelementptr {kind}, ptr {self._strips[node]}, i64 {index}")

    def _address(self, operand: int, at: str, lanes: int) -> str | list[str]:
        """Locates an operand's elements: one address if they are adjacent, or else one for each."""
        code, (dtype, stride) = self._code, self._loop.operands[operand]
        row, step = self._rows[operand], self._steps[operand]
        if stride is Stride.UNIT:
            return code(f"getelementptr {element(dtype, True)}, ptr {row}, i64 {at}")
        addresses = [self._moved(row, code(f"mul i64 {at}, {step}"))]
        while len(addresses) < lanes:
            addresses.append(self._moved(addresses[-1], step))
        return addresses if lanes > 1 else addresses[0]

    def _load(self, address: str | list[str], dtype: Dtype, lanes: int) -> str:
        code, one = self._code, element(dtype, True)
        vector, value = f"<{lanes} x {one}>", "poison"
        if isinstance(address, str):
            value = code(f"load {vector}, ptr {address}, align 1")
        else:
            for lane, each in enumerate(address):
                item = code(f"load {one}, ptr {each}, align 1")
                value = code(f"insertelement {vector} {value}, {one} {item}, i32 {lane}")
        return code(f"icmp ne {vector} {value}, zeroinitializer") if dtype == BOOL else value

    def _put(self, address: str | list[str], value: str, dtype: Dtype, lanes: int) -> None:
        code, one = self._code, element(dtype, True)
        vector = f"<{lanes} x {one}>"
        if dtype == BOOL:
            value = code(f"zext <{lanes} x i1> {value} to {vector}")
        if isinstance(address, str):
            code.lines.append(f"store {vector} {value}, ptr {address}, align 1")
            return
        for lane, each in enumerate(address):
            item = code(f"extractelement {vector} {value}, i32 {lane}")
            code.lines.append(f"store {one} {item}, ptr {each}, align 1")

    def _store(self, store: Store, address: str | list[str], value: str, lanes: int) -> None:
        dtype = self._operand(store).dtype
        if store.combine:
            value = self._code.apply(
                _joining(store, dtype), dtype, lanes, self._load(address, dtype, lanes), value
            )
        self._put(address, value, dtype, lanes)

    def _call(self, number: int, start: str, count: str) -> None:
        """Has a ufunc's own loop fill a node's strip."""
        code, nodes = self._code, self._loop.nodes
        op, dtype, args = nodes[number]
        found = inner_loop(op, tuple(nodes[arg].dtype for arg in args), dtype)
        assert found
        pointers, steps = (self._variable(f"[{len(args) + 1} x i64]") for _ in range(2))
        for place, node in enumerate((*args, number)):
            address = self._strips.get(node) or self._address(nodes[node].args[0], start, 1)
            # NumPy has short cuts for an operand that does not move, such as an exponent of 2.
            step = 0 if self._is_uniform[node] and node != number else nodes[node].dtype.itemsize
            slots = [
                code(f"getelementptr i64, ptr {each}, i64 {place}") for each in (pointers, steps)
            ]
            code.lines += [
                f"store ptr {address}, ptr {slots[0]}",
                f"store i64 {step}, ptr {slots[1]}",
            ]
        function, data = (f"inttoptr (i64 {each} to ptr)" for each in found)
        size = self._variable("i64", count)
        code.lines.append(
            f"call void {function}(ptr {pointers}, ptr {size}, ptr {steps}, ptr {data})"
        )
