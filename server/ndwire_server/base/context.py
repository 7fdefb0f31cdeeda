"""Who a piece of work is for, and how it is to be run."""

import math
import threading
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from ndwire.errors import Error
from ndwire.ops.spec import Spec
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Timing

Failures: TypeAlias = dict[Spec, Error]


class RunContext(NamedTuple):
    """What travels with one call, batch or job's unit through the scheduler and its backends."""

    cancelled: threading.Event
    tenant: str = ""
    """Whom its time, memory and disk count against."""
    device: str = ""
    """The device that it is pinned to, if any."""
    keep: bool = False
    """Leave the results on the backend, instead of bringing them to the host."""
    failures: Failures | None = None
    """If given, each failure goes here under the values that depend on it, and is not raised."""
    is_job: bool = False
    """It is a job's, and gives way to its tenant's interactive work."""
    deadline: float = math.inf
    """When its caller stops waiting, by `time.monotonic`."""
    wait_seconds: float = 0
    """How long it waits for others to free their tensors."""
    holding: Callable[[Container[threading.Event]], Iterable[Tensor]] | None = None
    """Gives the tensors that its session keeps while some work, named by `cancelled`, waits."""
    live_tensors: Collection[Tensor] = ()
    """The tensors that its request has loaded or computed so far, and still needs."""
    shares: Mapping[str, float] | None = None
    """For merged calls, the fraction of its time and memory that counts against each tenant.

    It then has the place of `tenant` in the queue, and waits for no memory.
    """
    is_stack: bool = False
    """It does many items or rows at once, so whoever stacked them counts their ops."""
    timing: Timing = Timing()
    """The record of where its time goes. The default is nobody's, and is never read."""

    def also_holding(self, tensors: Iterable[Tensor]) -> "RunContext":
        return self._replace(live_tensors=[*self.live_tensors, *tensors])
