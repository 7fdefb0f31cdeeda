"""Turns a function and its inputs' specs into an executable, through one cache."""
