"""A data directory's storage without a server, for tests that open one hundreds of times."""

import shutil
from contextlib import closing

from ndwire.v1 import function_pb2
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.quotas import Quotas
from ndwire_server.functions.graph_source import GraphSource
from ndwire_server.functions.ports import Ports
from ndwire_server.functions.registry import Draft, Functions
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.store import JobStore, SubmissionPart
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.function_tables import SOURCE
from ndwire_server.storage.names import Names
from ndwire_server.storage.sqlite.database import SqliteDatabase
from ndwire_server.storage.tables import JobOptions

TENANT = "anonymous"
LARGE = 300_000
"""So many bytes get a file."""
BATCH = b"items"


class Store(closing):
    def __init__(self, path, recover=False, limit=None, quotas=None):
        self.database = SqliteDatabase(path, recover)
        self.blobs = Blobs(self.database, HostMemory(1 << 20), limit, quotas or Quotas())
        self.names = Names(self.database, self.blobs)
        self.functions = Functions(self.database, self.blobs)
        self.job_store = JobStore(self.database, self.blobs)
        self.queue = Queue(self.job_store)
        self.queue.set_concurrency(1)
        super().__init__(self.database)

    def __enter__(self):
        return self

    def put(self, name, value, tenant=TENANT):
        self.names.save(tenant, name, self.blobs.write(value, tenant))

    def get(self, name):
        return self.names.find(TENANT, name)[1].read_bytes()

    def publish(self, name, w):
        """Publishes a function that gives `w`, which is bytes or a blob."""
        blob = self.blobs.write(w, TENANT) if isinstance(w, bytes) else w
        message = function_pb2.GraphSource(outputs=["w"])
        source = GraphSource(message, {"w": blob.spec})
        blobs = {SOURCE: self.blobs.write(message.SerializeToString(), TENANT), "w": blob}
        draft = Draft("graph", False, Ports((), tuple(source.outputs)), source, blobs)
        return self.functions.publish(TENANT, name, draft, "").version

    def result(self, name, version=0):
        """What such a function gives."""
        published = self.functions.find(TENANT, name, version)
        assert published.source.outputs[0].name == "w"
        return published.tensors["w"].read_bytes()

    def submit(self, request_id, inputs=(), tenant=TENANT, items=1, priority=0):
        """Submits a job of one batch, which holds `inputs`: bytes or blobs."""
        blobs = [self.blobs.write(x, tenant) if isinstance(x, bytes) else x for x in inputs]
        part = SubmissionPart(
            first=0,
            items=items,
            batch=self.blobs.write(BATCH, tenant) if items else None,
            job_blobs={("input", f"0/{n}"): blob for n, blob in enumerate(blobs)},
            is_last=True,
        )
        return self.job_store.submit(tenant, request_id, JobOptions(priority=priority), part)

    def complete(self, unit, results=b""):
        self.queue.complete(unit, self.blobs.write(results, unit.job.tenant), {}, [])

    def copy(self, target):
        """The directory as a kill would leave it now."""
        # `in-use` would show that it is a copy.
        ignore = shutil.ignore_patterns("ndwire-reserve", "in-use")
        return shutil.copytree(self.database.path, target, ignore=ignore)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
