"""The options by which each client command finds its server and says who it is."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

import ndwire
from ndwire.cli.options import file_option, option
from ndwire.wire.address import DEFAULT_ADDRESS

Connect: TypeAlias = Callable[[], ndwire.Client]


def _connect(
    *,
    address: Annotated[
        str, option("ADDRESS", "HOST:PORT", "The server, or unix:PATH.")
    ] = DEFAULT_ADDRESS,
    token: Annotated[
        str | None, option("TOKEN", "TOKEN", "Prefer the variable, which `ps` does not show.")
    ] = None,
    tls: Annotated[
        bool, typer.Option("--tls", help="Use TLS, with the public authorities.")
    ] = False,
    tls_ca: Annotated[Path | None, file_option("TLS_CA", "Use TLS, with this authority.")] = None,
    tls_client_cert: Annotated[
        Path | None, file_option("TLS_CLIENT_CERT", "A certificate, for mutual TLS.")
    ] = None,
    tls_client_key: Annotated[Path | None, file_option("TLS_CLIENT_KEY", "Its key.")] = None,
    # It has no variable, since NDWIRE_INSECURE opens a server to everybody.
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Send the token even without TLS.")
    ] = False,
) -> ndwire.Client:
    """Connects to the server. Its parameters are the options that `with_connection` adds."""
    files = ndwire.TLS(ca=tls_ca, cert=tls_client_cert, key=tls_client_key)
    uses_tls = tls or files != ndwire.TLS()
    return ndwire.connect(address, token=token, tls=uses_tls and files, insecure=insecure)


def with_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection options to a command, and passes it a `connect` that uses them."""
    shared = inspect.signature(_connect).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "connect"]

    @wraps(command)
    def run(**arguments: Any) -> None:
        connect = partial(_connect, **{name: arguments.pop(name) for name in shared})
        command(connect=connect, **arguments)

    parameters = [*own, *shared.values()]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
