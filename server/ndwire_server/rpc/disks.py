"""Lists and deletes what fills any tenant's disk, for an admin's RPCs and for the dashboard."""

import base64
import heapq
import json
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ndwire.errors import error, quote, unknown
from ndwire.ops.spec import invalid
from ndwire_server.base.tensor import Tensor
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.store import JobStore
from ndwire_server.rpc.functions import FunctionService
from ndwire_server.rpc.operands import Resources
from ndwire_server.rpc.store import StoreService
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.disk_items import OTHER, DiskItem
from ndwire_server.storage.tables import Holder

log = logging.getLogger(__name__)

_KINDS = ("tensor", "function", "job", "session")

_Rank = tuple[int, str, str, int]


class DiskPage(NamedTuple):
    used: int
    """What counts against the tenant's quota, which is the sum of all pages' sizes."""
    items: list[DiskItem]
    later_items: int
    later_size: int
    next_token: str


def _rank(item: DiskItem) -> _Rank:
    return -item.size, item.holder.kind, item.holder.name, item.holder.version


def _write_token(rank: _Rank) -> str:
    return base64.urlsafe_b64encode(json.dumps(rank).encode()).decode()


def _read_token(token: str) -> _Rank:
    try:
        match json.loads(base64.urlsafe_b64decode(token)):
            case [int(size), str(kind), str(name), int(version)]:
                return size, kind, name, version
    except (ValueError, RecursionError):
        pass
    raise invalid(f"the page token is not one that a list gave: {quote(token)}")


class Disks:
    """Its caller must have checked that `admin` is one. That name only goes to the log."""

    def __init__(
        self,
        resources: Resources,
        store: StoreService,
        functions: FunctionService,
        job_store: JobStore,
        queue: Queue,
    ) -> None:
        self._resources = resources
        self._store = store
        self._functions = functions
        self._job_store = job_store
        self._queue = queue

    def page(self, admin: str, tenant: str, token: str, count: int) -> DiskPage:
        """Lists the `count` largest items that come after a token's."""
        check_text("a tenant's name", tenant)
        after = _read_token(token) if token else None
        used, items = self._resources.blobs.itemise(tenant, self._held_by_sessions())
        items = [each for each in items if not after or _rank(each) > after]
        shown = heapq.nsmallest(count, items, key=_rank)
        log.info("an admin listed a tenant's disk", extra={"fields": {"name": admin, "of": tenant}})
        return DiskPage(
            used=used,
            items=shown,
            later_items=len(items) - len(shown),
            later_size=sum(each.size for each in items) - sum(each.size for each in shown),
            next_token=_write_token(_rank(shown[-1])) if len(items) > count else "",
        )

    def check(self, tenant: str, kind: str, name: str, version: int) -> None:
        """Raises what `delete` would if there is no such item, and deletes nothing."""
        self._find(tenant, kind, name, version)

    def delete(self, admin: str, tenant: str, kind: str, name: str, version: int) -> None:
        """Deletes an item as its owner would. For a function, a version of 0 means all."""
        self._find(tenant, kind, name, version)()
        self._queue.retry_now()
        fields = {"name": admin, "of": tenant, kind: name, "version": version or ""}
        log.info("an admin deleted a %s", kind, extra={"fields": fields})

    def _find(self, tenant: str, kind: str, name: str, version: int) -> Callable[[], object]:
        """Returns what deletes an item."""
        resources = self._resources
        if kind == OTHER.kind:
            raise invalid("those bytes belong to work under way, and are freed when it ends")
        if kind not in _KINDS:
            raise invalid(unknown("kind", kind, _KINDS))
        if version and kind != "function":
            raise invalid(f"a {kind} has no versions")
        check_text("a tenant's name", tenant)
        check_text(f"a {kind}'s name", name)
        missing = f"the tenant {quote(tenant)} has no {kind} {quote(name)}"
        if kind == "tensor":
            if not resources.names.owns(tenant, name):
                raise error("NO_SUCH_TENSOR", missing)
            return partial(self._store.delete, tenant, name)
        if kind == "function":
            if not (versions := resources.functions.versions(tenant, name)):
                raise error("NO_SUCH_FUNCTION", missing)
            if version and version not in versions:
                raise error("NO_SUCH_FUNCTION", f"{missing} of version {version}")
            return partial(self._functions.delete, tenant, name, version)
        if kind == "job":
            return partial(self._job_store.delete, tenant, self._job_store.get(tenant, name).id)
        # It may be a reader's, which holds an old value of what the tenant shares.
        _, items = resources.blobs.itemise(tenant, self._held_by_sessions())
        if all((each.holder.kind, each.holder.name) != (kind, name) for each in items):
            raise error("SESSION_LOST", f"{missing} that holds any of its disk")
        return partial(resources.sessions.end, name)

    def _held_by_sessions(self) -> dict[Holder, set[Blob]]:
        held = {}
        for session in self._resources.sessions.all():
            values = session.values()
            blobs = self._resources.scheduler.blobs_kept_by(
                [each for each in values if isinstance(each, Tensor)]
            )
            holder = Holder("session", session.id, label=session.tenant, time=session.opened)
            held[holder] = blobs | {each for each in values if isinstance(each, Blob)}
        return held
