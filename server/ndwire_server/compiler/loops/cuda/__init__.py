"""The loop form on a GPU. It needs no llvmlite, and calls CuPy only through the `Device`.

1. `grids` spreads a loop's elements over blocks of threads, and lists its kernel's arguments.
2. `printer` prints that kernel as CUDA C, with `ops` for each node.
3. `assembler` lists the launches of those kernels, which is a `program`.

`numbers` keeps Python's numbers on the host, from where they reach a kernel as arguments.
"""
