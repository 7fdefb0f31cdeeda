"""How much one request may ask for, besides memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ndwire.errors import error
from ndwire_server.backends.cpu.backend import one_core_seconds
from ndwire_server.compiler.plan import Plan


def _span(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


class WorkLimits(NamedTuple):
    nodes: float = math.inf
    core_seconds: float = math.inf
    iterations: float = math.inf

    def check_nodes(self, count: int) -> None:
        if count > self.nodes:
            raise error(
                "GRAPH_LIMIT",
                f"the graph has {count} nodes, but the server's --max-nodes is {self.nodes}",
            )

    def check_iterations(self, count: int) -> None:
        if count > self.iterations:
            raise error(
                "ITERATION_LIMIT",
                f"an op asks for {count} iterations, but the server's --max-power-iters is "
                f"{self.iterations}",
            )

    def check_running(self, held_seconds: Callable[[], float]) -> None:
        """Ends work whose length could not be known beforehand."""
        if held_seconds() > self.core_seconds:
            limit = _span(self.core_seconds)
            raise error("WORK_LIMIT", f"it has not ended within the server's --max-work of {limit}")

    def check(self, plan: Plan, times: float = 1) -> None:
        self.check_iterations(plan.iterations)
        if (seconds := times * one_core_seconds(plan.cost)) > self.core_seconds:
            raise error(
                "WORK_LIMIT",
                f"{plan} would take one core about {_span(seconds)}, but the server's --max-work "
                f"is {_span(self.core_seconds)}",
            )
