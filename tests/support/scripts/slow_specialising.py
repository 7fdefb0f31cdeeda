"""A server that specialises the function "slow" only once the file $GATE exists."""

import os
import sys
import time
from pathlib import Path

from ndwire.cli import main
from ndwire_server.functions import specialising

make = specialising._make


def slowly(scheduler, published, *rest):
    if published.name == "slow":
        with Path(os.environ["STARTED"]).open("a") as started:
            started.write("once")
        while not Path(os.environ["GATE"]).exists():
            time.sleep(0.01)
    return make(scheduler, published, *rest)


specialising._make = slowly
sys.exit(main())
