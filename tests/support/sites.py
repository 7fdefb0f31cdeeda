"""A server as an operator would have it: with tenants, a live cluster and a fake GPU."""

from contextlib import ExitStack

import ndwire
from support.clusters import Cluster, await_members
from support.servers import Server, fake_gpus

TOKENS = "ada:ada-secret\nbob:bob-secret\neve:eve-secret\nroot:root-secret:admin\n"


class Site(Server):
    """`client` is the admin `root`, and `clients` has each tenant's.

    All work goes to `cluster`, whose first worker has a CPU. Its second has the fake GPU `cuda:0`,
    which files in `folder` control.
    """

    def __init__(self, folder, *flags):
        self.folder = folder
        (folder / "tokens").write_text(TOKENS)
        with ExitStack() as stack:
            self.cluster = stack.enter_context(Cluster(folder))
            self.cluster.add()
            self.cluster.add(env=fake_gpus(folder) | {"NDWIRE_DEVICES": "auto"})
            super().__init__(
                folder,
                f"--tokens={folder / 'tokens'}",
                f"--cluster={self.cluster.address}",
                "--local-work=0",
                *flags,
                token="root-secret",
            )
            stack.callback(super().__exit__)
            self.clients = {"root": self.client} | {
                name: stack.enter_context(ndwire.connect(self.address, token=f"{name}-secret"))
                for name in ("ada", "bob", "eve")
            }
            await_members(self, 2)
            self._stack = stack.pop_all()

    def __exit__(self, *failure):
        self._stack.close()
