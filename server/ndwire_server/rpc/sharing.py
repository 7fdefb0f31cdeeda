"""What sharing a tensor and sharing a function have in common."""

from collections.abc import Iterable
from typing import NamedTuple

from ndwire.errors import format_size
from ndwire.ops.spec import invalid
from ndwire.v1 import function_pb2
from ndwire_server.jobs.batch import check_text
from ndwire_server.sessions.session import Session
from ndwire_server.storage.function_tables import Audience, SharedKind

_MAX_TENANTS, _MAX_BYTES = 1000, 32 << 10

PAGE_BYTES = 2 << 20
"""A page of a list ends once it has passed this size, so that it fits in a reply."""


def read_audience(message: function_pb2.Audience) -> Audience:
    if len(message.tenants) > _MAX_TENANTS or message.ByteSize() > _MAX_BYTES:
        raise invalid(
            f"an audience has at most {_MAX_TENANTS} tenants, and {format_size(_MAX_BYTES)}"
        )
    for tenant in message.tenants:
        check_text("a tenant's name", tenant)
    return Audience(frozenset(message.tenants), message.everyone)


def write_audience(message: function_pb2.Audience, audience: Audience) -> None:
    """Fills in a message's field, which stays unset for an audience of nobody."""
    if audience.tenants:
        message.tenants.extend(sorted(audience.tenants))
    if audience.everyone:
        message.everyone = True


class Loan(NamedTuple):
    """Something that is shared, whose readers' handles last only for as long as that is so."""

    kind: SharedKind
    owner: str
    name: str
    version: int = 0
    """A function's versions are lent apart, since each can be deleted."""

    def end(self, sessions: Iterable[Session], audience: Audience) -> None:
        """Takes back the handles of the tenants that are not in the audience."""
        for session in sessions:
            if not audience.includes(session.tenant):
                session.end_loan(self)
