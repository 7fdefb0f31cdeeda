"""One server with mounts, for all of these tests."""

import pytest

from support.servers import Server
from support.tenants import token_flag


class Mounted(Server):
    """Has `data`, the writable `out`, and `private`, which is only ada's. Its client is ada."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("data", "out", "private", "outside"):
            (folder / name).mkdir()
        super().__init__(
            folder,
            *(f"--mount={name}={folder / name}" for name in ("data", "private")),
            f"--mount-rw=out={folder / 'out'}",
            "--mount-tenants=private=ada",
            "--memory-limit=64MiB",
            token_flag(folder),
            token="ada-secret",
        )

    def bytes_read(self):
        return self.metrics()["mount_bytes_total", "read", "data"]


@pytest.fixture(scope="session")
def mounted(tmp_path_factory):
    with Mounted(tmp_path_factory.mktemp("mounted")) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def here(mounted):
    """A folder of the test's own, in the mount `data`."""
    folder = mounted.folder / "data" / f"t{len(list((mounted.folder / 'data').iterdir()))}"
    folder.mkdir()
    return folder
