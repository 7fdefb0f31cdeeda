"""Each tenant's weight and limits, from the operator's file, and the rule where it gives none."""

import logging
import math
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ndwire._units import parse_size
from ndwire.errors import InvalidArgument, quote, unknown
from ndwire_server.base.watched import WatchedFiles

log = logging.getLogger(__name__)

# A tenant with no limit of its own may take this many times what it leaves free. So one takes at
# most three quarters, and however many do so, there is room for the next.
_TAKEN_PER_FREE = 3
_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1000


class Quota(NamedTuple):
    """One tenant's share. A limit that is None is not set."""

    weight: float = 1.0
    """Its share of cores and GPUs, relative to the others that want them."""
    memory: int | None = None
    disk: int | None = None
    sessions: int | None = None
    queue: int | None = None
    """Its calls that are queued or running."""


def _setting(key: str, value: Any) -> float | None:
    if key not in Quota._fields:
        raise InvalidArgument(unknown("setting", key, Quota._fields))
    if key == "weight":
        if type(value) not in (int, float) or not _LEAST_WEIGHT <= value <= _MOST_WEIGHT:
            span = f"{_LEAST_WEIGHT} to {_MOST_WEIGHT}"
            raise InvalidArgument(f"weight must be a number from {span}, not {quote(value)}")
        return float(value)
    if key in ("memory", "disk"):
        return parse_size(str(value), key)
    if type(value) is not int or value < 1:
        raise InvalidArgument(f"{key} must be a whole number of 1 or more, not {quote(value)}")
    return value


def _quota(table: Any, where: str, base: Quota) -> Quota:
    try:
        if not isinstance(table, dict):
            raise InvalidArgument("it must be a table of settings")
        settings: dict[str, Any] = {key: _setting(key, value) for key, value in table.items()}
    except InvalidArgument as cause:
        raise InvalidArgument(f"{where}: {cause}") from None
    return base._replace(**settings)


def _read(path: Path, base: Quota) -> tuple[Quota, dict[str, Quota]]:
    """The default quota, and each named tenant's."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        for key in tables.keys() - {"default", "tenants"}:
            raise InvalidArgument(f"{quote(key)} belongs under [default] or [tenants.NAME]")
        default, named = (
            _quota(tables.get("default", {}), "[default]", base),
            tables.get("tenants", {}),
        )
        if not isinstance(named, dict):
            raise InvalidArgument("each tenant needs a table of its own, as in [tenants.ada]")
        return default, {n: _quota(x, f"tenant {quote(n)}", default) for n, x in named.items()}
    except OSError as cause:
        why = f"it cannot be read: {cause.strerror}"
    except UnicodeDecodeError:
        why = "it is not UTF-8; save it as that"
    except tomllib.TOMLDecodeError as cause:
        why = f'it is not TOML, in which a size has quotes, as in memory = "8GiB": {cause}'
    except InvalidArgument as cause:
        why = str(cause)
    raise InvalidArgument(f"the quota file {str(path)!r}: {why}")


class Quotas:
    """The quotas in force. `memory` is each tenant's limit unless the file gives another."""

    def __init__(self, path: Path | None = None, memory: int | None = None) -> None:
        self.is_shared = False
        """Whether the server is known to have more than one tenant."""
        self._path, self._base = path, Quota(memory=memory)
        self._file = WatchedFiles(*[path] if path else [])
        self._default, self._named = _read(path, self._base) if path else (self._base, {})
        self._tenants: set[str] = set()

    def of(self, tenant: str) -> Quota:
        return self._named.get(tenant, self._default)

    @property
    def tenants(self) -> set[str]:
        """Those that have a token, that have called, or that the file names."""
        return self._tenants | self._named.keys()

    def set_tenants(self, tenants: Iterable[str]) -> None:
        self._tenants = set(tenants)
        self.is_shared = len(self._tenants) > 1

    def warn_of_unknown(self) -> None:
        """Logs each tenant that the file names and `set_tenants` did not, as after a typo."""
        for name in sorted(self._named.keys() - self._tenants):
            log.warning("the quota file names the tenant %s, which has no token", quote(name))

    def add_tenant(self, tenant: str) -> None:
        if tenant not in self._tenants:
            self.set_tenants((*self._tenants, tenant))

    def most(self, limit: int | None, available: float) -> float:
        """Returns how much of a resource a tenant may have, given its own limit for that.

        `available` is what it has already, plus what nobody has.
        """
        if limit is not None:
            return limit
        return available * _TAKEN_PER_FREE / (_TAKEN_PER_FREE + 1) if self.is_shared else math.inf

    def admits(self, limit: int | None, own: int, free: int) -> bool:
        """Whether a tenant that has `own` of something countable may take one more.

        Among several tenants each may have one, since the first may have taken all while alone.
        """
        if not own:
            return free > 0 or self.is_shared
        return free > 0 and own + 1 <= self.most(limit, own + free)

    def refresh(self, even_if_unchanged: bool) -> bool:
        """Reads a changed file, and says if it did. After a faulty one, the last quotas stay."""
        if self._path and (self._file.have_changed() or even_if_unchanged):
            try:
                self._default, self._named = _read(self._path, self._base)
            except InvalidArgument as cause:
                log.error("%s; the last quotas stay in force", cause)
            else:
                log.info("the quota file was read again, and names %d tenants", len(self._named))
                return True
        return False
