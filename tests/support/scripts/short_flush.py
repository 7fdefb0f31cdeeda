"""A server that gives its last spans little time to go."""

import sys

from ndwire.cli import main
from ndwire_server.base import spans

spans._FLUSH_SECONDS = 0.1
sys.exit(main())
