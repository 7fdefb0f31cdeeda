"""The loop compiler, which turns runs of cheap steps into machine code. It needs the `jit` extra.

1. `regions` finds the runs of steps that can be compiled, and makes each of them one step.
2. `lowering` goes through a region's steps. `expressions` gives it each elementwise op's formula,
   and `fusion` gathers those into loops, and decides which values ever reach memory.
3. `assembler` orders each loop's axes, reduces it to the `form` that has no sizes, and lists the
   calls of those loops in a table.
4. `llvm_printer` prints a form, and `machine_code` compiles that, once for all sizes.
5. `program` runs a table, and shares its large loops among cores.

`tiering` decides which plans are worth all this, and does it on a thread of its own.
"""
