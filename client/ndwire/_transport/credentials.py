"""How a client proves who it is, and checks its server."""

import ipaddress
import os
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import grpc

from ndwire.errors import InvalidArgument, quote
from ndwire.wire.address import TOKEN, split_address, unix_path

File: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class TLS:
    """The paths of the PEM files for `connect(tls=...)`."""

    ca: File | None = None
    """The authority that signed the server's certificate. It defaults to `NDWIRE_TLS_CA`.

    With neither, the certificate must be publicly trusted.
    """
    cert: File | None = None
    """The client's certificate, for mutual TLS. It defaults to `NDWIRE_TLS_CLIENT_CERT`."""
    key: File | None = None
    """That certificate's private key. It defaults to `NDWIRE_TLS_CLIENT_KEY`."""


def is_loopback(address: str) -> bool:
    """Returns whether traffic to the address stays on this machine."""
    if unix_path(address):
        return True
    host = split_address(address)[0]
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


@dataclass(frozen=True)
class Credentials:
    """A client's token, as gRPC metadata, and its loaded TLS settings."""

    metadata: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    channel: grpc.ChannelCredentials | None = None
    files: TLS | None = None
    """The files that `channel` was read from. A pickle has these paths, and not the key."""
    context: ssl.SSLContext | None = None
    """The same settings for Python's `ssl`, which lanes use."""

    def for_lanes(self) -> ssl.SSLContext:
        """Returns the TLS context for a lane, which presents the client's certificate.

        It does not verify the server. `dial` does, against a digest that came through gRPC.
        """
        return self.context or _unchecking_context()

    def __reduce__(self) -> tuple[object, ...]:
        return _load, (self.metadata, self.files)


def _load(metadata: tuple[tuple[str, str], ...], files: TLS | None) -> Credentials:
    if not files:
        return Credentials(metadata)
    context = _unchecking_context()
    return Credentials(
        metadata=metadata, channel=_channel(files, context), files=files, context=context
    )


def _unchecking_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _absolute(path: File | None) -> Path | None:
    return Path(path).expanduser().absolute() if path else None


def _channel(tls: TLS, context: ssl.SSLContext) -> grpc.ChannelCredentials:
    """Reads the TLS files, loads them into `context`, and returns them as gRPC credentials."""
    if bool(tls.cert) != bool(tls.key):
        raise InvalidArgument("TLS needs both cert and key, or neither")
    ca, key, cert = map(_absolute, (tls.ca, tls.key, tls.cert))
    # `ssl` checks the files first, since gRPC would only log that one is unusable.
    what = f"the CA {quote(str(ca))}"
    try:
        if ca:
            context.load_verify_locations(ca)
        what = f"the certificate {quote(str(cert))} and its key"
        if cert and key:
            context.load_cert_chain(cert, key, password="")
    except OSError as cause:
        why = (
            "PEM is needed, with no password" if isinstance(cause, ssl.SSLError) else cause.strerror
        )
        raise InvalidArgument(f"{what} cannot be used: {why}") from None
    return grpc.ssl_channel_credentials(*(p.read_bytes() if p else None for p in (ca, key, cert)))


def credentials(
    address: str, token: str | None = None, tls: bool | TLS | None = None, insecure: bool = False
) -> Credentials:
    """Builds credentials from `connect`'s arguments. The environment supplies any that is None.

    It refuses to send a token unencrypted beyond this machine, unless `insecure` is set.
    """
    if not isinstance(tls, bool | TLS | None):
        raise InvalidArgument(f"tls must be True, False or an ndwire.TLS, not {quote(tls)}")
    files = None
    if tls is not False:
        given, env = tls if isinstance(tls, TLS) else TLS(), os.environ.get
        files = TLS(
            ca=_absolute(given.ca or env("NDWIRE_TLS_CA")),
            cert=_absolute(given.cert or env("NDWIRE_TLS_CLIENT_CERT")),
            key=_absolute(given.key or env("NDWIRE_TLS_CLIENT_KEY")),
        )
        files = files if tls or files != TLS() else None
    token = os.environ.get("NDWIRE_TOKEN", "") if token is None else token
    if not isinstance(token, str) or not TOKEN.fullmatch(token.strip() or "-"):
        raise InvalidArgument("a token is printable ASCII text, with no space or colon")
    if not token.strip():
        return _load((), files)
    if not (files or insecure or is_loopback(address)):
        raise InvalidArgument(
            f"the token would travel to {address} unencrypted; use TLS, or if the network is "
            "trusted pass insecure=True, or --insecure to the command"
        )
    return _load((("authorization", f"Bearer {token.strip()}"),), files)
