"""Prints a loop as a kernel in CUDA C, which has no headers and no sizes.

A thread makes all the loads for several elements before it stores any, so that they overlap. An
element past the end is loaded from the last one's place, and then dropped. A reduction's threads
join their totals in a fixed order, with no atomics, so each run gives the same bits.
"""

from functools import lru_cache

from ndwire_server.compiler.loops.cuda import ops
from ndwire_server.compiler.loops.cuda.grids import THREADS, Kernel
from ndwire_server.compiler.loops.form import Store, Stride

NAME = "fused_loop"


@lru_cache(256)
def print_kernel(kernel: Kernel) -> str:
    """Prints the source of the kernel `NAME`."""
    return _Printer(kernel).text()


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._loop = kernel, kernel.loop
        self._totals = [store for store in kernel.loop.stores if store.combine]
        self._is_uniform: list[bool] = []
        """Whether each node is the same for all elements."""
        for op, _, args in kernel.loop.nodes:
            self._is_uniform.append(
                kernel.patterns[args[0]] is None
                if op == "load"
                else all(self._is_uniform[arg] for arg in args)
            )

    def text(self) -> str:
        lines = [
            f"typedef {'u64' if self._kernel.is_wide else 'unsigned'} Index;",
            f'extern "C" __global__ void __launch_bounds__({THREADS}) {NAME}(',
            f"{', '.join(self._parameters())}) {{",
            *self._nodes(are_uniform=True),
            *(self._reduction() if self._totals else self._map()),
            "}",
        ]
        return "\n".join([ops.PRELUDE, *lines, ""])

    def _parameters(self) -> list[str]:
        kernel, numbers = self._kernel, []
        for is_reduced in (False, True) if self._totals else (False,):
            numbers.append("terms" if is_reduced else "kept")
            for axis in kernel.axes(is_reduced)[1:]:
                numbers += f"size{axis}", f"multiplier{axis}", f"shift{axis}"
        numbers += ["lane_bits"] if self._totals else []
        numbers += [f"stride{operand}_{axis}" for operand, axis in kernel.strides()]
        operands = [f"char* array{n}, long long word{n}" for n in range(len(self._loop.operands))]
        return [*operands, *[f"long long {name}" for name in numbers]]

    def _map(self) -> list[str]:
        per_block = THREADS * self._kernel.unroll
        return [
            f"const Index first = (Index)blockIdx.x * {per_block} + threadIdx.x;",
            *self._elements(str(THREADS), "kept", is_reduced=False),
        ]

    def _reduction(self) -> list[str]:
        """Each total has `lanes` threads in a block, and a block in each part of the grid."""
        kernel = self._kernel
        if kernel.reduced[-1]:
            lane, row, gap = "threadIdx.x & (lanes - 1)", "threadIdx.x >> lane_bits", "1"
        else:
            lane, row, gap = "threadIdx.x / rows", "threadIdx.x & (rows - 1)", "rows"
        starts, shares, joins, stores = [], [], [], []
        for store in self._totals:
            n, dtype = store.operand, self._loop.operands[store.operand].dtype
            kind = ops.value_type(dtype)
            starts += [
                f"__shared__ {kind} shared{n}[{THREADS}];",
                f"{kind} total{n} = {ops.identity(store.combine, dtype)};",
            ]
            shares.append(f"shared{n}[threadIdx.x] = total{n};")
            joins += [
                f"const {kind} other{n} = shared{n}[threadIdx.x + reach * {gap}];",
                self._join(store, f"other{n}"),
            ]
            copy = f"blockIdx.y * kept * {dtype.itemsize}"
            place = self._element(n, f"{self._offset(n, kernel.axes(False))} + {copy}")
            stores.append(f"{place} = {ops.to_memory(f'total{n}', dtype)};")
        return [
            f"const unsigned lanes = 1u << lane_bits, rows = {THREADS}u >> lane_bits;",
            f"const unsigned lane = {lane};",
            f"const Index row = (Index)blockIdx.x * rows + ({row});",
            f"const Index round = lanes * {kernel.unroll};",
            *self._indices("row", is_reduced=False),
            *starts,
            "if (row < (Index)kept)",
            "for (Index first = blockIdx.y * round + lane; first < (Index)terms;",
            "     first += gridDim.y * round) {",
            *self._elements("lanes", "terms", is_reduced=True),
            "}",
            # A round reads the places from `reach` up, and the next writes only those below.
            "for (unsigned reach = lanes / 2; reach; reach /= 2) {",
            "if (lane >= reach && lane < 2 * reach) {",
            *shares,
            "}",
            "__syncthreads();",
            "if (lane < reach) {",
            *joins,
            "}",
            "}",
            "if (lane == 0 && row < (Index)kept) {",
            *stores,
            "}",
        ]

    def _elements(self, step: str, count: str, is_reduced: bool) -> list[str]:
        """Does a thread's elements, which are `step` apart from `first` on, and before `count`."""
        loop, unroll, every = self._loop, self._kernel.unroll, list(range(self._loop.ndim))
        arrays, loads, stores = [], [], []
        for (op, dtype, args), is_uniform in zip(loop.nodes, self._is_uniform, strict=True):
            if op == "load" and not is_uniform:
                n = args[0]
                arrays.append(f"{ops.memory_type(dtype)} loaded{n}[{unroll}];")
                loads.append(f"loaded{n}[u] = {self._element(n, self._offset(n, every))};")
        for store in loop.stores:
            n, value = store.operand, f"v{store.node}"
            if store.combine:
                stores.append(self._join(store, value))
            else:
                place = self._element(n, self._offset(n, every))
                stores.append(f"{place} = {ops.to_memory(value, loop.operands[n].dtype)};")
        each = [
            "#pragma unroll",
            f"for (unsigned u = 0; u < {unroll}; ++u) {{",
            f"const Index wanted = first + u * {step};",
            f"const Index at = wanted < (Index){count} ? wanted : (Index){count} - 1;",
            *self._indices("at", is_reduced),
        ]
        return [
            *arrays,
            *each,
            *loads,
            "}",
            *each,
            f"if (wanted < (Index){count}) {{",
            *self._nodes(are_uniform=False),
            *stores,
            "}",
            "}",
        ]

    def _indices(self, flat: str, is_reduced: bool) -> list[str]:
        """Splits a flat index into one for each of the kept axes, or of the reduced ones."""
        axes, lines = self._kernel.axes(is_reduced), []
        for axis in reversed(axes[1:]):
            high = f"high_product((Index)(2 * {flat}), (Index)multiplier{axis})"
            lines += [
                f"const Index above{axis} = {high} >> (unsigned)shift{axis};",
                f"const Index i{axis} = {flat} - above{axis} * (Index)size{axis};",
            ]
            flat = f"above{axis}"
        return [*lines, *[f"const Index i{axis} = {flat};" for axis in axes[:1]]]

    def _offset(self, operand: int, axes: list[int]) -> str:
        """Adds up an operand's strides. Those of one pattern give one text, so it is done once."""
        pattern = self._kernel.patterns[operand]
        assert pattern is not None
        dtype, stride = self._loop.operands[pattern]
        steps = {axis: f"stride{pattern}_{axis}" for axis in axes}
        if stride is not Stride.ANY and self._loop.ndim - 1 in steps:
            steps[self._loop.ndim - 1] = str(dtype.itemsize if stride is Stride.UNIT else 0)
        return " + ".join(f"(i64)i{axis} * {step}" for axis, step in steps.items()) or "0"

    def _element(self, operand: int, offset: str) -> str:
        kind = ops.memory_type(self._loop.operands[operand].dtype)
        return f"*({kind}*)(array{operand} + word{operand} + ({offset}))"

    def _nodes(self, are_uniform: bool) -> list[str]:
        nodes, lines = self._loop.nodes, []
        for number, (op, dtype, args) in enumerate(nodes):
            if self._is_uniform[number] != are_uniform:
                continue
            if op == "load":
                n = args[0]
                given = f"bits<{ops.memory_type(dtype)}>(word{n})"
                one = f"array{n} ? {self._element(n, '0')} : {given}"
                value = ops.from_memory(one if are_uniform else f"loaded{n}[u]", dtype)
            elif op == "cast":
                value = ops.cast(f"v{args[0]}", nodes[args[0]].dtype, dtype)
            else:
                value = ops.apply(op, nodes[args[-1]].dtype, dtype, *[f"v{arg}" for arg in args])
            lines.append(f"const {ops.value_type(dtype)} v{number} = {value};")
        return lines

    def _join(self, store: Store, value: str) -> str:
        total, dtype = f"total{store.operand}", self._loop.operands[store.operand].dtype
        return f"{total} = {ops.apply(store.combine, dtype, dtype, total, value)};"
