"""A data directory's storage without a server, for tests that open one hundreds of times."""

import shutil
from contextlib import closing

from ndwire_server.base.memory import HostMemory
from ndwire_server.base.quotas import Quotas
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.store import JobStore, SubmissionPart
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.names import Names
from ndwire_server.storage.sqlite.database import SqliteDatabase
from ndwire_server.storage.tables import JobOptions

TENANT = "anonymous"
LARGE = 300_000
"""So many bytes get a file."""


class Store(closing):
    def __init__(self, path, recover=False):
        self.database = SqliteDatabase(path, recover)
        self.blobs = Blobs(self.database, HostMemory(1 << 20), None, Quotas())
        self.names = Names(self.database, self.blobs)
        self.job_store = JobStore(self.database, self.blobs)
        self.queue = Queue(self.job_store)
        self.queue.set_concurrency(1)
        super().__init__(self.database)

    def __enter__(self):
        return self

    def put(self, name, value):
        self.names.save(TENANT, name, self.blobs.write(value, TENANT))

    def get(self, name):
        return self.names.find(TENANT, name)[1].read_bytes()

    def submit(self, request_id, inputs=()):
        """A job of one item, which holds these values."""
        job_blobs = {("input", f"0/{n}"): self.blobs.write(x, TENANT) for n, x in enumerate(inputs)}
        part = SubmissionPart(0, 1, self.blobs.write(b"items", TENANT), job_blobs, True)
        return self.job_store.submit(TENANT, request_id, JobOptions(), part)

    def copy(self, target):
        """The directory as a kill would leave it now."""
        return shutil.copytree(self.database.path, target, ignore=lambda *_: ["ndwire-reserve"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
