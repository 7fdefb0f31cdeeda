"""What sharing a tensor and sharing a function have in common."""

from ndwire.ops.spec import invalid
from ndwire.v1 import function_pb2
from ndwire_server.jobs.batch import check_text
from ndwire_server.sessions.registry import Sessions
from ndwire_server.storage.function_tables import Audience

_MAX_TENANTS = 1000


def read_audience(message: function_pb2.Audience) -> Audience:
    if len(message.tenants) > _MAX_TENANTS:
        raise invalid(f"an audience has at most {_MAX_TENANTS} tenants, not {len(message.tenants)}")
    for tenant in message.tenants:
        check_text("a tenant's name", tenant)
    return Audience(frozenset(message.tenants), message.everyone)


def write_audience(message: function_pb2.Audience, audience: Audience) -> None:
    """Fills in a message's field, which stays unset for an audience of nobody."""
    if audience.tenants:
        message.tenants.extend(sorted(audience.tenants))
    if audience.everyone:
        message.everyone = True


def end_loans(sessions: Sessions) -> None:
    """Takes back each handle to something that is no longer shared with the handle's tenant."""
    for session in sessions.all():
        session.end_loans()
