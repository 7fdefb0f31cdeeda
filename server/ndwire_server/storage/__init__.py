"""The data directory: its database, its blobs and the tensors that are kept under names."""
