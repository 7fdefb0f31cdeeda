from ops.test_op_table import *
