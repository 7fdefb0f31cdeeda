"""The loop compiler, which turns runs of cheap steps into machine code.

1. `regions` finds the runs of steps that can be compiled, and makes each of them one step.
2. `lowering` goes through a region's steps, with `expressions` for elementwise ops, `reductions`,
   `products` and `control`. `fusion` gathers formulas into loops, and decides what reaches memory.
3. `nests` orders a loop's axes, and reduces it to a `form` that has no sizes.
4. `llvm_printer` prints a form, and `machine_code` compiles that, once for all sizes.
5. `assembler` places the values, and `table` lists the calls of the loops, which is a `program`.
6. The driver in `runtime` goes through a table, and shares its large loops among cores.

From the fourth on, those are for the CPU, and need the `jit` extra. `cuda` does the same for a GPU.
`tiering` decides which plans are worth all this, and does it on a thread of its own.
"""
