"""Has the server make a new job of another's failed items."""

import secrets
from functools import partial

from ndwire._jobs.files import choose_graph
from ndwire._jobs.fingerprint import Fingerprint
from ndwire._jobs.function import JobFunction
from ndwire._jobs.submission import Submission
from ndwire._transport.retry import retry, through_restarts
from ndwire._transport.transfers import Transfers
from ndwire.v1 import job_pb2


class RetrySubmission(Submission):
    """Sends no items, and only the graphs for shapes that the first job did not meet."""

    def __init__(self, transfers: Transfers, job_id: str) -> None:
        header = job_pb2.SubmitJobRequest(request_id=secrets.token_hex(16))
        super().__init__(transfers, header, Fingerprint(is_enabled=False))
        self._request = job_pb2.RetryJobRequest(id=job_id, request_id=header.request_id)

    def submit(self, function: JobFunction | None) -> None:
        """Returns once the new job is on the server's disk. `function` is the first job's."""
        request, transport = self._request, self._transfers.transport
        request.will_choose = function is not None
        attempt = partial(
            transport.unary, "RetryJob", request, job_pb2.RetryJobResponse, self._deadline
        )
        while True:
            reply = retry(attempt, through_restarts(transport.timeout), self._deadline)
            self.job = reply.job
            if not (function and reply.needed):
                return
            if not request.choices:
                # The graphs that it made for another retry of the same job are not in this one.
                self._function = function.afresh()
            del request.choices[:]
            request.choices.extend(choose_graph(self._function, spec) for spec in reply.needed)
            self._send_surplus()
            self._send(partial(self._write_definitions, self._function.graphs))
            self._function.graphs.clear()
            self._function.shared.clear()
