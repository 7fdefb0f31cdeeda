"""Checks, differentiates, batches and prunes graphs. Internal, and shared with the server."""
