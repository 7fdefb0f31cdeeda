"""`ndwire admin backup` and `ndwire verify`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ndwire.cli.connecting import Connect, with_connection
from ndwire.errors import DataLoss, format_size, printable, quote


def _report(faults: Sequence[str], summary: str) -> None:
    """Prints each fault, and fails if there are any."""
    for fault in faults:
        print(printable(fault))
    if faults:
        raise DataLoss(f"{summary}: {len(faults)} fault{'s' * (len(faults) > 1)}")


@with_connection
def backup(
    connect: Connect,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty folder on this machine.")
    ],
) -> None:
    """Copy a running server's data. `ndwire serve --data-dir DIR` restores it."""
    from ndwire_server.storage.sqlite.verification import check_database

    with connect() as client:
        info = client.admin.backup(folder)
    print(f"backed up {format_size(info.nbytes)} in {info.files} files to {str(folder)!r}")
    faults = [
        f"the {x.kind} {quote(x.name)} of {quote(x.tenant)} is damaged: {x.problem}"
        for x in info.damaged
    ]
    if damage := check_database(folder):
        faults.append(f"{damage}; `ndwire verify` says what that costs")
    _report(faults, "the server's data is damaged, and so is its backup")


def verify(
    folder: Annotated[
        Path, typer.Argument(metavar="DATA_DIR", help="A backup, or a stopped server's data.")
    ],
) -> None:
    """Check a data directory's database and checksums, and change nothing."""
    from ndwire_server.storage.sqlite import verification

    verdict = verification.verify(folder)
    for note in verdict.notes:
        print(f"note: {note}")
    _report(verdict.faults, f"{str(folder)!r} is damaged")
    counts = ", ".join(f"{what}: {count}" for what, count in verdict.counts.items())
    print(f"{str(folder)!r} is sound ({counts})")
