"""Who a caller is: by a token from the operator's file, by a certificate, or nobody at all."""

import errno
import hashlib
import hmac
import ipaddress
import logging
import re
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from ndwire.errors import InvalidArgument, Unavailable, error
from ndwire.wire.address import TOKEN, split_address, unix_path
from ndwire_server.base.quotas import Quotas
from ndwire_server.base.settings import Settings
from ndwire_server.base.watched import WatchedFiles
from ndwire_server.certificates import Certificates

log = logging.getLogger(__name__)

REUSES_ADDRESSES = sys.platform != "win32"
"""On Windows, SO_REUSEADDR would let a socket bind a port that another is listening on."""


class Caller(NamedTuple):
    """The tenant that a token or certificate stands for, and its role."""

    tenant: str
    is_admin: bool = False


ANONYMOUS = Caller("anonymous", is_admin=True)
"""Everybody, on a server with neither tokens nor mutual TLS."""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _parse(text: str) -> tuple[dict[bytes, Caller], list[str]]:
    """The callers by their tokens' digests, and the faults, which never quote a line."""
    callers: dict[bytes, Caller] = {}
    faults, shared = [], set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := re.sub(r"(^|\s)#.*", "", line).strip()):
            continue
        tenant, token, *role = [*map(str.strip, line.split(":")), ""]
        if not (tenant and token and tenant.isprintable()) or role[1:] not in ([], [""]):
            faults.append(f"line {number} is neither name:token nor name:token:admin")
        elif role and role[0].lower() not in ("", "admin"):
            faults.append(f"line {number} may only have admin after its token, which has no colon")
        elif not TOKEN.fullmatch(token) or token[0] == token[-1] in "\"'":
            faults.append(f"line {number}'s token must be printable ASCII, with no space or quotes")
        else:
            caller = Caller(tenant, bool(role and role[0]))
            if callers.setdefault(_digest(token), caller) != caller:
                faults.append(f"line {number} has the token of an earlier line")
                shared.add(_digest(token))
    return {digest: each for digest, each in callers.items() if digest not in shared}, faults


class Tokens:
    """The token file, which is read again when it changes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._label = f"the token file {str(path)!r}"
        self._file = WatchedFiles(path)
        self._callers, faults = _parse(self._read())
        if faults or not self._callers:
            raise InvalidArgument(f"{self._label}: {faults[0] if faults else 'it has no token'}")

    @property
    def tenants(self) -> set[str]:
        return {caller.tenant for caller in self._callers.values()}

    def _read(self) -> str:
        try:
            return self._path.read_text("utf-8-sig")
        except OSError as cause:
            raise InvalidArgument(f"{self._label} cannot be read: {cause.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidArgument(f"{self._label} is not UTF-8; save it as that") from None

    def refresh(self, even_if_unchanged: bool) -> bool:
        """Reads a changed file once it has stopped changing. Says whether a token lost its rights.

        A faulty line is skipped, so that a slip in one line cannot keep a revoked token alive.
        """
        if not (self._file.have_changed() or even_if_unchanged):
            return False
        try:
            callers, faults = _parse(self._read())
        except InvalidArgument as cause:
            log.error("%s; its last tokens stay in force", cause)
            return False
        for fault in faults:
            log.error("%s: %s; it is skipped", self._label, fault)
        old, self._callers = self._callers, callers
        log.info("%s was read again, and has %d tokens", self._label, len(callers))
        return not old.items() <= callers.items()

    def identify(self, authorization: str) -> Caller:
        """Returns the caller whose bearer token is in an `authorization` header, or raises."""
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise error(
                "NO_TOKEN",
                "this server needs a token, as `authorization: Bearer TOKEN`; "
                "in the SDK, pass token= or set NDWIRE_TOKEN",
            )
        # Digests have one length, and each is compared, so the time says nothing of any token.
        given, found = _digest(token.strip()), None
        for digest, caller in self._callers.items():
            if hmac.compare_digest(digest, given):
                found = caller
        if found is None:
            raise error("BAD_TOKEN", "the server does not know this token")
        return found


def _certificates(settings: Settings) -> Certificates | None:
    cert, key, ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or ca or settings.http_tls):
        return None
    if not (cert and key):
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    return Certificates(cert, key, ca)


def _check_socket_file(path: Path) -> None:
    """Raises `OSError` unless a Unix socket can be bound at the path.

    gRPC would remove whatever socket is there, even that of a server that is running.
    """
    if sys.platform == "win32":
        raise OSError("Windows is not supported")
    if path.exists() and not path.is_socket():
        raise OSError("a file that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if path.exists() and probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError("another program is listening there")
        path.unlink(missing_ok=True)
        probe.bind(str(path))
        path.unlink()


class Access:
    """Who may call the server, and on what terms: its tokens, its certificate and its quotas."""

    def __init__(self, settings: Settings) -> None:
        self.tokens = Tokens(settings.tokens) if settings.tokens else None
        self.certificates = _certificates(settings)
        self.is_open = not (self.tokens or settings.tls_client_ca)
        self._insecure = settings.insecure
        self.quotas = Quotas(settings.quotas, settings.memory_limit_per_name)
        if self.tokens:
            self.quotas.set_tenants(self.tokens.tenants)
            self.quotas.warn_of_unknown()
        for mount in settings.mounts:
            if mount.tenants and self.is_open:
                raise InvalidArgument("--mount-tenants needs --tokens or --tls-client-ca")
            for name in set(mount.tenants or ()) - self.tokens.tenants if self.tokens else ():
                log.warning("--mount-tenants names the tenant %r, which has no token", name)

    def refresh(self, even_if_unchanged: bool) -> bool:
        """Reads the files that have changed. Returns whether any token has lost its rights."""
        has_new_quotas = self.quotas.refresh(even_if_unchanged)
        if self.certificates:
            self.certificates.refresh(even_if_unchanged)
        if not self.tokens:
            return False
        has_revoked = self.tokens.refresh(even_if_unchanged)
        self.quotas.set_tenants(self.tokens.tenants)
        if has_new_quotas:
            self.quotas.warn_of_unknown()
        return has_revoked

    def check_address(self, address: str, flag: str) -> None:
        """Raises, with the reason, if the server cannot or must not listen at an address.

        gRPC would only log the reason, at length.
        """
        try:
            if flag == "--listen" and (path := unix_path(address)):
                _check_socket_file(path)
            else:
                self._check_port(address, flag)
        except (OSError, UnicodeError) as cause:
            why = getattr(cause, "strerror", None) or cause
            raise Unavailable(f"cannot listen on {address}: {why}; choose another {flag}") from None

    def _check_port(self, address: str, flag: str) -> None:
        found = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        is_loopback = all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)
        if self.is_open and not is_loopback and not self._insecure:
            raise InvalidArgument(
                f"{flag} {address} is not loopback, and anyone who reaches it could use this "
                "server; pass --tokens or --tls-client-ca, or --insecure if the network is trusted"
            )
        with socket.socket(found[0][0]) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, REUSES_ADDRESSES)
            probe.bind(found[0][4])
