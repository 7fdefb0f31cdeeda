"""What the array API standard calls a device: here, a client."""

from typing import NoReturn

from ndwire._arguments import device_name
from ndwire._arrays import recording
from ndwire._arrays.session import Session
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline


class ClientDevice:
    """The whole of a client's server, which moves arrays between its workers as it sees fit."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ClientDevice) and other._session.transfers is self._session.transfers
        )

    def __hash__(self) -> int:
        return hash(self._session.transfers)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a device cannot be pickled; pickle its client instead")

    def __copy__(self) -> "ClientDevice":
        return self

    def __repr__(self) -> str:
        return f"<ndwire device at {self._session.transfers.transport.address}>"


def session_on(device: ClientDevice | str | None) -> Session | None:
    """The session for new arrays on the device, unless it only names a worker."""
    if not isinstance(device, ClientDevice):
        device_name(device)
        return None
    client_session = device._session.client_session()
    return client_session(Deadline()) if client_session else device._session


def placed(value: Value, device: ClientDevice | str | None) -> Value:
    """The value on the worker that is named, if one is. It waits for the move."""
    session = value.session
    if isinstance(device, ClientDevice) or not device_name(device):
        return value
    # A move is no step, so neither a program nor a gradient could follow it.
    if recording.current.trace or any(
        value.spec in h.dependent for h in tuple(session.gradient_tapes)
    ):
        return value
    recording.check_usable(value, session)
    moved = session.move(value, device_name(device))
    session.wait([moved], Deadline())
    return moved
