"""How the two ends of a socket prove that they have the secret of an `OpenLane` RPC."""

import hashlib
import sys
from typing import Literal

HAS_SOCKET_LANES = sys.platform == "linux"
"""Whether lanes can run on sockets here. They need Linux's abstract sockets and sealed memory."""

PROOF_BYTES = 32
NAME_BYTES = 16
OFFER_SECONDS = 5.0
"""How long an offer stands, and how long a handshake may take."""


def proof(secret: bytes, side: Literal["client", "server"]) -> bytes:
    """Returns the bytes that one side sends to show that it knows the secret."""
    # A hash, so that a server cannot make its client send bytes of its choosing to another program.
    return hashlib.sha256(secret + side.encode()).digest()


def unix_address(name: bytes) -> str:
    """Returns the abstract socket address for the name in an offer."""
    # The prefix keeps a server from pointing its clients at any other program's socket.
    return f"\0ndwire-{name[:NAME_BYTES].hex()}"
