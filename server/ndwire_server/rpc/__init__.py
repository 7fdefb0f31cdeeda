"""Admits callers, by gRPC or on a lane, and translates their messages."""
