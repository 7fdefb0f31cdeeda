"""Admits, places and runs graphs."""
