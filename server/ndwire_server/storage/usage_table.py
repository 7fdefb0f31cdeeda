"""The table of what each tenant has used on each day."""

from abc import ABC, abstractmethod
from datetime import date
from typing import NamedTuple

from ndwire_server.base.ledger import Usage


class TenantDay(NamedTuple):
    day: date
    """In UTC."""
    tenant: str


class UsageTable(ABC):
    @abstractmethod
    def add(self, key: TenantDay, usage: Usage) -> None:
        """Adds to a row, and never sets it, so that several servers can count into one."""

    @abstractmethod
    def page(
        self, start: TenantDay, last: date, count: int, tenant: str | None
    ) -> dict[TenantDay, Usage]:
        """Reads up to `count` rows in order, from `start` to the end of the day `last`.

        A tenant of None means any.
        """

    @abstractmethod
    def totals(self, first: date, last: date) -> dict[str, Usage]:
        """Each tenant's sum over these two days and those between."""
