"""Small calls that are recognised by their bytes, and so are neither parsed nor checked again."""

from collections.abc import Mapping, Sequence

from ndwire._cache import SizedCache
from ndwire.errors import error
from ndwire.ops.spec import Spec
from ndwire.v1 import run_pb2
from ndwire.wire import layouts
from ndwire.wire.layouts import Layout
from ndwire.wire.tensors import Array
from ndwire_server.runtime.executor import Executor
from ndwire_server.runtime.prepared import STRUCTURE_BYTES, Prepared
from ndwire_server.workers.interface import Tensor, Terms

# A message's length and first bytes, which name its op, pick a few to try.
_START_BYTES, _ALIKE = 12, 8
_CAPACITY = 8 << 20


class Repeat:
    """`names` are those of the request's inputs, in the order that `prepared` counts them in."""

    def __init__(self, layout: Layout, names: Sequence[str], prepared: Prepared, device: str):
        self.layout = layout
        self.size = prepared.size + STRUCTURE_BYTES
        self._plan, self._outputs = prepared.plan, prepared.outputs
        self._inputs = [(v, layout.names.index(names[i])) for v, i in prepared.inputs.items()]
        self._device = device
        self._replies: dict[str, Layout] = {}

    def answer(self, arrays: list[Array], executor: Executor, terms: Terms) -> bytes:
        inputs = {value: Tensor(arrays[index]) for value, index in self._inputs}
        terms = terms._replace(device=self._device) if self._device else terms
        device, results = executor.run(self._plan, inputs, terms)
        if terms.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled")
        if not (reply := self._replies.get(device)):
            head = run_pb2.CallResponse(device=device).SerializeToString()
            reply = self._replies[device] = Layout(head, layouts.OUTPUTS, self._outputs)
        return reply.write([results[self._outputs[name]].array for name in reply.names])


class Repeats:
    def __init__(self) -> None:
        self._known = SizedCache[tuple[int, bytes], tuple[Repeat, ...]](_CAPACITY)

    def find(self, message: bytes) -> tuple[Repeat, list[Array]] | None:
        for repeat in self._known.get((len(message), message[:_START_BYTES])) or ():
            if (arrays := repeat.layout.read(message)) is not None:
                return repeat, arrays
        return None

    def note(
        self,
        message: bytes,
        rest: run_pb2.CallRequest,
        specs: Mapping[str, Spec],
        prepared: Prepared,
    ) -> None:
        """Learns a call of inline tensors, if it is in the layout. `rest` is it without them."""
        if not layouts.fits(specs.values()) or not layouts.fits(prepared.outputs.values()):
            return
        head = rest.SerializeToString(deterministic=True)
        if not message.startswith(head):
            return
        layout = Layout(head, layouts.INPUTS, specs)
        if layout.read(message) is not None:
            key = len(message), message[:_START_BYTES]
            repeat = Repeat(layout, list(specs), prepared, rest.options.device)
            alike = (repeat, *(self._known.get(key) or ()))[:_ALIKE]
            self._known.put(key, alike, sum(each.size for each in alike))
