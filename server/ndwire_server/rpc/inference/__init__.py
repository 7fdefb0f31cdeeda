"""The Open Inference Protocol, apart from what only HTTP needs.

Its generated messages have a descriptor pool of their own. Stock clients register the same names in
the default pool, and one process may hold both.
"""
