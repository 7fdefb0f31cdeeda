"""Real Dask clusters on loopback, with each process in the test's hands."""

import re
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil

from support.launcher import Process
from support.servers import NDWIRE, Server, eventually

LOOPBACK = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
# Idle workers would otherwise keep the tests' two cores busy.
QUIET = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "NDWIRE_DEVICES": "cpu",
}


class Cluster:
    def __init__(self, folder, *flags):
        self.folder, self.processes, self.workers = folder, [], []
        self.start_scheduler("--port=0", *flags)

    def _start(self, program, arguments, env=None):
        log = self.folder / f"cluster-{time.monotonic_ns()}.log"
        env = {**QUIET, "DASK_TEMPORARY_DIRECTORY": str(self.folder), **(env or {})}
        process = Process(program, arguments, log, log, env)
        process.log = log.read_text
        self.processes.append(process)
        return process

    def _announced(self, process, words):
        eventually(lambda: words in process.log() or process.poll() is not None, 60)
        found = re.search(rf"{words}\s*(\S+)", process.log())
        assert found, process.log()
        return found[1]

    def start_scheduler(self, *flags):
        flags = flags or [f"--port={self.address.rpartition(':')[2]}"]
        self.scheduler = self._start("distributed.cli.dask_scheduler", [*LOOPBACK, *flags])
        self.address = self._announced(self.scheduler, "Scheduler at:")

    def add(self, count=1, *flags, env=None, program="distributed.cli.dask_worker"):
        """Plain `dask worker`s with one thread. With no nanny, one that is killed stays dead."""
        arguments = [self.address, *LOOPBACK, "--no-nanny", "--nthreads=1", *flags]
        added = [self._start(program, arguments, env) for _ in range(count)]
        for worker in added:
            worker.address = self._announced(worker, "Start worker at:")
            self._announced(worker, "Registered to:")
        self.workers += added
        return added

    def add_machine(self, *flags, env=None):
        return self._start(
            NDWIRE, ["worker", self.address, *flags], {"NDWIRE_DEVICES": "auto", **(env or {})}
        )

    def kill(self, address):
        worker = next(worker for worker in self.workers if worker.address == address)
        worker.kill()
        worker.wait()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for process in reversed(self.processes):
            family = []
            with suppress(psutil.NoSuchProcess):
                if process.poll() is None:
                    family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
            for child in family:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def members(server):
    """The cluster's workers that take work."""
    workers = server.client.info().workers
    return [worker for worker in workers if "://" in worker.name and not worker.fault]


def await_members(server, count):
    eventually(lambda: len(members(server)) == count, 60)
    return members(server)


class ClusterServer(Server):
    """A server that sends all work to a cluster of two workers, and checks that it ran none."""

    def __init__(self, cluster, folder, *flags, **options):
        super().__init__(
            folder, f"--cluster={cluster.address}", "--local-work=0", *flags, **options
        )
        self._before = sum(worker.completed for worker in await_members(self, 2))

    def worker(self, device="cpu"):
        """Returns the counts of both workers added together, since this server started."""
        workers = members(self)
        return SimpleNamespace(
            active=sum(worker.active for worker in workers),
            completed=sum(worker.completed for worker in workers) - self._before,
        )

    def __exit__(self, *failure):
        completed = self.process.poll() is None and super().worker().completed
        super().__exit__(*failure)
        assert not completed, "work ran in the server"
