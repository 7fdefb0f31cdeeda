"""The line of Python that connects to this server, for the dashboard to offer."""

import ipaddress
import json
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from ndwire.wire.address import split_address, unix_path
from ndwire_server.access import Access


class Connection(NamedTuple):
    line: str
    notes: list[str]
    """What its user must know or set first."""


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _is_loopback(host: str) -> bool:
    return ip.is_loopback if (ip := _ip(host)) else host.lower() == "localhost"


def _covers(name: str, host: str) -> bool:
    """Whether a certificate's name is good for a host. A `*` stands for one label."""
    if ip := _ip(host):
        return _ip(name) == ip
    return name.count(".") == host.count(".") and fnmatchcase(host.lower(), name.lower())


def _certified(host: str, names: tuple[str, ...]) -> str:
    """The host if a certificate is good for it, and otherwise its likeliest name."""
    if any(_covers(name, host) for name in names):
        return host
    whole = (name for name in names if "*" not in name)
    return min(whole, key=lambda name: _is_loopback(name) != _is_loopback(host), default=host)


def connection(address: str, access: Access, page_host: str) -> Connection:
    """Describes how to reach the server at `address`, for a viewer who came by `page_host`."""
    certificate = access.certificates and access.certificates.current
    options, notes = "", []
    if path := unix_path(address):
        address, is_near = f"unix:{path}", True
        notes.append("The socket is on the server's own machine.")
    else:
        host, port = split_address(address)
        if (ip := _ip(host)) and ip.is_unspecified:
            host = page_host.strip("[]")
            host = "localhost" if (ip := _ip(host)) and ip.is_unspecified else host
            if _is_loopback(host):
                notes.append("From another machine, use this one's name.")
        elif _is_loopback(host):
            notes.append("It takes clients on its own machine only.")
        host = _certified(host, certificate.names) if certificate else host
        address, is_near = (
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            _is_loopback(host),
        )
    if access.tokens:
        notes.append("Set NDWIRE_TOKEN to your token.")
    if certificate:
        options = ", tls=True"
        notes.append("Set NDWIRE_TLS_CA unless its certificate is publicly trusted.")
        if certificate.client_ca:
            notes.append("Set NDWIRE_TLS_CLIENT_CERT and NDWIRE_TLS_CLIENT_KEY to your files.")
    elif access.tokens and not is_near:
        options = ", insecure=True"
        notes.append("It has no TLS, so others on the network could read the token.")
    literal = json.dumps(address, ensure_ascii=False)
    return Connection(f"import ndwire; client = ndwire.connect({literal}{options})", notes)
