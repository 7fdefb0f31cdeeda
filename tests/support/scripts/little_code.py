"""A server that has room for only a few compiled loops."""

from ndwire.cli import main
from ndwire_server.compiler.loops import machine_code

machine_code._MAX_LOOPS, machine_code._LOOPS.capacity = 6, 1
main()
