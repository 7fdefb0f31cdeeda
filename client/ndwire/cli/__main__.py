"""Runs the command for `python -m ndwire.cli`."""

from ndwire.cli import main

main()
