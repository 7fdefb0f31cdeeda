"""A server that writes its tenants' usage at every tick."""

from ndwire.cli import main
from ndwire_server.storage import daily_usage

daily_usage._WRITE_SECONDS = 0
main()
