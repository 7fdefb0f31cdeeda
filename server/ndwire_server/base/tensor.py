"""A tensor on the server: an array, and the place whose memory holds it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ndwire.ops.spec import Spec


class Location:
    """Memory other than the host's: a GPU's, or the cluster's."""

    device: str
    transfer_bytes: float
    """The rate to or from the host, per second."""


class Tensor(NamedTuple):
    """An array, and the GPU or cluster whose memory holds it. None is the host's memory."""

    array: Any
    location: Location | None = None


Tensors: TypeAlias = Mapping[Spec, Tensor]
