"""The ops, by family. Each module lists its records in `OPS`."""
