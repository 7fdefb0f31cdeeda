"""The order in which tenants, and each tenant's jobs, have a unit run."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from ndwire_server.storage.tables import Job


class _Rank(NamedTuple):
    """Sorts a tenant's jobs: the highest priority first, then the one that has waited longest."""

    negated_priority: int
    last_served: int
    seq: int


class RoundRobin:
    """The jobs that are queued or running, by tenant. The caller provides the locking.

    It starts from `jobs`, which come least recently updated first.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._ranks_by_tenant: OrderedDict[str, list[_Rank]] = OrderedDict()
        self._jobs: dict[int, tuple[str, _Rank]] = {}
        self._clock = count()
        for job in jobs:
            self.add(job)
            # After a crash the likeliest cause is what started last. If that goes first, it
            # crashes again before another tenant's long item starts and shares the blame.
            if job.state == "running":
                self._ranks_by_tenant.move_to_end(job.tenant, last=False)

    def tenants(self) -> Iterator[str]:
        """Yields the tenants that have jobs, starting with the next to be served."""
        return iter(self._ranks_by_tenant)

    def jobs(self, tenant: str) -> Iterator[int]:
        """Yields the `seq` of each of a tenant's jobs, starting with the next to be served."""
        return (rank.seq for rank in self._ranks_by_tenant[tenant])

    def add(self, job: Job) -> None:
        """Puts a job behind its tenant's others of that priority."""
        rank = _Rank(negated_priority=-job.priority, last_served=next(self._clock), seq=job.seq)
        insort(self._ranks_by_tenant.setdefault(job.tenant, []), rank)
        self._jobs[job.seq] = job.tenant, rank

    def remove(self, seq: int) -> None:
        """Takes a job out, if it is here, and its tenant too if that has no other."""
        if seq in self._jobs:
            tenant, rank = self._jobs.pop(seq)
            ranks = self._ranks_by_tenant[tenant]
            del ranks[bisect_left(ranks, rank)]
            if not ranks:
                del self._ranks_by_tenant[tenant]

    def move_to_back(self, job: Job) -> None:
        """Moves a job behind its tenant's others of that priority, and the tenant to the back."""
        self.remove(job.seq)
        self.add(job)
        self._ranks_by_tenant.move_to_end(job.tenant)
