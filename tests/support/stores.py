"""A data directory's storage without a server, for tests that open one hundreds of times."""

import shutil
from contextlib import closing

from ndwire_server.base.memory import HostMemory
from ndwire_server.jobs.ledger import Ledger, Part
from ndwire_server.jobs.queue import Queue
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.directory import Directory
from ndwire_server.storage.names import Names

OWNER = "anonymous"
LARGE = 300_000
"""So many bytes get a file."""


class Store(closing):
    def __init__(self, path, recover=False):
        self.directory = Directory(path, recover)
        self.blobs = Blobs(self.directory, HostMemory(1 << 20), None)
        self.names = Names(self.directory, self.blobs)
        self.ledger = Ledger(self.directory, self.blobs)
        self.queue = Queue(self.ledger)
        self.queue.set_concurrency(1)
        super().__init__(self.directory)

    def __enter__(self):
        return self

    def put(self, name, value):
        self.names.save(OWNER, name, self.blobs.write(value))

    def get(self, name):
        return self.names.find(OWNER, name)[1].read_bytes()

    def submit(self, request_id, inputs=()):
        """A job of one item, which holds these values."""
        holdings = {("input", f"0/{n}"): self.blobs.write(x) for n, x in enumerate(inputs)}
        part = Part(0, 1, self.blobs.write(b"items"), holdings, True)
        return self.ledger.submit(OWNER, request_id, ("", 0, ""), part)

    def copy(self, target):
        """The directory as a kill would leave it now."""
        return shutil.copytree(self.directory.path, target, ignore=lambda *_: ["ndwire-reserve"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
