"""The server's TLS certificate, which is read again when its files change."""

import hashlib
import logging
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ndwire.errors import InvalidArgument
from ndwire_server.base.watched import WatchedFiles

log = logging.getLogger(__name__)

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
# DER's tags for a certificate's optional version, and for a time with a two-digit year.
_VERSION, _UTC_TIME = 0xA0, 0x17


class Certificate(NamedTuple):
    """A loaded certificate: in PEM for gRPC, and as contexts for the server's other ports."""

    key: bytes
    chain: bytes
    client_ca: bytes | None
    for_http: ssl.SSLContext
    """It takes a client without a certificate too, since monitoring needs none."""
    for_lanes: ssl.SSLContext
    sha256: bytes
    expires: datetime


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and the contents of each DER element in a row of them."""
    found, at = [], 0
    while at < len(der):
        tag, size, at = der[at], der[at + 1], at + 2
        if size > 0x7F:
            size, at = int.from_bytes(der[at : at + size - 0x80]), at + size - 0x80
        found.append((tag, der[at : at + size]))
        at += size
    return found


def _expiry(der: bytes) -> datetime:
    """A certificate's `notAfter`, which `ssl` tells only of a peer that it has verified."""
    signed = _elements(_elements(der)[0][1])[0][1]
    _serial, _algorithm, _issuer, validity, *_ = (
        x for tag, x in _elements(signed) if tag != _VERSION
    )
    tag, text = _elements(validity)[1]
    century = b"" if tag != _UTC_TIME else b"20" if text < b"50" else b"19"
    return datetime.strptime((century + text)[:14].decode(), "%Y%m%d%H%M%S").replace(tzinfo=UTC)


def _context(cert: Path, key: Path, client_ca: Path | None) -> ssl.SSLContext:
    # gRPC would only log that something is wrong with one of the files.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as cause:
        raise InvalidArgument(
            "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM "
            f"({getattr(cause, 'reason', None) or cause.strerror})"
        ) from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError:
        raise InvalidArgument("--tls-client-ca must hold certificates in PEM") from None
    return context


def _load(cert: Path, key: Path, client_ca: Path | None) -> Certificate:
    for_http, for_lanes = _context(cert, key, client_ca), _context(cert, key, client_ca)
    if client_ca:
        for_http.verify_mode = ssl.CERT_OPTIONAL
    try:
        chain = cert.read_bytes()
        der = ssl.PEM_cert_to_DER_cert(_PEM.findall(chain)[0].decode())
        return Certificate(
            key=key.read_bytes(),
            chain=chain,
            client_ca=client_ca.read_bytes() if client_ca else None,
            for_http=for_http,
            for_lanes=for_lanes,
            sha256=hashlib.sha256(der).digest(),
            expires=_expiry(der),
        )
    except (OSError, IndexError, ValueError):
        raise InvalidArgument("--tls-cert must hold a plain certificate in PEM") from None


class Certificates:
    """Holds the certificate in force, as `current`."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._paths = cert, key, client_ca
        self._files = WatchedFiles(*filter(None, self._paths))
        self.current = _load(*self._paths)

    def refresh(self, even_if_unchanged: bool) -> None:
        """Reads changed files for new connections. If they are faulty, the last ones stay."""
        if self._files.have_changed() or even_if_unchanged:
            try:
                self.current = _load(*self._paths)
            except InvalidArgument as cause:
                log.error("%s; the last certificate stays in force", cause)
            else:
                expires = self.current.expires.isoformat()
                log.info("the certificate was read again, and expires at %s", expires)
