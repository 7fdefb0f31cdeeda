"""Profiles: where a program's time went, by op and by line."""
