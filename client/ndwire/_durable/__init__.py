"""What outlives a session: named tensors, and jobs."""
