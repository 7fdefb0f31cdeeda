"""The published functions of all tenants: their versions, and who may call them."""

import re
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ndwire._cache import SizedCache
from ndwire.errors import Error, error, quote
from ndwire.ops.spec import invalid
from ndwire_server.functions.activity import ACTIVITY
from ndwire_server.functions.ports import Ports
from ndwire_server.functions.published import Body, Published
from ndwire_server.functions.source import Source
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.database import Database
from ndwire_server.storage.function_tables import NOBODY, Audience, FunctionRow, SharedName

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_CAPACITY = 128 << 20


class Draft(NamedTuple):
    """A checked function whose blobs have been written, and that is yet to be published."""

    kind: str
    batched: bool
    ports: Ports
    source: Source
    blobs: Mapping[str, Blob]


class Listed(NamedTuple):
    """A function's newest version, without its blobs."""

    row: FunctionRow
    versions: tuple[int, ...]
    audience: Audience


class _Head(NamedTuple):
    versions: tuple[int, ...]
    audience: Audience


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise invalid(
            "a function's name must have 1 to 128 letters, digits, dots, hyphens and underscores, "
            f"and start with a letter or a digit: {quote(name)}"
        )


def name_for(tenant: str, owner: str, name: str) -> str:
    """What a tenant calls a function."""
    return name if tenant == owner else SharedName(owner, name).in_full


def split_name(tenant: str, name: str) -> tuple[str, str]:
    """The owner and the owner's name, of what a tenant calls a function."""
    owner, slash, own_name = name.rpartition("/")
    return owner if slash else tenant, own_name


def _unknown(name: str) -> Error:
    return error("NO_SUCH_FUNCTION", f"no function is published as {quote(name)}")


class Functions:
    """Publishes, finds, shares and deletes functions.

    What it remembers is filled and dropped only under the database's lock, so it is never stale
    once a change has returned.
    """

    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs
        self._heads: dict[tuple[str, str], _Head] = {}
        self._bodies = SizedCache[tuple[str, str, int], Body](_CAPACITY)
        # A lookup that overlapped a delete could leave the body cached, and its space in use.
        self._bodies_lock = threading.Lock()

    def find(self, tenant: str, name: str, version: int = 0) -> Published:
        """Finds a version, or for 0 the newest, of "name" or of a shared "owner/name"."""
        key = split_name(tenant, name)
        if found := self._remembered(tenant, name, key, version):
            return found
        with self._database.lock:
            if not (head := self._head(*key)):
                raise _unknown(name)
            if found := self._remembered(tenant, name, key, version):
                return found
            return self._published(head, self._load(*key, version or head.versions[-1]))

    def audience(self, owner: str, name: str, version: int = 0) -> Audience:
        """Who else may call a function. For a version that has been deleted, that is nobody."""
        with self._database.lock:
            head = self._head(owner, name)
        return head.audience if head and version in (0, *head.versions) else NOBODY

    def versions(self, owner: str, name: str) -> tuple[int, ...]:
        with self._database.lock:
            return head.versions if (head := self._head(owner, name)) else ()

    def made_by(self, tenant: str, name: str, request_id: str) -> Published | None:
        """Finds the version that an earlier try of a request published."""
        with self._database.lock:
            version = request_id and self._database.functions.by_request(tenant, name, request_id)
            return self.find(tenant, name, version) if version else None

    def newest_tensors(self, tenant: str, name: str) -> Mapping[str, Blob]:
        """The tensors of the newest version, if there is one, which the next may have too."""
        with self._database.lock:
            return self.find(tenant, name).tensors if self._head(tenant, name) else {}

    def publish(self, tenant: str, name: str, draft: Draft, request_id: str) -> Published:
        """Stores the name's next version durably, and makes it the one that calls get."""
        blobs = {blob.key: blob for blob in draft.blobs.values()}.values()
        row = FunctionRow(
            owner=tenant,
            name=name,
            version=0,
            kind=draft.kind,
            batched=draft.batched,
            published=time.time(),
            request_id=request_id,
            size=sum(blob.spec.nbytes for blob in blobs),
            ports=draft.ports.to_json(),
        )
        with self._database.lock:
            if earlier := self.made_by(tenant, name, request_id):
                return earlier
            with self._database.transaction():
                for blob in blobs:
                    self._blobs.keep(blob, tenant)
                keys = {tensor: blob.key for tensor, blob in draft.blobs.items()}
                row = self._database.functions.insert(row, keys)
            self._remember(Body(row, draft.blobs, draft.source))
            self._heads.pop((tenant, name), None)
            return self.find(tenant, name, row.version)

    def page(self, tenant: str, after: str, count: int) -> list[Listed]:
        """Lists up to `count` functions that the tenant may call, by its names for them."""
        database, listed = self._database, []
        with database.lock:
            own = database.functions.names(tenant, after, count)
            keys = {name: SharedName(tenant, name) for name in own}
            shared = database.shares.page("function", tenant, "", after, count)
            keys |= {each.in_full: each for each in shared}
            for key in map(keys.__getitem__, sorted(keys)[:count]):
                if head := self._head(*key):
                    listed.append(Listed(database.functions.get(*key, head.versions[-1]), *head))
        return listed

    def share(self, tenant: str, name: str, audience: Audience) -> None:
        """Sets who else may call a function, until its last version is deleted."""
        share = partial(self._share, tenant, name, audience)
        # Revoking must work on a full disk, but nothing else may use up the reserve.
        if audience.is_within(self.audience(*split_name(tenant, name))):
            self._database.with_reserve(share)
        else:
            share()

    def delete(self, tenant: str, name: str, version: int = 0) -> list[int]:
        """Deletes a version, or for 0 all, even on a full disk. Returns those that there were."""
        return self._database.with_reserve(partial(self._delete, tenant, name, version))

    def _share(self, tenant: str, name: str, audience: Audience) -> None:
        key = SharedName(*split_name(tenant, name))
        with self._database.transaction():
            if key.owner != tenant or not self._head(*key):
                raise _unknown(name)
            self._database.shares.put("function", key, audience)
            del self._heads[key]

    def _delete(self, tenant: str, name: str, version: int) -> list[int]:
        key = SharedName(*split_name(tenant, name))
        if key.owner != tenant or not (head := self._head(*key)):
            return []
        doomed = [each for each in head.versions if version in (0, each)]
        with self._database.transaction():
            del self._heads[key]
            keys = set[int]()
            for each in doomed:
                with self._bodies_lock:
                    self._bodies.discard((*key, each))
                keys |= self._database.functions.delete(*key, each)
            if len(doomed) == len(head.versions):
                self._database.shares.put("function", key, NOBODY)
                ACTIVITY.forget(key)
            self._blobs.release(keys, tenant)
        return doomed

    def _remembered(
        self, tenant: str, name: str, key: tuple[str, str], version: int
    ) -> Published | None:
        """Answers a lookup from memory, or gives None if that needs the database."""
        if not (head := self._heads.get(key)):
            return None
        if key[0] != tenant and not head.audience.includes(tenant):
            raise _unknown(name)
        if version and version not in head.versions:
            raise error(
                "NO_SUCH_FUNCTION",
                f"the function {quote(name)} has no version {version}, only "
                f"{quote(list(head.versions))}",
            )
        with self._bodies_lock:
            body = self._bodies.get((*key, version or head.versions[-1]))
        return self._published(head, body) if body else None

    def _published(self, head: _Head, body: Body) -> Published:
        row = body.row
        return Published(
            row.owner, row.name, row.version, head.versions, row.batched, head.audience, body
        )

    def _head(self, owner: str, name: str) -> _Head | None:
        key = SharedName(owner, name)
        if key not in self._heads and (versions := self._database.functions.versions(*key)):
            self._heads[key] = _Head(versions, self._database.shares.get("function", key))
        return self._heads.get(key)

    def _load(self, owner: str, name: str, version: int) -> Body:
        row = self._database.functions.get(owner, name, version)
        keys = self._database.functions.blobs(row)
        return self._remember(Body(row, {name: self._blobs.get(key) for name, key in keys.items()}))

    def _remember(self, body: Body) -> Body:
        with self._bodies_lock:
            self._bodies.put(body.row[:3], body, body.size)
        return body
