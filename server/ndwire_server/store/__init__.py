"""The data directory: its database, the tensors in it, and their names."""
