"""The interface of a tensor whose elements are read only when work needs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext


class LazyTensor(ABC):
    """A blob of the data directory, or a tensor in a mount's file. `Scheduler.open` loads it."""

    spec: Spec

    @property
    @abstractmethod
    def is_resident(self) -> bool:
        """Whether its elements are in memory, so that `load` returns at once."""

    @abstractmethod
    def load(self, context: RunContext, own: Iterable[Array] = ()) -> Array:
        """Gives its elements, within the memory limits, as a read-only array that callers share.

        `own` is as in `HostMemory.reserve`.
        """
