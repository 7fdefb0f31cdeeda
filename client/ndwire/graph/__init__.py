"""Flat lists of steps: check, differentiate, prune. Internal, and shared with the server."""
