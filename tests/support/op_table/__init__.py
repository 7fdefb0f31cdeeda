"""One row or more per op. `test_op_table.py` runs each through every generic test."""

from support.op_table import elementwise, linalg, networks, reductions, shapes

TABLE = [*elementwise.ROWS, *reductions.ROWS, *shapes.ROWS, *linalg.ROWS, *networks.ROWS]
