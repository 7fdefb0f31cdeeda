"""Who a caller is: by a token from the operator's file, by a certificate, or nobody at all."""

import hashlib
import hmac
import ipaddress
import logging
import re
import socket
import ssl
import sys
from pathlib import Path
from typing import NamedTuple

from ndwire.errors import InvalidArgument, Unavailable, error
from ndwire.wire.address import TOKEN, split_address
from ndwire_server.settings import Settings

log = logging.getLogger(__name__)

REUSES_ADDRESSES = sys.platform != "win32"
"""On Windows, SO_REUSEADDR would let a socket bind a port that another is listening on."""


class Caller(NamedTuple):
    name: str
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
        name, token, *role = [*map(str.strip, line.split(":")), ""]
        if not (name and token and name.isprintable()) or role[1:] not in ([], [""]):
            faults.append(f"line {number} is neither name:token nor name:token:admin")
        elif role and role[0].lower() not in ("", "admin"):
            faults.append(f"line {number} may only have admin after its token, which has no colon")
        elif not TOKEN.fullmatch(token) or token[0] == token[-1] in "\"'":
            faults.append(f"line {number}'s token must be printable ASCII, with no space or quotes")
        else:
            caller = Caller(name, bool(role and role[0]))
            if callers.setdefault(_digest(token), caller) != caller:
                faults.append(f"line {number} has the token of an earlier line")
                shared.add(_digest(token))
    return {digest: each for digest, each in callers.items() if digest not in shared}, faults


class Tokens:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._label = f"the token file {str(path)!r}"
        self._seen = self._loaded = self._stamp()
        self._callers, faults = _parse(self._read())
        if faults or not self._callers:
            raise InvalidArgument(f"{self._label}: {faults[0] if faults else 'it has no token'}")

    def _stamp(self) -> object:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> str:
        try:
            return self._path.read_text("utf-8-sig")
        except OSError as cause:
            raise InvalidArgument(f"{self._label} cannot be read: {cause.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidArgument(f"{self._label} is not UTF-8; save it as that") from None

    def refresh(self) -> bool:
        """Reads a changed file once it has stopped changing. Says whether a token lost its rights.

        A faulty line is skipped, so that a slip in one line cannot keep a revoked token alive.
        """
        before, self._seen = self._seen, self._stamp()
        if self._seen != before or self._seen == self._loaded:
            return False
        self._loaded = self._seen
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


class Certificates(NamedTuple):
    """PEM, as gRPC takes it, and the same for the HTTP port."""

    key: bytes
    chain: bytes
    client_ca: bytes | None
    context: ssl.SSLContext


def _certificates(settings: Settings) -> Certificates | None:
    cert, key, ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or ca or settings.http_tls):
        return None
    if not (cert and key):
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    # gRPC would only log that something is wrong with one of them.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as cause:
        raise InvalidArgument(
            "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM "
            f"({getattr(cause, 'reason', None) or cause.strerror})"
        ) from None
    try:
        if ca:
            context.load_verify_locations(ca)
    except OSError:
        raise InvalidArgument("--tls-client-ca must hold certificates in PEM") from None
    return Certificates(
        key.read_bytes(), cert.read_bytes(), ca.read_bytes() if ca else None, context
    )


class Access:
    def __init__(self, settings: Settings) -> None:
        self.tokens = Tokens(settings.tokens) if settings.tokens else None
        self.certificates = _certificates(settings)
        self.is_open = not (self.tokens or settings.tls_client_ca)
        self._insecure = settings.insecure

    def check_address(self, address: str, flag: str) -> None:
        """Says why the server cannot listen there. gRPC would only log it, at length."""
        host, port = split_address(address)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            is_near = all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)
            if self.is_open and not is_near and not self._insecure:
                raise InvalidArgument(
                    f"{flag} {address} is not loopback, and anyone who reaches it could use this "
                    "server; pass --tokens or --tls-client-ca, or --insecure if the network is "
                    "trusted"
                )
            with socket.socket(found[0][0]) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, REUSES_ADDRESSES)
                probe.bind(found[0][4])
        except (OSError, UnicodeError) as cause:
            why = getattr(cause, "strerror", None) or cause
            raise Unavailable(f"cannot listen on {address}: {why}; choose another {flag}") from None
