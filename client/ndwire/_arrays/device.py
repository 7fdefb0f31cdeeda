"""The array API's `device` argument, which is a client or the name of one of its workers."""

from typing import NoReturn

from ndwire._arguments import device_name
from ndwire._arrays import recording
from ndwire._arrays.session import Session
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline


class ClientDevice:
    """The value of `x.device`, which stands for x's client.

    It names no CPU or GPU, since the server moves arrays between its workers by itself.
    """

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
    """Returns the current session of a `ClientDevice`, or None for a worker's name or None."""
    if not isinstance(device, ClientDevice):
        device_name(device)
        return None
    client_session = device._session.client_session()
    return client_session(Deadline()) if client_session else device._session


def placed(value: Value, device: ClientDevice | str | None) -> Value:
    """Moves the value to the worker that `device` names, and waits for the move.

    Returns the value itself if no worker is named, or if it is being traced or differentiated.
    """
    session = value.session
    if isinstance(device, ClientDevice) or not device_name(device):
        return value
    # A move is not recorded as an op, so neither a program nor a gradient could follow it.
    if recording.current.trace or any(
        value.spec in h.dependent for h in tuple(session.gradient_tapes)
    ):
        return value
    recording.check_usable(value, session)
    moved = session.move(value, device_name(device))
    session.wait([moved], Deadline())
    return moved
