"""`client.admin`: every tenant's usage, and ending or deleting what anybody holds."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path

from ndwire._arguments import check_integer
from ndwire._backup import BackupInfo, back_up
from ndwire._deadline import Deadline
from ndwire._jobs.info import JobInfo, read_job
from ndwire._store.text import check_text
from ndwire._transport.transport import Transport
from ndwire._usage import (
    DailyUsage,
    DiskPage,
    Quota,
    UsageTotals,
    add_up,
    day_range,
    read_day,
    read_disk_page,
    read_quota,
)
from ndwire.errors import quote
from ndwire.ops.spec import invalid
from ndwire.v1 import admin_jobs_pb2, admin_pb2, usage_pb2
from ndwire.wire.jobs import state_numbers

_NO_LIMIT = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class SessionUsage:
    """One open session, which holds a client's remote arrays."""

    id: str
    """The id that `Admin.end_session` takes."""
    memory_bytes: int
    """The memory that its tensors take, not counting named tensors."""
    tensors: int
    """How many tensors it holds."""
    opened: datetime
    """When it was opened, in UTC."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one tenant holds on a server and has used, from `Admin.usage`."""

    name: str
    """The tenant's name, which comes from its token or its certificate."""
    memory_bytes: int
    """Its memory on the host, on GPUs and on the cluster together."""
    disk_bytes: int
    """The disk space that its jobs, tensors and functions take."""
    sessions: tuple[SessionUsage, ...]
    """Its open sessions, largest first."""
    jobs: tuple[JobInfo, ...]
    """Its jobs that have not finished."""
    total: UsageTotals | None = None
    """What it used on the days that were asked for, if any were."""
    days: tuple[DailyUsage, ...] = ()
    """The same for each of those days on which it used anything, oldest first."""
    quota: Quota | None = None
    """Its quota now, if days were asked for."""


def _session(message: admin_pb2.SessionUsage) -> SessionUsage:
    return SessionUsage(
        id=message.id,
        memory_bytes=message.memory_bytes,
        tensors=message.tensors,
        opened=datetime.fromtimestamp(message.opened_time, UTC),
    )


def _check_token(page: object) -> str:
    if not (isinstance(page, str) and page.isascii()):
        raise invalid(f"the page token is not one that a list gave: {quote(page)}")
    return page


class Admin:
    """Shows and ends what any tenant holds. It is `client.admin`.

    Each method needs an admin token, and raises `PermissionDenied` otherwise. On a server without
    authentication, every caller is an admin.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def usage(
        self,
        *,
        days: int | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
    ) -> list[Usage]:
        """Returns a list with a `Usage` for each tenant that holds anything, most memory first.

        Given any argument, it adds each tenant's quota and what it has used, and then the tenants
        that hold nothing. Days are dates or text such as "2030-01-31", in UTC.

        Args:
            days: How many days to count, ending with `until`.
            since: The first day, in place of `days`. With neither, all earlier days count.
            until: The last day. By default, today.
        """
        if (days, since, until) == (None, None, None):
            return self._holdings()
        history, quotas = self._history(*day_range(days, since, until))
        names = {each.name: each for each in self._holdings()}
        for name in sorted(quotas.keys() - names.keys()):
            names[name] = Usage(name=name, memory_bytes=0, disk_bytes=0, sessions=(), jobs=())
        return [
            replace(each, total=add_up(history[n]), days=tuple(history[n]), quota=quotas.get(n))
            for n, each in names.items()
        ]

    def _history(
        self, first: date, last: date
    ) -> tuple[dict[str, list[DailyUsage]], dict[str, Quota]]:
        request = usage_pb2.ListDailyUsageRequest(first_day=str(first), last_day=str(last))
        reply = usage_pb2.ListDailyUsageResponse
        history, quotas = defaultdict[str, list[DailyUsage]](list), dict[str, Quota]()
        while True:
            page = self._transport.unary("ListDailyUsage", request, reply, Deadline())
            quotas |= {each.tenant: read_quota(each) for each in page.quotas}
            for each in page.days:
                history[each.tenant].append(read_day(each))
            request.page_token = page.next_page_token
            if not request.page_token:
                return history, quotas

    def _holdings(self) -> list[Usage]:
        request, reply = admin_pb2.GetUsageRequest(), admin_pb2.GetUsageResponse
        return [
            Usage(
                name=each.name,
                memory_bytes=each.memory_bytes,
                disk_bytes=each.disk_bytes,
                sessions=tuple(map(_session, each.sessions)),
                jobs=tuple(map(read_job, each.jobs)),
            )
            for each in self._transport.unary("GetUsage", request, reply, Deadline()).names
        ]

    def jobs(
        self,
        state: str | Sequence[str] | None = None,
        *,
        search: str = "",
        tenant: str | None = None,
        limit: int | None = None,
    ) -> list[JobInfo]:
        """Returns a list of every tenant's jobs, newest first.

        Args:
            state: Only jobs in this state, or in one of these.
            search: Only jobs whose name has this text, or whose id starts with it. Case does not
                matter, and no character is special.
            tenant: Only this tenant's jobs.
            limit: The most jobs to return. By default there is no limit.
        """
        request = admin_jobs_pb2.ListAllJobsRequest(
            states=state_numbers(state),
            search=check_text(search, "search"),
            tenant="" if tenant is None else check_text(tenant, "tenant"),
        )
        most = _NO_LIMIT if limit is None else check_integer(limit, "limit", 1, _NO_LIMIT)
        found: list[JobInfo] = []
        while True:
            request.page_size = most - len(found)
            page = self._transport.unary(
                "ListAllJobs", request, admin_jobs_pb2.ListAllJobsResponse, Deadline()
            )
            found += map(read_job, page.jobs)
            request.page_token = page.next_page_token
            if not request.page_token or len(found) == most:
                return found

    def backup(self, folder: str | os.PathLike[str]) -> BackupInfo:
        """Copies every tenant's data, as it is now, to a new or empty folder on this machine.

        The server goes on working, and `ndwire serve --data-dir` starts on the copy. If this
        raises, the folder is as it was. Damage on the server does not make it raise, so look at
        the result's `damaged`.
        """
        return back_up(self._transport, Path(folder))

    def disk(self, tenant: str, *, limit: int = 100, page: str | None = None) -> DiskPage:
        """Lists what fills a tenant's disk, largest first, as a `DiskPage`.

        It gives up to `limit` items, which is at most 1,000. For the next, pass its `next_page`.
        """
        request = usage_pb2.ListDiskItemsRequest(
            tenant=check_text(tenant, "a tenant's name"),
            page_size=check_integer(limit, "limit", 1, 1000),
            page_token="" if page is None else _check_token(page),
        )
        reply = usage_pb2.ListDiskItemsResponse
        return read_disk_page(self._transport.unary("ListDiskItems", request, reply, Deadline()))

    def delete(self, tenant: str, kind: str, name: str, *, version: int | None = None) -> None:
        """Deletes a tenant's "tensor", "function" or "job" as its owner would, or ends a "session".

        The arguments are as in a `DiskItem`. Without a `version`, all of a function's are deleted.
        It works on a full disk, and raises `NotFound` if there is no such item.
        """
        request = usage_pb2.DeleteDiskItemRequest(
            tenant=check_text(tenant, "a tenant's name"),
            kind=check_text(kind, "a kind"),
            name=check_text(name, "a name"),
            version=0 if version is None else check_integer(version, "version", 1, _NO_LIMIT),
            validate_only=True,
        )
        reply = usage_pb2.DeleteDiskItemResponse
        self._transport.unary("DeleteDiskItem", request, reply, Deadline())
        request.validate_only = False
        self._transport.remove("DeleteDiskItem", request, reply, existed=True)

    def end_session(self, id: str) -> None:
        """Stops a session's work, and frees its tensors. Its client then gets `SessionLost`."""
        request = admin_pb2.EndSessionRequest(session_id=check_text(id, "a session's id"))
        existed = any(each.id == id for name in self.usage() for each in name.sessions)
        self._transport.remove("EndSession", request, admin_pb2.EndSessionResponse, existed)

    def end_job(self, id: str, *, delete: bool = False) -> None:
        """Cancels a job. With `delete=True`, it also removes the job and its results."""
        request = admin_pb2.EndJobRequest(id=check_text(id, "a job's id"))
        # Cancelling is safe to repeat, and shows that the job exists.
        self._transport.unary("EndJob", request, admin_pb2.EndJobResponse, Deadline())
        if delete:
            request.delete = True
            self._transport.remove("EndJob", request, admin_pb2.EndJobResponse, existed=True)
