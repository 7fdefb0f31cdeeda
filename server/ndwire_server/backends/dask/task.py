"""What the server asks of a cluster's worker: functions, and the inputs to call them with."""

from typing import NamedTuple

from ndwire._version import __version__
from ndwire.ops.spec import Form
from ndwire_server.compiler.function import Function
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.storage.file_input import FileInput

STATUS = "ndwire_status"
"""The name of the request for a worker's status."""
TIME_SPENT = "ndwire_time_spent"
"""The name of the request for a reading of a server's ledger, and for its tasks' progress."""


def resource(name: str) -> str:
    """The Dask resource that only workers of this version offer, for a device or an address."""
    return f"ndwire-{__version__}/{name}"


class Invocation(NamedTuple):
    """One function, to be called once or for each of a job's items."""

    function: Function
    forms: tuple[Form, ...]
    operands: tuple[int | FileInput | None, ...]
    """For each of its inputs, the position among the task's, or None if it needs only the form.

    The worker reads those of a job's that are in files.
    """
    stacked: tuple[int, ...] = ()
    """As in `Portion`."""
    rows: int = 0
    """How many items there are, in a job's task."""


class Task(NamedTuple):
    """The work that one Dask task does, and whose it is.

    It travels as a pickle that the server has made, so Dask's scheduler need not read it.
    """

    invocations: tuple[Invocation, ...]
    """A job's task may have several. Any other has one."""
    limits: WorkLimits
    tenant: str
    weight: float
    device: str
    is_job: bool
    server: str
    """Which server's ledger its time goes in."""
    id: str = ""
    """What its worker calls it when asked how far it is, if the server waits for its report."""
    kept: int = 0
    """How many of its first results stay on the cluster."""
    host: str = ""
    """The server's `host_id`, if the worker is to read files."""
    is_stack: bool = False
    keeps_intervals: bool = False
    """Whether its report is to have the intervals of its `Timing`."""
    keeps_tally: bool = False
    """Whether it is to have a tally of its steps too."""
