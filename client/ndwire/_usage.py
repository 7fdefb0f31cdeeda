"""The records of what tenants have used, of their quotas, and of what fills their disks."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime, timedelta

from ndwire._arguments import check_integer
from ndwire.errors import quote
from ndwire.ops.spec import invalid
from ndwire.v1 import usage_pb2


@dataclass(frozen=True, kw_only=True)
class UsageTotals:
    """What a tenant has used over some days."""

    cpu_seconds: float
    """How long its work computed on CPUs. Work that ran at the same time adds up."""
    gpu_seconds: float
    """The same on GPUs."""
    received_bytes: int
    """What the server received from its clients."""
    sent_bytes: int
    """What the server sent to them."""
    requests: int
    """How many requests they made, with those that failed."""


@dataclass(frozen=True, kw_only=True)
class DailyUsage(UsageTotals):
    """The `UsageTotals` of one day."""

    day: date
    """The day, in UTC."""


@dataclass(frozen=True, kw_only=True)
class Quota:
    """A tenant's share of a server. A limit is None if the operator has not set it."""

    weight: float
    """Its share of the cores and GPUs, relative to other busy tenants."""
    memory_bytes: int | None
    """The most memory that it may take."""
    disk_bytes: int | None
    """The most that it may store."""
    sessions: int | None
    """The most sessions that it may have open."""
    queue: int | None
    """The most calls that it may have queued or running."""
    disk_free_bytes: int
    """How much more it may store now, by every limit that applies and by the disk itself."""


@dataclass(frozen=True, kw_only=True)
class DiskItem:
    """Something that counts against a tenant's disk quota."""

    kind: str
    """One of "tensor", "function", "job" and "session", or "other" for work under way."""
    name: str
    """Its name, or for a job or a session its id."""
    version: int | None
    """A function's version, since each is an item."""
    label: str
    """A job's name, or a session's tenant."""
    time: datetime | None
    """When it was saved, published, submitted or opened, in UTC."""
    size_bytes: int
    """Its size. Bytes that several items hold are divided equally among them."""
    own_bytes: int
    """The bytes that it shares with no other item, which deleting it frees."""


@dataclass(frozen=True, kw_only=True)
class DiskPage:
    """A page of what fills a tenant's disk, from `Admin.disk`."""

    used_bytes: int
    """What counts against the quota. The sizes on all pages add up to it."""
    items: tuple[DiskItem, ...]
    """This page's items, largest first."""
    later_items: int
    """How many items the later pages have."""
    later_bytes: int
    """Their size."""
    next_page: str | None
    """The `page` that gives the next items, if there are any."""


def _day(value: date | str, what: str) -> date:
    try:
        # A datetime fails too, since its day would depend on a time zone.
        return date.fromisoformat(str(value))
    except ValueError:
        raise invalid(f"{what} must be a day such as 2030-01-31, not {quote(value)}") from None


def day_range(
    days: int | None, since: date | str | None, until: date | str | None
) -> tuple[date, date]:
    """The first and the last day that the arguments of `Admin.usage` choose."""
    last = datetime.now(UTC).date() if until is None else _day(until, "until")
    if days is None:
        return date.min if since is None else _day(since, "since"), last
    if since is not None:
        raise invalid("give days or since, not both")
    days = check_integer(days, "days", 1, date.max.toordinal())
    return last - timedelta(min(days, last.toordinal()) - 1), last


def read_day(message: usage_pb2.DailyUsage) -> DailyUsage:
    counts = {field.name: getattr(message, field.name) for field in fields(UsageTotals)}
    return DailyUsage(day=date.fromisoformat(message.day), **counts)


def add_up(days: Collection[UsageTotals]) -> UsageTotals:
    names = [field.name for field in fields(UsageTotals)]
    return UsageTotals(**{name: sum(getattr(day, name) for day in days) for name in names})


def read_quota(message: usage_pb2.TenantQuota) -> Quota:
    return Quota(
        weight=message.weight,
        memory_bytes=message.memory_bytes or None,
        disk_bytes=message.disk_bytes or None,
        sessions=message.sessions or None,
        queue=message.queue or None,
        disk_free_bytes=message.disk_free_bytes,
    )


def read_disk_page(message: usage_pb2.ListDiskItemsResponse) -> DiskPage:
    return DiskPage(
        used_bytes=message.used_bytes,
        items=tuple(
            DiskItem(
                kind=each.kind,
                name=each.name,
                version=each.version or None,
                label=each.label,
                time=datetime.fromtimestamp(each.time, UTC) if each.time else None,
                size_bytes=each.size_bytes,
                own_bytes=each.own_bytes,
            )
            for each in message.items
        ),
        later_items=message.later_items,
        later_bytes=message.later_bytes,
        next_page=message.next_page_token or None,
    )
