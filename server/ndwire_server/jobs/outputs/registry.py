"""The jobs that are writing to folders, and the threads that write for them."""

import logging
import threading
import time
from contextlib import suppress

from ndwire.errors import Error, error, within
from ndwire.wire.jobs import FINAL
from ndwire_server.jobs.outputs.folder import Folder
from ndwire_server.jobs.outputs.writer import Writer
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.store import JobStore, SubmissionPart
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import cancelled_by
from ndwire_server.storage.tables import Job, JobOptions

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Outputs:
    """A mount's jobs take turns at one thread, so a store that hangs holds up no other."""

    def __init__(self, job_store: JobStore, queue: Queue, mounts: Mounts) -> None:
        self._store, self._database, self._queue = job_store, job_store.database, queue
        self._mounts = mounts
        self._changed = threading.Condition(self._database.lock)
        self._writers: dict[int, Writer] = {}
        """By `seq`, starting with the one that has waited longest for its turn."""
        self._served: set[str] = set()
        self._claiming = threading.Lock()
        self._closed = False
        job_store.on_queued.append(lambda job: self._update(job.seq))
        job_store.on_stored.append(self._add_results)
        job_store.on_end.append(self._update)

    def resume(self) -> None:
        """Goes on with the folders that the last run left unfinished. Call it before jobs run."""
        with self._changed:
            for row in self._database.outputs.unclosed():
                self._update(row.seq)

    def folder(self, tenant: str, output: str) -> Folder:
        return Folder(self._mounts.resolve(tenant, output))

    def submit(
        self,
        tenant: str,
        request_id: str,
        options: JobOptions,
        part: SubmissionPart,
        retried: Job | None = None,
    ) -> Job:
        """Does `JobStore.submit`, unless that would make a job which may not write to its folder.

        The folder must be empty, or as `retried` left it.
        """
        with self._changed:
            if not options.output or self._store.by_request(tenant, request_id):
                return self._store.submit(tenant, request_id, options, part)
        folder = self.folder(tenant, options.output)
        folder.path.require_writable()
        self._check_unused(folder, tenant, request_id)
        if retried:
            options = options._replace(first_shard=folder.check_last_job(retried.id))
        else:
            folder.check_empty()
        folder.check_writable()
        with self._claiming:
            self._check_unused(folder, tenant, request_id)
            return self._store.submit(tenant, request_id, options, part)

    def _check_unused(self, folder: Folder, tenant: str, request_id: str) -> None:
        location = folder.location
        for row in self._database.outputs.unclosed():
            job, other = self._database.jobs.by_seq(row.seq), None
            if job and (job.tenant, job.request_id) != (tenant, request_id):
                with suppress(Error):
                    other = self.folder(job.tenant, job.output).location
            if job and other and (other.is_relative_to(location) or location.is_relative_to(other)):
                who = (
                    f"job {job.id}, which is {job.state},"
                    if job.tenant == tenant
                    else "another tenant's job"
                )
                where = "it" if other == location else "a folder inside or around it"
                raise folder.refusal(f"is in use: {who} writes to {where}")

    def is_writing(self, job: Job) -> bool:
        """Whether the job's folder is yet to get its index, and nothing holds that up."""
        with self._changed:
            return job.seq in self._writers and not self._writers[job.seq].obstacle

    def _update(self, seq: int) -> None:
        """Follows a job that has been queued, has ended or was removed."""
        job, row = self._database.jobs.by_seq(seq), self._database.outputs.get(seq)
        if not (job and row) or row.closed:
            if writer := self._writers.pop(seq, None):
                writer.stopped.set()
        elif job.state != "submitting":
            if seq not in self._writers:
                self._writers[seq] = Writer(self._store, job, row)
            writer = self._writers[seq]
            writer.job = job
            writer.is_computed = job.state in FINAL or job.succeeded + job.failed == job.items
            if (mount := _mount_of(writer)) not in self._served:
                name = f"ndwire-output-{mount}"
                threading.Thread(target=self._serve, args=[mount], name=name, daemon=True).start()
                self._served.add(mount)
            self._wake(writer)

    def _add_results(self, job: Job, first: int, items: int, size: int) -> None:
        if writer := self._writers.get(job.seq):
            writer.backlog.add(first, items, size)
            # The unit is stored, so nothing here may fail it.
            with suppress(Error, OSError):
                writer.backlog.fit(self._store.blobs.room(job.tenant))
            writer.is_computed = job.succeeded + job.failed + items == job.items
            self._wake(writer)

    def _wake(self, writer: Writer) -> None:
        """Tells the queue how far the job may run, and its mount's thread if there is work."""
        if writer.job.state not in FINAL:
            pause_at = 0 if writer.obstacle else writer.backlog.pause_at
            self._queue.pause(writer.job.seq, pause_at, writer.obstacle)
        if writer.has_work:
            self._changed.notify_all()

    def _serve(self, mount: str) -> None:
        while writer := self._next(mount):
            obstacle = None
            try:
                with cancelled_by(writer.stopped):
                    is_done = writer.step(self.folder(writer.job.tenant, writer.job.output))
            except Error as cause:
                is_done, obstacle = False, within("its output", cause)
            except Exception:
                log.exception("the output of job %s failed", writer.job.id)
                is_done, obstacle = (
                    False,
                    error("INTERNAL", "its output failed: see the server's log"),
                )
            self._after_step(writer, is_done, obstacle)

    def _next(self, mount: str) -> Writer | None:
        """Waits for a job with work for a mount. None means that the server is stopping."""
        with self._changed:
            while not self._closed:
                due = [x for x in self._writers.values() if x.has_work and _mount_of(x) == mount]
                for writer in due:
                    if writer.retry_at <= time.monotonic():
                        self._writers[writer.job.seq] = self._writers.pop(writer.job.seq)
                        return writer
                self._changed.wait(_RETRY_SECONDS / 4 if due else None)
        return None

    def _after_step(self, writer: Writer, is_done: bool, obstacle: Error | None) -> None:
        with self._changed:
            if is_done:
                self._writers.pop(writer.job.seq, None)
            elif not writer.stopped.is_set():
                if obstacle and not writer.obstacle:
                    log.warning("job %s is held up: %s", writer.job.id, obstacle)
                writer.obstacle = obstacle
                writer.retry_at = time.monotonic() + _RETRY_SECONDS if obstacle else 0
                self._wake(writer)
            self._store.changed.notify_all()

    def close(self) -> None:
        """Stops writing. The next start goes on from the last shard that was recorded."""
        with self._changed:
            self._closed = True
            for writer in self._writers.values():
                writer.stopped.set()
            self._changed.notify_all()


def _mount_of(writer: Writer) -> str:
    return writer.job.output.partition("/")[0]
