"""`ndwire ops` and `ndwire status`."""

import dataclasses
import json
from datetime import timedelta
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.options import AsJson
from ndwire.errors import format_size
from ndwire.ops import CATALOGUE, find_op
from ndwire.ops.reference import reference


def _console(width: int | None = None) -> Console:
    return Console(width=width, markup=False, highlight=False, emoji=False)


def ops(
    name: Annotated[str | None, typer.Argument(metavar="[OP]", help="An op to explain.")] = None,
) -> None:
    """List the ops, or print one op's contract. It needs no server."""
    if name is not None:
        # It would add a tenth of a second to every command.
        from rich.markdown import Markdown

        _console().print(Markdown(reference(find_op(name))))
        return
    for op in CATALOGUE.values():
        print(f"{op.signature}\n    {op.summary}")


@with_connection
def status(connect: Connect, as_json: AsJson = False) -> None:
    """Show a server's version, workers and memory."""
    with connect() as client:
        info = client.info()
    if as_json:
        print(json.dumps(dataclasses.asdict(info), indent=2))
        return
    libraries = ", ".join(f"{name} {version}" for name, version in info.libraries.items())
    print(f"ndwire {info.version} at {client.address} ({libraries})")
    uptime, stored = timedelta(seconds=int(info.uptime_seconds)), format_size(info.disk_used_bytes)
    state = f", degraded: {', '.join(info.problems)}" if info.problems else ""
    print(f"up {uptime}, sessions open: {info.sessions}, stored: {stored}{state}")
    columns = ("worker", "device", "hardware", "state", "memory", "active", "done", "fell back")
    table = Table(*columns, box=None, pad_edge=False)
    for worker in info.workers:
        used, limit = map(format_size, (worker.memory_used_bytes, worker.memory_limit_bytes))
        cached = worker.memory_cached_bytes
        table.add_row(
            worker.name,
            worker.device,
            worker.description,
            "failed" if worker.fault else "ready",
            f"{used} of {limit}" + (f", and {format_size(cached)} cached" if cached else ""),
            *map(str, (worker.active, worker.completed, worker.cpu_fallbacks)),
        )
    # Folded cells would make addresses hard to copy.
    _console(width=200).print(table, crop=False)
    for worker in info.workers:
        if worker.fault:
            print(f"{worker.name} has failed: {worker.fault}")
    for cause, problem in info.problems.items():
        if cause != "worker_failed":
            print(problem)
