"""The table of what each tenant has used on each day."""

from abc import ABC, abstractmethod
from datetime import date
from operator import add
from typing import NamedTuple


class Used(NamedTuple):
    """What a tenant has used in some span of time."""

    cpu_seconds: float = 0.0
    gpu_seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0
    requests: int = 0

    def plus(self, other: "Used") -> "Used":
        return Used._make(map(add, self, other))


class TenantDay(NamedTuple):
    day: date
    """In UTC."""
    tenant: str


class UsageTable(ABC):
    @abstractmethod
    def add(self, key: TenantDay, used: Used) -> None:
        """Adds to a row, and never sets it, so that several servers can count into one."""

    @abstractmethod
    def page(self, start: TenantDay, last: date, count: int) -> dict[TenantDay, Used]:
        """Reads up to `count` rows in order, from `start` to the end of the day `last`."""

    @abstractmethod
    def totals(self, first: date, last: date) -> dict[str, Used]:
        """Each tenant's sum over these days and those between."""
