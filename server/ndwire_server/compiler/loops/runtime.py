"""The native code that every program shares: its driver, and the instructions that are no loops.

An instruction is a function, its estimated nanoseconds, the next instruction if it returns 0, the
next if it returns 1, and its arguments. Functions share a frame of registers, which hold addresses.
The driver comes back to Python at an instruction without a function, and after each millisecond or
so. It can go on from any instruction, so a long run can give way, or be cancelled.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ndwire_server.compiler.loops.machine_code import MachineCode
from ndwire_server.compiler.loops.ufunc_loops import OVERFLOW, float_errors

HEADER = 4
"""The fields of an instruction before its arguments."""
MAX_ARGUMENTS = 4096
"""The most that a shared loop can have."""
_JOB, _UNTAKEN, _UNFINISHED, DISMISSED = range(1, 5)
FIRST_REGISTER = 12
"""The first for a value. It is well past those that threads write, so in another cache line."""

_SLICE_NANOSECONDS = 1_000_000
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_OPERANDS = "".join(
    f"""
  %place{n} = getelementptr i64, ptr %arguments, i64 {17 + 2 * n}
  %first{n} = call ptr @located(ptr %frame, ptr %place{n})
  %stride{n} = call i64 @at(ptr %arguments, i64 {5 + n})
  %distance{n} = mul i64 %index, %stride{n}
  %stack{n} = getelementptr i8, ptr %first{n}, i64 %distance{n}
  %slot{n} = getelementptr ptr, ptr %operands, i64 {n}
  store ptr %stack{n}, ptr %slot{n}"""
    for n in range(3)
)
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
  %is_late = icmp sgt i64 %spent, {_SLICE_NANOSECONDS}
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

; Register 0 is a tuple of arrays. Each value's register gets the data of one, plus an offset.
define i64 @bind(ptr %frame, ptr %arguments) {{
entry:
  %tuple = load ptr, ptr %frame
  %items = getelementptr i8, ptr %tuple, i64 {tuple.__basicsize__}
  %count = load i64, ptr %arguments
  br label %next
next:
  %register = phi i64 [{FIRST_REGISTER}, %entry], [%following, %next]
  %number = sub i64 %register, {FIRST_REGISTER - 1}
  %second = shl i64 %number, 1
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
  %goes_on = icmp slt i64 %following, %count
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

; Calls NumPy's loop over a stack of matrix products, for each index of an outer axis. It takes that
; axis's size, the loop's four sizes, the outer axis's three strides, the loop's nine, where the
; three operands and a flag are, the loop and its data. An overflow sets the flag.
define i64 @product(ptr %frame, ptr %arguments) {{
entry:
  %operands = alloca [3 x ptr]
  %count = load i64, ptr %arguments
  %sizes = getelementptr i64, ptr %arguments, i64 1
  %strides = getelementptr i64, ptr %arguments, i64 8
  %address = call i64 @at(ptr %arguments, i64 25)
  %loop = inttoptr i64 %address to ptr
  %data = call i64 @at(ptr %arguments, i64 26)
  %stale = call i32 inttoptr (i64 {float_errors()} to ptr)()
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %next]{_OPERANDS}
  call void %loop(ptr %operands, ptr %sizes, ptr %strides, i64 %data)
  %following = add i64 %index, 1
  %goes_on = icmp slt i64 %following, %count
  br i1 %goes_on, label %next, label %check
check:
  %errors = call i32 inttoptr (i64 {float_errors()} to ptr)()
  %overflow = and i32 %errors, {OVERFLOW}
  %is_sound = icmp eq i32 %overflow, 0
  br i1 %is_sound, label %done, label %raise
raise:
  %place = getelementptr i64, ptr %arguments, i64 23
  %flag = call ptr @located(ptr %frame, ptr %place)
  store i8 1, ptr %flag
  br label %done
done:
  ret i64 0
}}

; A large loop is shared as parts. `post` offers them, and each thread takes one at a time. Its
; arguments are the loop's function, the count of parts, their length, their axis, the count of the
; loop's own arguments, those arguments, and what each part adds to them.
define i64 @post(ptr %frame, ptr %arguments) {{
  %job = getelementptr i64, ptr %frame, i64 {_JOB}
  %untaken = getelementptr i64, ptr %frame, i64 {_UNTAKEN}
  %unfinished = getelementptr i64, ptr %frame, i64 {_UNFINISHED}
  %count = call i64 @at(ptr %arguments, i64 1)
  store atomic ptr %arguments, ptr %job monotonic, align 8
  store atomic i64 %count, ptr %unfinished monotonic, align 8
  store atomic i64 %count, ptr %untaken release, align 8
  ret i64 0
}}

; Does one part, and returns whether there was any left to take.
define internal i1 @take(ptr %frame) {{
entry:
  %own = alloca [{MAX_ARGUMENTS} x i64]
  %untaken = getelementptr i64, ptr %frame, i64 {_UNTAKEN}
  br label %look
look:
  %left = load atomic i64, ptr %untaken monotonic, align 8
  %has_any = icmp sgt i64 %left, 0
  br i1 %has_any, label %claim, label %none
none:
  ret i1 false
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %untaken, i64 %left, i64 %fewer acquire monotonic
  %is_ours = extractvalue {{i64, i1}} %swap, 1
  br i1 %is_ours, label %read, label %look
read:
  %slot = getelementptr i64, ptr %frame, i64 {_JOB}
  %job = load ptr, ptr %slot
  %function = load ptr, ptr %job
  %count = call i64 @at(ptr %job, i64 1)
  %length = call i64 @at(ptr %job, i64 2)
  %axis = call i64 @at(ptr %job, i64 3)
  %total = call i64 @at(ptr %job, i64 4)
  %firsts = getelementptr i64, ptr %job, i64 5
  %steps = getelementptr i64, ptr %firsts, i64 %total
  %part = sub i64 %count, %left
  br label %copy
copy:
  %index = phi i64 [0, %read], [%next, %copy]
  %first = call i64 @at(ptr %firsts, i64 %index)
  %step = call i64 @at(ptr %steps, i64 %index)
  %distance = mul i64 %part, %step
  %value = add i64 %first, %distance
  %target = getelementptr i64, ptr %own, i64 %index
  store i64 %value, ptr %target
  %next = add i64 %index, 1
  %goes_on = icmp slt i64 %next, %total
  br i1 %goes_on, label %copy, label %run
run:
  %size = getelementptr i64, ptr %own, i64 %axis
  %rest = load i64, ptr %size
  %is_last = icmp slt i64 %rest, %length
  %cut = select i1 %is_last, i64 %rest, i64 %length
  store i64 %cut, ptr %size
  %ignored = call i64 %function(ptr %frame, ptr %own)
  %unfinished = getelementptr i64, ptr %frame, i64 {_UNFINISHED}
  %old = atomicrmw sub ptr %unfinished, i64 1 release
  ret i1 true
}}

declare i32 @{_YIELD}()

; Does a part and returns 1, or else waits for the other threads' parts and returns 0.
define i64 @share(ptr %frame, ptr %arguments) {{
entry:
  %unfinished = getelementptr i64, ptr %frame, i64 {_UNFINISHED}
  %took = call i1 @take(ptr %frame)
  br i1 %took, label %again, label %look
again:
  ret i64 1
look:
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %is_done = icmp eq i64 %left, 0
  br i1 %is_done, label %done, label %wait
wait:
  %ignored = call i32 @{_YIELD}()
  br label %look
done:
  ret i64 0
}}

; A helper's work for a few milliseconds. It returns whether it is still wanted.
define i64 @assist(ptr %frame) {{
entry:
  %dismissed = getelementptr i64, ptr %frame, i64 {DISMISSED}
  %slot = getelementptr i64, ptr %frame, i64 {_JOB}
  br label %look
look:
  %spent = phi i64 [0, %entry], [%worked, %work], [%waited, %wait]
  %flag = load atomic i64, ptr %dismissed monotonic, align 8
  %is_wanted = icmp eq i64 %flag, 0
  %has_time = icmp slt i64 %spent, {2 * _SLICE_NANOSECONDS}
  %goes_on = and i1 %is_wanted, %has_time
  br i1 %goes_on, label %try, label %done
try:
  %took = call i1 @take(ptr %frame)
  br i1 %took, label %work, label %wait
work:
  %job = load atomic ptr, ptr %slot monotonic, align 8
  %header = getelementptr i64, ptr %job, i64 {1 - HEADER}
  %cost = load i64, ptr %header
  %worked = add i64 %spent, %cost
  br label %look
wait:
  %ignored = call i32 @{_YIELD}()
  %waited = add i64 %spent, 500
  br label %look
done:
  %outcome = zext i1 %is_wanted to i64
  ret i64 %outcome
}}
"""


class Runtime(NamedTuple):
    """The compiled functions. Python calls the first two, which release the GIL."""

    drive: Callable[..., int]
    assist: Callable[..., int]
    addresses: dict[str, int]
    code: MachineCode


@cache
def runtime() -> Runtime:
    code, number, pointer = MachineCode(_RUNTIME), ctypes.c_int64, ctypes.c_void_p
    return Runtime(
        ctypes.CFUNCTYPE(number, pointer, pointer, number)(code.address),
        ctypes.CFUNCTYPE(number, pointer)(code.find("assist")),
        {name: code.find(name) for name in ("bind", "test", "index", "product", "post", "share")},
        code,
    )
