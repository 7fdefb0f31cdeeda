"""The gRPC face of the server: it translates, and nothing more."""
