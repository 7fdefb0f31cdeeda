"""Native loops over the rows of a matrix that no cache holds, for `kernels/sweeps.py`.

Memory bounds both. `both` adds up rows that are still cached while it waits for the next ones, and
`divide` writes past the caches, which spares reading the output first.
"""

import ctypes
from functools import partial

from ndwire.ops.dtypes import FLOAT32, FLOAT64, Dtype
from ndwire.wire.tensors import Array
from ndwire_server.compiler.loops.machine_code import MachineCode
from ndwire_server.compiler.loops.tiering import OnDemand
from ndwire_server.kernels.device import StreamingLoops

_LINE_BYTES = 64
# Rows at a power-of-two stride compete for one set of the cache, so more than these are slower.
_GROUP = 4


def _for_each_row(text: str) -> str:
    return "".join(text.replace("#", str(row)) for row in range(_GROUP))


def _splat(name: str, scalar: str, lanes: int, source: str) -> str:
    vector = f"<{lanes} x {scalar}>"
    return f"""
  %{name}.one = insertelement {vector} poison, {scalar} {source}, i64 0
  %{name} = shufflevector {vector} %{name}.one, {vector} poison, <{lanes} x i32> zeroinitializer"""


def _column_loop(name: str, scalar: str, lanes: int, start: str, stop: str) -> str:
    """Prints a loop over some columns, which finds a group's dot products over them.

    It also adds the previous group to the total. That goes backwards, so that the two groups are
    seldom in one set of the cache.
    """
    vector, n = f"<{lanes} x {scalar}>", f"%{name}"
    sums = f"""
  {n}.sum# = phi {vector} [zeroinitializer, {n}], [{n}.more#, {n}.body]"""
    dots = f"""
  {n}.ahead# = getelementptr {scalar}, ptr %ahead#, i64 {n}.j
  {n}.new# = load {vector}, ptr {n}.ahead#, align 1
  {n}.term# = fmul contract {vector} {n}.new#, {n}.x
  {n}.more# = fadd contract {vector} {n}.sum#, {n}.term#
  {n}.behind# = getelementptr {scalar}, ptr %behind#, i64 {n}.k
  {n}.old# = load {vector}, ptr {n}.behind#, align 1
  {n}.scaled# = fmul contract {vector} {n}.old#, {n}.scale#"""
    totals = "".join(
        f"\n  {n}.total{row + 1} = fadd contract {vector} {n}.total{row}, {n}.scaled{row}"
        for row in range(_GROUP)
    )
    reduce = f"@llvm.vector.reduce.fadd.v{lanes}{'f32' if scalar == 'float' else 'f64'}"
    reduced = f"""
  {n}.dot# = call reassoc {scalar} {reduce}({scalar} 0.0, {vector} {n}.sum#)"""
    return f"""
  br label {n}
{name}:{_for_each_row(_splat(f"{name}.scale#", scalar, lanes, "%scale#"))}
  {n}.ends = add i64 {start}, {stop}
  {n}.mirror = sub i64 {n}.ends, {lanes}
  br label {n}.test
{name}.test:
  {n}.j = phi i64 [{start}, {n}], [{n}.next, {n}.body]{_for_each_row(sums)}
  {n}.goes_on = icmp slt i64 {n}.j, {stop}
  br i1 {n}.goes_on, label {n}.body, label {n}.done
{name}.body:
  {n}.k = sub i64 {n}.mirror, {n}.j
  {n}.from = getelementptr {scalar}, ptr %vector, i64 {n}.j
  {n}.x = load {vector}, ptr {n}.from, align 1
  {n}.into = getelementptr {scalar}, ptr %total, i64 {n}.k
  {n}.total0 = load {vector}, ptr {n}.into, align 1{_for_each_row(dots)}{totals}
  store {vector} {n}.total{_GROUP}, ptr {n}.into, align 1
  {n}.next = add i64 {n}.j, {lanes}
  br label {n}.test
{name}.done:{_for_each_row(reduced)}"""


def _print_both(scalar: str, lanes: int) -> str:
    """Prints `both`. A row past either end is replaced by the nearest one, with a scale of 0."""
    rows = f"""
  %wanted# = add i64 %first, #
  %row# = call i64 @llvm.smin.i64(i64 %wanted#, i64 %last)
  %offset# = mul i64 %row#, %columns
  %ahead# = getelementptr {scalar}, ptr %matrix, i64 %offset#
  %earlier# = sub i64 %wanted#, {_GROUP}
  %exists# = icmp ult i64 %earlier#, %rows
  %back# = select i1 %exists#, i64 %earlier#, i64 %row#
  %back.offset# = mul i64 %back#, %columns
  %behind# = getelementptr {scalar}, ptr %matrix, i64 %back.offset#
  %known# = getelementptr {scalar}, ptr %image, i64 %back#
  %loaded# = load {scalar}, ptr %known#, align 1
  %scale# = select i1 %exists#, {scalar} %loaded#, {scalar} 0.0"""
    stores = f"""
  %dot# = fadd {scalar} %wide.dot#, %rest.dot#
  %place# = getelementptr {scalar}, ptr %image, i64 %row#
  store {scalar} %dot#, ptr %place#, align 1"""
    return f"""
define void @both(ptr %matrix, i64 %rows, i64 %columns, ptr %vector, ptr %image, ptr %total) {{
entry:
  %last = sub i64 %rows, 1
  %whole = and i64 %columns, {-lanes}
  br label %group
group:
  %first = phi i64 [0, %entry], [%following, %rest.done]{_for_each_row(rows)}
{_column_loop("wide", scalar, lanes, "0", "%whole")}
{_column_loop("rest", scalar, 1, "%whole", "%columns")}{_for_each_row(stores)}
  %following = add i64 %first, {_GROUP}
  %goes_on = icmp slt i64 %first, %rows
  br i1 %goes_on, label %group, label %done
done:
  ret void
}}"""


def _print_divide(scalar: str, lanes: int) -> str:
    """Prints `divide`. Plain stores write the first and last lines, which may not be aligned."""
    vector = f"<{lanes} x {scalar}>"

    def line(name: str, index: str, manner: str) -> str:
        return f"""
  %{name}.from = getelementptr {scalar}, ptr %x, i64 {index}
  %{name}.into = getelementptr {scalar}, ptr %out, i64 {index}
  %{name}.x = load {vector}, ptr %{name}.from, align 1
  %{name}.y = fdiv {vector} %{name}.x, %by
  store {vector} %{name}.y, ptr %{name}.into, {manner}"""

    return f"""
define void @divide(ptr %x, i64 %size, {scalar} %divisor, ptr %out) {{
entry:{_splat("by", scalar, lanes, "%divisor")}
  %last = sub i64 %size, {lanes}{line("head", "0", "align 1")}{line("tail", "%last", "align 1")}
  %address = ptrtoint ptr %out to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, {_LINE_BYTES - 1}
  %first = udiv i64 %gap, {_LINE_BYTES // lanes}
  br label %test
test:
  %j = phi i64 [%first, %entry], [%next, %body]
  %goes_on = icmp slt i64 %j, %last
  br i1 %goes_on, label %body, label %done
body:{line("line", "%j", f"align {_LINE_BYTES}, !nontemporal !{{i32 1}}")}
  %next = add i64 %j, {lanes}
  br label %test
done:
  fence seq_cst
  ret void
}}"""


def _print_module(dtype: Dtype) -> str:
    scalar, lanes = "float" if dtype == FLOAT32 else "double", _LINE_BYTES // dtype.itemsize
    sums = (
        f"declare {scalar} @llvm.vector.reduce.fadd.v{count}f{8 * dtype.itemsize}"
        f"({scalar}, <{count} x {scalar}>)"
        for count in (1, lanes)
    )
    least = "declare i64 @llvm.smin.i64(i64, i64)"
    return "\n".join([*sums, least, _print_both(scalar, lanes), _print_divide(scalar, lanes)])


class _NativeLoops:
    """`StreamingLoops` for one dtype."""

    def __init__(self, dtype: Dtype) -> None:
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        scalar = ctypes.c_float if dtype == FLOAT32 else ctypes.c_double
        self._code = code = MachineCode(_print_module(dtype), "both")
        self._both = ctypes.CFUNCTYPE(None, pointer, count, count, *[pointer] * 3)(code.address)
        self._divide = ctypes.CFUNCTYPE(None, pointer, count, scalar, pointer)(code.find("divide"))

    def both(self, rows: Array, vector: Array, image: Array, total: Array) -> None:
        total.fill(0)
        self._both(rows.ctypes.data, *rows.shape, *[x.ctypes.data for x in (vector, image, total)])

    def divide(self, x: Array, divisor: float, out: Array) -> None:
        self._divide(x.ctypes.data, x.size, divisor, out.ctypes.data)


_LOOPS = {dtype: OnDemand(partial(_NativeLoops, dtype)) for dtype in (FLOAT32, FLOAT64)}


def streaming_loops(dtype: Dtype) -> StreamingLoops | None:
    """Returns the loops for float32 or float64 once they are compiled, which it asks for."""
    return _LOOPS[dtype].get()
