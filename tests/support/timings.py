"""Ways to read where a server's time has gone."""

import json
import time
from types import SimpleNamespace

from support.servers import eventually


def slowest(server, name):
    """The rows of the dashboard's card of slow requests, as a tenant sees them."""
    status, text = server.get("/_dashboard/slow", Authorization=f"Bearer {name}-secret")
    assert status == 200, text
    return json.loads(text)


def phase(server, name):
    return server.metrics()["phase_seconds_total", name]


def await_seconds(server, name, seconds):
    """Waits until a phase has gained that much. It must never fall, nor outrun one clock."""
    began = time.monotonic()
    seen = [phase(server, name)]
    eventually(lambda: seen.append(phase(server, name)) or seen[-1] - seen[0] >= seconds)
    assert seen == sorted(seen)
    # A cluster's workers may have been asked last some time before this began.
    assert seen[-1] - seen[0] < time.monotonic() - began + 1


def used(server, name):
    """A tenant's totals so far. The server's own client must be an admin."""
    totals = {each.name: each.total for each in server.client.admin.usage(days=2)}
    return totals.get(name) or SimpleNamespace(cpu_seconds=0, gpu_seconds=0)
