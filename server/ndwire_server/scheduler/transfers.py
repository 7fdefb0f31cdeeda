"""Queues one GPU's copies in each direction, so that they overlap other runs' kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.backends.cuda.backend import CudaBackend
from ndwire_server.backends.interface import Turn
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.kernels.device import DeviceArray
from ndwire_server.scheduler.fair_queue import FairQueue


class Transfers:
    """Each direction has one slot, which tenants share as they do the GPU's own."""

    def __init__(self, gpu: CudaBackend, weight_of: Callable[[str], float]) -> None:
        self._gpu = gpu
        self._uploads = FairQueue(1, False, weight_of)
        self._downloads = FairQueue(1, False, weight_of)

    def prefetch(self, arrays: Sequence[Array], context: RunContext) -> None:
        """Sends a run's inputs ahead of it. The run itself sends any that are then missing."""
        if lacking := list(filter(self._gpu.memory.copies.lacks, arrays)):
            with self._turn(self._uploads, sum(x.nbytes for x in lacking), context) as turn:
                self._gpu.prefetch(lacking, context, turn)

    def settle(self, arrays: Sequence[Array]) -> None:
        """Follows each `prefetch`, once its run is over or will never begin."""
        self._gpu.memory.copies.settle(arrays)

    def to_host(self, array: DeviceArray, context: RunContext) -> Array:
        with self._turn(self._downloads, array.nbytes, context) as turn:
            return self._gpu.to_host(array, context, turn)

    def deliver(self, results: dict[Spec, Tensor], context: RunContext, computing: Turn) -> Tensors:
        """Ends a run's turn, and then moves its results out of `results` and to the host."""
        gpu, size = self._gpu, sum(tensor.array.nbytes for tensor in results.values())
        with gpu.memory.in_transit():
            try:
                computing.end()
                with self._turn(self._downloads, size, context) as turn:
                    return {
                        value: Tensor(gpu.to_host(results.pop(value).array, context, turn))
                        for value in list(results)
                    }
            finally:
                results.clear()

    @contextmanager
    def _turn(self, queue: FairQueue, nbytes: int, context: RunContext) -> Iterator[Turn]:
        turn = queue.take(context, nbytes / self._gpu.transfer_bytes)
        try:
            yield turn
        finally:
            turn.end()
