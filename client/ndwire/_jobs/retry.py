"""Has the server make a new job of another's failed items."""

import secrets
from functools import partial

from ndwire._deadline import Deadline
from ndwire._transport.retry import retry, through_restarts
from ndwire._transport.transfers import Transfers
from ndwire.v1 import job_pb2


def submit_retry(transfers: Transfers, job_id: str) -> job_pb2.Job:
    """Returns the new job once it is on the server's disk."""
    transport, deadline = transfers.transport, Deadline()
    request = job_pb2.RetryJobRequest(id=job_id, request_id=secrets.token_hex(16))
    attempt = partial(transport.unary, "RetryJob", request, job_pb2.RetryJobResponse, deadline)
    return retry(attempt, through_restarts(transport.timeout), deadline).job
