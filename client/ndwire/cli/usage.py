"""`ndwire admin usage`, `disk` and `delete`."""

import sys
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from ndwire._admin import Admin, Usage
from ndwire._usage import DiskItem, Quota, UsageTotals, day_range
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.options import AsJson
from ndwire.cli.tables import local_time, print_json, print_table
from ndwire.errors import Error, format_size

_DAYS = 30
_TOTALS = ("cpu_seconds", "gpu_seconds", "received", "sent", "requests")
_QUOTA = ("weight", "max_memory", "max_disk", "disk_free", "max_sessions", "max_queue")

Tenant = Annotated[str, typer.Argument(metavar="TENANT", help="From `ndwire admin usage`.")]


def _print_holdings(names: Sequence[Usage]) -> None:
    print_table(
        ("name", "memory", "disk", "sessions", "jobs"),
        (
            (
                n.name,
                *map(format_size, (n.memory_bytes, n.disk_bytes)),
                len(n.sessions),
                len(n.jobs),
            )
            for n in names
        ),
    )
    if sessions := [
        (each.id, n.name, format_size(each.memory_bytes), each.tensors, local_time(each.opened))
        for n in names
        for each in n.sessions
    ]:
        print()
        print_table(("session", "name", "memory", "tensors", "opened"), sessions)
    if jobs := [
        (job.id, n.name, job.state, f"{job.succeeded + job.failed}/{job.items}", job.name)
        for n in names
        for job in n.jobs
    ]:
        print()
        print_table(("job", "name", "state", "done", "label"), jobs)


def _totals(totals: UsageTotals) -> tuple[object, ...]:
    return (
        *(f"{seconds:.3f}" for seconds in (totals.cpu_seconds, totals.gpu_seconds)),
        *map(format_size, (totals.received_bytes, totals.sent_bytes)),
        totals.requests,
    )


def _quota(quota: Quota) -> tuple[object, ...]:
    return (
        f"{quota.weight:g}",
        *(format_size(size) if size else "-" for size in (quota.memory_bytes, quota.disk_bytes)),
        format_size(quota.disk_free_bytes),
        quota.sessions or "-",
        quota.queue or "-",
    )


def _print_history(names: Sequence[Usage], by_day: bool) -> None:
    known = [(n.name, n.total, n.quota) for n in names if n.total and n.quota]
    known.sort(key=lambda each: (-each[1].cpu_seconds - each[1].gpu_seconds, each[0]))
    print_table(
        ("name", *_TOTALS, *_QUOTA),
        ((name, *_totals(total), *_quota(quota)) for name, total, quota in known),
    )
    if by_day:
        print()
        rows = sorted((each.day, n.name, *_totals(each)) for n in names for each in n.days)
        print_table(("day", "name", *_TOTALS), rows)


def _recent_usage(admin: Admin) -> list[Usage]:
    """Gets the last month's usage, or from a server that is too old for it only what is held."""
    try:
        return admin.usage(days=_DAYS)
    except Error as cause:
        if type(cause) is not Error:
            raise
        print(f"ndwire: {cause}", file=sys.stderr)
        return admin.usage()


@with_connection
def usage(
    connect: Connect,
    days: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"How many days to add up. By default, {_DAYS}."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DAY", help="The first day, in place of --days.")
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="DAY", help="The last day, such as 2030-01-31. By default, today."),
    ] = None,
    by_day: Annotated[bool, typer.Option("--by-day", help="Show each day too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show each tenant's holdings, usage and quota. Days are in UTC."""
    first, last = day_range(days or (_DAYS if since is None else None), since, until)
    with connect() as client:
        if by_day or (days, since, until) != (None, None, None):
            names = client.admin.usage(since=first, until=last)
        else:
            names = _recent_usage(client.admin)
    if as_json:
        print_json(names)
        return
    _print_holdings([n for n in names if n.memory_bytes or n.disk_bytes or n.sessions or n.jobs])
    if any(each.total for each in names):
        print(f"\nUsed from {first} to {last} (UTC), and quotas now:")
        _print_history(names, by_day)


def _item(item: DiskItem) -> tuple[object, ...]:
    return (
        *map(format_size, (item.size_bytes, item.own_bytes)),
        item.kind,
        item.name,
        item.version or "",
        local_time(item.time) if item.time else "",
        item.label,
    )


@with_connection
def disk(
    connect: Connect,
    tenant: Tenant,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="A page's items.")] = 50,
    page: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="From the end of the previous page.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List what fills a tenant's disk, largest first."""
    with connect() as client:
        found = client.admin.disk(tenant, limit=limit, page=page)
    if as_json:
        print_json(found)
        return
    header = ("size", "own", "kind", "name", "version", "time", "label")
    print_table(header, map(_item, found.items))
    print(f"\n{format_size(found.used_bytes)} in all.")
    if found.next_page:
        more = f"{found.later_items} more, of {format_size(found.later_bytes)}"
        print(f"For {more}, add --page {found.next_page}")


@with_connection
def delete(
    connect: Connect,
    tenant: Tenant,
    kind: Annotated[
        Literal["tensor", "function", "job", "session"],
        typer.Argument(metavar="KIND", help="tensor, function, job or session."),
    ],
    name: Annotated[str, typer.Argument(metavar="NAME", help="From `ndwire admin disk`.")],
    version: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only this version of a function.")
    ] = None,
) -> None:
    """Delete something that fills a tenant's disk."""
    with connect() as client:
        client.admin.delete(tenant, kind, name, version=version)
