"""What a server keeps on disk: a database, blobs, and the tensors that are stored under names."""
