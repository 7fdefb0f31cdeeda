"""The compiler's passes, one to a file. `plan.py` runs them in this order.

1. `common_subexpressions` merges the steps that repeat an earlier one.
2. `conv_layers`, `slogdet_peephole` and `normal_products` each replace a pattern by a faster step.
3. `elementwise_fusion` joins neighbouring elementwise steps into one.
4. `liveness` turns steps into instructions, which say where each value is last used.
5. `in_place_updates` lets an update overwrite an array that nothing else can see.
6. `memory_estimate` finds the peak memory of a run.
7. `direct_calls` binds small steps to single library calls, once for each kind of device.

A pass learns about an op from the traits in its record. It names an op only if that op is a part of
the pattern that it rewrites.
"""
