"""What the operator says about mounts, from the flags of `ndwire serve` and `ndwire worker`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ndwire.errors import InvalidArgument, quote, unknown

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class MountSetting(NamedTuple):
    """One mount. It is plain data, which goes to a cluster's worker processes as JSON."""

    name: str
    target: str
    """A folder's path, or an `s3://` URL."""
    writable: bool = False
    tenants: Sequence[str] | None = None
    """Those who may use it. None is everyone."""

    @property
    def label(self) -> str:
        """Its name in the metrics. Those need no token, so a limited mount has none there."""
        return self.name if self.tenants is None else ""

    @property
    def flag(self) -> str:
        return f"--mount{'-rw' if self.writable else ''} {self.name}"


def parse_mounts(
    read_only: Sequence[str] | None,
    writable: Sequence[str] | None,
    tenants: Sequence[str] | None = None,
) -> tuple[MountSetting, ...]:
    """Parses the values of `--mount`, `--mount-rw` and `--mount-tenants`."""
    mounts: dict[str, MountSetting] = {}
    for flag, texts in (("--mount", read_only), ("--mount-rw", writable)):
        for text in texts or ():
            name, target = _split(flag, text, "PATH_OR_URL")
            if name in mounts:
                raise InvalidArgument(f"{flag}: there are two mounts named {quote(name)}")
            mounts[name] = MountSetting(name, target, flag == "--mount-rw")
    for text in tenants or ():
        name, listed = _split("--mount-tenants", text, "TENANT,TENANT")
        if name not in mounts:
            raise InvalidArgument(f"--mount-tenants: {unknown('mount', name, mounts)}")
        if not all(names := [each.strip() for each in listed.split(",")]):
            raise InvalidArgument(f"--mount-tenants: a tenant's name is empty in {quote(text)}")
        mounts[name] = mounts[name]._replace(tenants=(*(mounts[name].tenants or ()), *names))
    return tuple(mounts.values())


def _split(flag: str, text: str, what: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not value:
        raise InvalidArgument(f"{flag} takes NAME={what}, not {quote(text)}")
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{flag}: a mount's name is up to 64 letters, digits, _, . and -, and starts with "
            f"neither of the last two, unlike {quote(name)}"
        )
    return name, value
