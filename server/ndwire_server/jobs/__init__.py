"""Batch jobs: their records, the durable queue of their work, and the threads that do it."""
