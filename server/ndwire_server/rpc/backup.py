"""Sends a backup as a stream of `BackupResponse` messages, and logs it."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from ndwire.errors import error, quote
from ndwire.v1.backup_pb2 import BackupDamage, BackupResponse
from ndwire.wire.chunks import chunk_message
from ndwire_server.rpc.context import RpcContext
from ndwire_server.storage.backup import Write, back_up
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.database import Database
from ndwire_server.storage.tables import Referrer

log = logging.getLogger(__name__)


class _Stream:
    def __init__(self, rpc: RpcContext) -> None:
        self._rpc = rpc
        self.files = self.size = self.damaged = self._crc = 0

    def send(self, message: BackupResponse) -> None:
        self._rpc.respond(message.SerializeToString())

    @contextmanager
    def file(self, path: str) -> Iterator[Write]:
        self.send(BackupResponse(path=path))
        self._crc = 0
        yield self._write
        self.send(BackupResponse(crc32=self._crc))
        self.files += 1

    def _write(self, piece: bytes | memoryview) -> None:
        if self._rpc.cancelled.is_set():
            raise error("CANCELLED", "the backup was cancelled")
        self._rpc.respond(chunk_message(piece))
        self._crc = zlib.crc32(piece, self._crc)
        self.size += len(piece)

    def damage(self, referrer: Referrer, problem: str) -> None:
        kind, name, tenant = referrer
        log.error("the %s %s of %s is damaged: %s", kind, quote(name), quote(tenant), problem)
        self.send(BackupResponse(damage=BackupDamage(**referrer._asdict(), problem=problem)))
        self.damaged += 1


def send_backup(database: Database, blobs: Blobs, rpc: RpcContext) -> None:
    rpc.refuse_if_draining()
    log.info("an admin began a backup", extra={"fields": {"name": rpc.tenant}})
    stream, outcome = _Stream(rpc), "an admin's backup did not finish"
    try:
        back_up(database, blobs, stream)
        stream.send(BackupResponse(files=stream.files))
        outcome = "an admin took a backup"
    finally:
        counts = {"files": stream.files, "bytes": stream.size, "damaged": stream.damaged}
        log.info(outcome, extra={"fields": {"name": rpc.tenant, **counts}})
