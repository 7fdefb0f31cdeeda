"""A region's compiled form: a table of calls, and the native driver that goes through it.

An instruction is a function, its estimated nanoseconds, the next instruction if it returns 0, the
next if it does not, and its arguments. Functions share a frame of registers, which hold addresses.
The driver comes back to Python at an instruction without a function, and after each millisecond or
so. It can go on from any instruction, so a long run can give way, or be cancelled.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ndwire.errors import Error, within
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.compiler.loops.machine_code import MachineCode
from ndwire_server.kernels.device import Device

HEADER = 4
"""The fields of an instruction before its arguments."""

_BYTE: Dtype = np.dtype(np.uint8)
_RUNTIME = f"""
define internal i64 @at(ptr %array, i64 %index) alwaysinline {{
  %address = getelementptr i64, ptr %array, i64 %index
  %value = load i64, ptr %address
  ret i64 %value
}}

define i64 @main(ptr %table, ptr %frame, i64 %first) {{
entry:
  br label %next
next:
  %place = phi i64 [%first, %entry], [%after, %call]
  %spent = phi i64 [0, %entry], [%total, %call]
  %instruction = getelementptr i64, ptr %table, i64 %place
  %function = load ptr, ptr %instruction
  %is_pythons = icmp eq ptr %function, null
  %is_late = icmp sgt i64 %spent, 1000000
  %stops = or i1 %is_pythons, %is_late
  br i1 %stops, label %stop, label %call
call:
  %arguments = getelementptr i64, ptr %instruction, i64 {HEADER}
  %outcome = call i64 %function(ptr %frame, ptr %arguments)
  %cost = call i64 @at(ptr %instruction, i64 1)
  %total = add i64 %spent, %cost
  %field = add i64 %outcome, 2
  %after = call i64 @at(ptr %instruction, i64 %field)
  br label %next
stop:
  ret i64 %place
}}

; Register 0 is a tuple of arrays. Each later one gets the data of one of them, plus an offset.
define i64 @bind(ptr %frame, ptr %arguments) {{
entry:
  %tuple = load ptr, ptr %frame
  %items = getelementptr i8, ptr %tuple, i64 {tuple.__basicsize__}
  %count = load i64, ptr %arguments
  br label %next
next:
  %register = phi i64 [1, %entry], [%following, %next]
  %second = shl i64 %register, 1
  %first = sub i64 %second, 1
  %item = call i64 @at(ptr %arguments, i64 %first)
  %offset = call i64 @at(ptr %arguments, i64 %second)
  %slot = getelementptr ptr, ptr %items, i64 %item
  %array = load ptr, ptr %slot
  %field = getelementptr i8, ptr %array, i64 {object.__basicsize__}
  %data = load i64, ptr %field
  %address = add i64 %data, %offset
  %target = getelementptr i64, ptr %frame, i64 %register
  store i64 %address, ptr %target
  %following = add i64 %register, 1
  %goes_on = icmp sle i64 %following, %count
  br i1 %goes_on, label %next, label %done
done:
  ret i64 0
}}

define internal ptr @located(ptr %frame, ptr %arguments) alwaysinline {{
  %register = load i64, ptr %arguments
  %base = call i64 @at(ptr %frame, i64 %register)
  %offset = call i64 @at(ptr %arguments, i64 1)
  %sum = add i64 %base, %offset
  %address = inttoptr i64 %sum to ptr
  ret ptr %address
}}

; Returns the bool at a register and an offset.
define i64 @test(ptr %frame, ptr %arguments) {{
  %address = call ptr @located(ptr %frame, ptr %arguments)
  %byte = load i8, ptr %address
  %is_set = icmp ne i8 %byte, 0
  %outcome = zext i1 %is_set to i64
  ret i64 %outcome
}}

; Takes where an index is, its least and greatest values, what to add if it is negative, its scale,
; the register that it counts from, and the one to set. Returns whether it is out of range, and then
; leaves the index itself in that register.
define i64 @index(ptr %frame, ptr %arguments) {{
  %address = call ptr @located(ptr %frame, ptr %arguments)
  %index = load i64, ptr %address, align 1
  %least = call i64 @at(ptr %arguments, i64 2)
  %most = call i64 @at(ptr %arguments, i64 3)
  %wrap = call i64 @at(ptr %arguments, i64 4)
  %scale = call i64 @at(ptr %arguments, i64 5)
  %source = call i64 @at(ptr %arguments, i64 6)
  %register = call i64 @at(ptr %arguments, i64 7)
  %is_low = icmp slt i64 %index, %least
  %is_high = icmp sgt i64 %index, %most
  %is_bad = or i1 %is_low, %is_high
  %is_negative = icmp slt i64 %index, 0
  %added = select i1 %is_negative, i64 %wrap, i64 0
  %wrapped = add i64 %index, %added
  %distance = mul i64 %wrapped, %scale
  %base = call i64 @at(ptr %frame, i64 %source)
  %moved = add i64 %base, %distance
  %value = select i1 %is_bad, i64 %index, i64 %moved
  %target = getelementptr i64, ptr %frame, i64 %register
  store i64 %value, ptr %target
  %outcome = zext i1 %is_bad to i64
  ret i64 %outcome
}}
"""


@cache
def runtime() -> MachineCode:
    """Compiles the driver, and the functions `bind`, `test` and `index`."""
    return MachineCode(_RUNTIME)


def _callable(code: MachineCode, *others: Any) -> Callable[..., int]:
    """Wraps a function of two addresses and any other arguments. A call releases the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, *others)(code.address)


class Tiling(NamedTuple):
    """How a large loop is cut along one axis: into parts for cores, and those into short calls."""

    axis: int
    parts: Sequence[range]
    """Each one's step is the length of a call."""
    per_index: Array
    """What each index along the axis adds to the arguments."""
    per_part: Array
    """What each part adds to them, if parts have totals of their own."""


class LargeLoop:
    """An instruction that Python carries out, since it is worth sharing among cores."""

    def __init__(
        self, code: MachineCode, arguments: Sequence[int], tiling: Tiling, after: int
    ) -> None:
        self._function, self._arguments = _callable(code), np.array(arguments, np.int64)
        self._tiling, self._after = tiling, after

    def __call__(self, device: Device, frame: Any) -> int:
        axis, parts, per_index, per_part = self._tiling

        def work(number: int) -> None:
            part = parts[number]
            for start in part:
                device.checkpoint()
                arguments = self._arguments + start * per_index + number * per_part
                arguments[axis] = min(part.step, part.stop - start)
                self._function(frame, arguments.tobytes())

        device.each(work, range(len(parts)))
        return self._after


class Refusal(NamedTuple):
    """The instruction that a bad index leads to."""

    register: int
    explain: Callable[[int], Error]

    def __call__(self, device: Device, frame: Any) -> int:
        raise within("", self.explain(frame[self.register]))


class Program:
    """Runs a table. Threads may share it, since each run has its own frame and memory.

    Its arrays are the inputs, the new outputs, an arena for all other values, and the constants.
    """

    def __init__(
        self,
        table: Sequence[int],
        exits: dict[int, Callable[[Device, Any], int]],
        code: Sequence[MachineCode],
        registers: int,
        constants: bytes,
        arena_bytes: int,
        results: Sequence[tuple[Spec, int | None]],
    ) -> None:
        """`results` has each output, with the input that it overwrites, if it does."""
        self._table, self._exits, self._code = np.array(table, np.int64), exits, code
        self._address, self._frame = self._table.ctypes.data, ctypes.c_int64 * registers
        self._constants = np.frombuffer(constants, _BYTE)
        self._drive = _callable(runtime(), ctypes.c_int64)
        self._results, self.arena_bytes = results, arena_bytes
        self.reused = [reused for _, reused in results]
        """For each output, the position of the input that it overwrites, if it does."""
        self._end, self._declined = len(table) - 2, len(table) - 1

    def run(self, device: Device, inputs: Sequence[Array]) -> list[Array] | None:
        """Computes the outputs from row-major inputs.

        It returns None, with nothing changed, if an index among the inputs is out of range.
        """
        outputs = [
            device.empty(spec.shape, spec.dtype)
            if reused is None
            else inputs[reused].reshape(-1).view(spec.dtype).reshape(spec.shape)
            for spec, reused in self._results
        ]
        arrays = (*inputs, *outputs, device.empty((self.arena_bytes,), _BYTE), self._constants)
        frame, place = self._frame(id(arrays)), 0
        while (place := self._drive(self._address, frame, place)) < self._end:
            if action := self._exits.get(place):
                place = action(device, frame)
            else:
                device.checkpoint()
        return None if place == self._declined else outputs
