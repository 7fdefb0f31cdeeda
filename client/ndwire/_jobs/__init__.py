"""Batch jobs: their submission, progress and results."""
