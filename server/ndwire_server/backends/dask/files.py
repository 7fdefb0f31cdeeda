"""How a worker reads a job's files for itself, and leaves to the server those that it cannot.

Only the server's own reading can fail an item, since a worker's mount may hold other files.
"""

from ndwire._formats.paths import without_inode
from ndwire.errors import Error, error
from ndwire_server.base.machine import host_id
from ndwire_server.base.memory import HostMemory
from ndwire_server.scheduler.reading import FileReader
from ndwire_server.storage.file_input import Extent
from ndwire_server.storage.mounts.headers import current_version
from ndwire_server.storage.mounts.mounts import Mounts

UNREAD = "MOUNT_FAILED"
"""The reason of an outcome whose items the worker did not read. No item can fail with it."""


class WorkerReader(FileReader):
    """Reads from a worker's mounts the files that a server on the host `server_host` listed."""

    def __init__(self, mounts: Mounts, memory: HostMemory, cores: int, server_host: str) -> None:
        super().__init__(mounts, memory, cores)
        self._is_elsewhere = server_host != host_id()

    def version_here(self, extent: Extent, tenant: str) -> str:
        if not self._is_elsewhere:
            return extent.version
        own = current_version(self.mounts.resolve(tenant, extent.path))
        return (
            own if own and without_inode(own) == without_inode(extent.version) else extent.version
        )

    def blame(self, cause: Error) -> Error:
        return error(UNREAD, str(cause))
