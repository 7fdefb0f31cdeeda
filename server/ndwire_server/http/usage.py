"""What the dashboard shows of tenants' usage, quotas and disks."""

from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from ndwire.errors import error
from ndwire.ops.spec import invalid
from ndwire_server.base.ledger import Usage
from ndwire_server.http.state import ServerState
from ndwire_server.http.viewers import Question
from ndwire_server.storage.daily_usage import today
from ndwire_server.storage.usage_table import TenantDay

_MAX_DAYS = 366
_PAGE_ITEMS = 10


def tenants_usage(state: ServerState, question: Question) -> dict[str, Any]:
    """Gives an admin every tenant's row, and a user their own. `tenant` adds that one's days."""
    caller, blobs = question.caller, state.job_store.blobs
    count = int(question.query.get("days", 1))
    if not 1 <= count <= _MAX_DAYS:
        raise invalid(f"days must be from 1 to {_MAX_DAYS}")
    last = today()
    first = last - timedelta(count - 1)
    totals = state.daily_usage.totals(first, last)
    memory, disk = state.scheduler.memory.by_tenant(), blobs.used_by_tenant()
    sessions = Counter(session.tenant for session in state.sessions.all())
    names = state.quotas.tenants.union(totals, disk) if caller.is_admin else set()
    names.add(caller.tenant)
    days = []
    if (chosen := question.query.get("tenant")) in names:
        days = state.daily_usage.page(TenantDay(first, ""), last, count, chosen)
    return {
        "tenants": [
            {
                "name": name,
                "total": asdict(totals.get(name, Usage())),
                "memory": memory.get(name, 0),
                "disk": disk.get(name, 0),
                "disk_free": max(blobs.room(name), 0),
                "sessions": sessions[name],
                "quota": state.quotas.of(name)._asdict(),
            }
            for name in sorted(names)
        ],
        "days": [{"day": str(key.day), **asdict(usage)} for key, usage in reversed(days)],
    }


def _admin(question: Question) -> str:
    if not question.caller.is_admin:
        raise error("NOT_ADMIN", "this needs an admin token")
    return question.caller.tenant


def disk_items(state: ServerState, question: Question) -> dict[str, Any]:
    tenant, token = (question.query.get(key, "") for key in ("tenant", "page"))
    page = state.disks.page(_admin(question), tenant, token, _PAGE_ITEMS)
    items = [{**x.holder._asdict(), "size": x.size, "own_size": x.own_size} for x in page.items]
    return page._asdict() | {"items": items}


def delete_disk_item(state: ServerState, question: Question) -> dict[str, Any]:
    tenant, kind, name = (question.query.get(key, "") for key in ("tenant", "kind", "name"))
    state.disks.delete(_admin(question), tenant, kind, name, int(question.query.get("version", 0)))
    return {}
