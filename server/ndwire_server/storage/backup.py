"""Copies a data directory as it was at one moment, while the server goes on changing it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from ndwire.errors import DataLoss
from ndwire_server.storage.blob import Blob
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.database import Database
from ndwire_server.storage.tables import Referrer

Write = Callable[[bytes | memoryview], object]


class Receiver(Protocol):
    """Where a backup goes."""

    def file(self, path: str) -> AbstractContextManager[Write]:
        """Starts a file, whose bytes a `with` block writes."""

    def damage(self, referrer: Referrer, problem: str) -> None:
        """Reports something that is in the backup, but not whole."""


def back_up(database: Database, blobs: Blobs, receiver: Receiver) -> None:
    """Sends the database, and then each blob that it refers to. It writes no file of its own."""
    with ExitStack() as holding:
        with ExitStack() as reading:
            with database.lock:
                files = reading.enter_context(database.snapshot())
                hold = holding.enter_context(blobs.hold_stored())
            for path, pieces in files.items():
                with receiver.file(path) as write:
                    for piece in pieces:
                        write(piece)
        for key in database.blobs.keys_with_data():
            _copy(database, blobs, key, receiver)
        for key in list(hold):
            _copy(database, blobs, key, receiver, is_in_store=True)
            with database.lock:
                del hold[key]


def _copy(
    database: Database, blobs: Blobs, key: int, receiver: Receiver, is_in_store: bool = False
) -> None:
    """Checks a blob, and sends as much as can be read of one that the database does not hold."""
    blob: Blob | None = None
    try:
        blob = blobs.get(key)
    except DataLoss as failure:
        problem: str | None = str(failure)
    else:
        if is_in_store:
            with receiver.file(database.blob_store.name(key)) as write:
                problem = blob.find_damage(lambda piece: write(piece.data))
        else:
            problem = blob.find_damage()
    if problem:
        referrers = database.blobs.referrers(key)
        if blob and blob.removal:
            referrers = [Referrer("blob", f"{key:016x}", blob.charged_to)]
        for referrer in referrers:
            receiver.damage(referrer, problem)
