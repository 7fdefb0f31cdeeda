"""Arrays that live on the server: recorded ops, sent in batches over the `Session` stream."""
