"""The server's TLS certificate, which is read again when its files change."""

import hashlib
import logging
import re
import ssl
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from ndwire.errors import InvalidArgument
from ndwire_server.base.watched import WatchedFiles

log = logging.getLogger(__name__)

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
# DER's tags for a certificate's optional version, and for a time with a two-digit year.
_VERSION, _UTC_TIME = 0xA0, 0x17
_EXTENSIONS, _DNS_NAME, _IP_ADDRESS = 0xA3, 0x82, 0x87
# The object identifier 2.5.29.17.
_ALTERNATIVE_NAMES = b"\x55\x1d\x11"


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
    names: tuple[str, ...]
    """The host names and IP addresses that it is good for."""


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


def _signed_fields(der: bytes) -> list[tuple[int, bytes]]:
    return _elements(_elements(_elements(der)[0][1])[0][1])


def _names(der: bytes) -> tuple[str, ...]:
    """A certificate's subject alternative names."""
    extensions = dict(_signed_fields(der)).get(_EXTENSIONS)
    for _, extension in _elements(_elements(extensions)[0][1]) if extensions else ():
        (_, identifier), *_, (_, value) = _elements(extension)
        if identifier == _ALTERNATIVE_NAMES:
            return tuple(
                name.decode(errors="replace") if tag == _DNS_NAME else str(ip_address(name))
                for tag, name in _elements(_elements(value)[0][1])
                if tag in (_DNS_NAME, _IP_ADDRESS)
            )
    return ()


def _expiry(der: bytes) -> datetime:
    """A certificate's `notAfter`, which `ssl` tells only of a peer that it has verified."""
    _serial, _algorithm, _issuer, validity, *_ = (
        x for tag, x in _signed_fields(der) if tag != _VERSION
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
            names=_names(der),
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
