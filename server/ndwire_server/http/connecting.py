"""The line of Python that connects to this server, for the dashboard to offer."""

import ipaddress
import json
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from ndwire.wire.address import split_address, unix_path
from ndwire_server.certificates import Certificates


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


def connection(
    address: str, page_host: str, takes_tokens: bool, certificates: Certificates | None
) -> Connection:
    """Describes how to reach the server at `address`, for a viewer who came by `page_host`."""
    certificate = certificates.current if certificates else None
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
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        is_near = _is_loopback(host)
    if takes_tokens:
        notes.append("Set NDWIRE_TOKEN to your token.")
    if certificate:
        options = ", tls=True"
        notes.append("Set NDWIRE_TLS_CA unless its certificate is publicly trusted.")
        if certificate.client_ca:
            notes.append("Set NDWIRE_TLS_CLIENT_CERT and NDWIRE_TLS_CLIENT_KEY to your files.")
    elif takes_tokens and not is_near:
        options = ", insecure=True"
        notes.append("It has no TLS, so others on the network could read the token.")
    literal = json.dumps(address, ensure_ascii=False)
    return Connection(f"import ndwire; client = ndwire.connect({literal}{options})", notes)
