"""Finds the test helpers of whichever tree is on the import path: a release's, or this one."""

from importlib import import_module
from importlib.util import find_spec


def import_servers():
    """Returns the module that starts servers. Release b6d4631 has it directly under `tests/`."""
    return import_module("support.servers" if find_spec("support") else "servers")
