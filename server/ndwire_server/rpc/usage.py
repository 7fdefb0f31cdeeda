"""The messages of `AdminService` about usage by day, quotas and disks."""

from dataclasses import asdict
from datetime import date

from ndwire.errors import quote
from ndwire.ops.spec import invalid
from ndwire.v1 import usage_pb2
from ndwire_server.base.quotas import Quotas
from ndwire_server.rpc.disks import DiskPage
from ndwire_server.rpc.sharing import PAGE_BYTES
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.daily_usage import DailyUsage
from ndwire_server.storage.usage_table import TenantDay

_MAX_ROWS = 10_000


def _read_day(text: str, what: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise invalid(f"{what} must have a day such as 2030-01-31, not {quote(text)}") from None


def _describe_quota(tenant: str, quotas: Quotas, blobs: Blobs) -> usage_pb2.TenantQuota:
    quota = quotas.of(tenant)
    return usage_pb2.TenantQuota(
        tenant=tenant,
        weight=quota.weight,
        memory_bytes=quota.memory or 0,
        disk_bytes=quota.disk or 0,
        sessions=quota.sessions or 0,
        queue=quota.queue or 0,
        disk_free_bytes=max(blobs.room(tenant), 0),
    )


def list_daily_usage(
    request: usage_pb2.ListDailyUsageRequest, daily: DailyUsage, quotas: Quotas, blobs: Blobs
) -> usage_pb2.ListDailyUsageResponse:
    first = _read_day(request.first_day, "first_day") if request.first_day else date.min
    last = _read_day(request.last_day, "last_day") if request.last_day else date.max
    if first > last:
        raise invalid(f"the first day, {first}, is after the last, {last}")
    response, start = usage_pb2.ListDailyUsageResponse(), TenantDay(first, "")
    if request.page_token:
        day, _, tenant = request.page_token.partition("/")
        start = max(start, TenantDay(_read_day(day, "page_token"), tenant))
    else:
        tenants = quotas.tenants.union(blobs.used_by_tenant(), daily.totals(first, last))
        response.quotas.extend(_describe_quota(each, quotas, blobs) for each in sorted(tenants))
    count, size = min(request.page_size or _MAX_ROWS, _MAX_ROWS), 0
    for key, usage in daily.page(start, last, count + 1):
        if len(response.days) == count or size > PAGE_BYTES:
            response.next_page_token = f"{key.day}/{key.tenant}"
            break
        size += response.days.add(day=str(key.day), tenant=key.tenant, **asdict(usage)).ByteSize()
    return response


def describe_disk(page: DiskPage) -> usage_pb2.ListDiskItemsResponse:
    return usage_pb2.ListDiskItemsResponse(
        used_bytes=page.used,
        items=(
            usage_pb2.DiskItem(**holder._asdict(), size_bytes=size, own_bytes=own_size)
            for holder, size, own_size in page.items
        ),
        later_items=page.later_items,
        later_bytes=page.later_size,
        next_page_token=page.next_token,
    )
