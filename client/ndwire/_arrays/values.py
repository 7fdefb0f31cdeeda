"""Immutable values on the server, the numbers beside them, and a gradient's record of both."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ndwire._arrays.labels import users_frame
from ndwire.graph.builder import Call, representative
from ndwire.graph.gradient import residuals, varying_outputs
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Layout, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire.v1.tensor_pb2 import FileTensor
from ndwire.wire.graphs import Immediate
from ndwire.wire.tensors import Array, Number

if TYPE_CHECKING:
    from ndwire._arrays.recording import Trace
    from ndwire._arrays.session import Session
    from ndwire._arrays.tape import Tape

# Fetched values up to this size are kept, since consumers of arrays read the same scalar often.
LOCAL_COPY_BYTES = 8 << 10
# A gradient tape keeps values up to this many elements without checking that a rule reads them,
# since the check costs more than their memory.
_SMALL_SIZE = 256
# An enum's member is slow to look up.
_RESHAPE = Layout.RESHAPE


class UnreadWrite:
    """A write into a slice of a `RemoteArray`. It warns if its result is dropped unread."""

    def __init__(self) -> None:
        frame = users_frame(sys._getframe())
        self._place = frame.f_code.co_filename, frame.f_lineno
        self._registry = frame.f_globals.setdefault("__warningregistry__", {})
        self.is_read = False

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:
        if not (self.is_read or is_exiting()):
            message = (
                "this write changed nothing: a slice of a RemoteArray is no view. Assign it back, "
                "or use `import ndwire.numpy as np`, whose slices write through"
            )
            warnings.warn_explicit(message, UserWarning, *self._place, registry=self._registry)


class Value:
    """An immutable tensor on the server, which may not be computed yet.

    When the last reference to it goes, the server is told to free it.
    """

    __slots__ = (
        *("__weakref__", "_spec", "file", "id", "is_view", "like", "local_copy"),
        *("origin", "place", "session", "tape", "write"),
    )

    def __init__(
        self, spec: Spec, session: "Session", tape: "Tape | Trace | None" = None, place: int = -1
    ) -> None:
        self.id = 0
        """Its id in the session, once its command is queued."""
        self.like = representative(spec.form) if place < 0 else spec
        """The spec that values of its form share. A result on a tape is given only that."""
        self._spec = spec if place < 0 else None
        self.session = session
        self.tape = tape
        """The tape that will compute it, until that is sent."""
        self.place = place
        """Its index among that tape's results."""
        self.is_view = False
        """Whether the server is known to hold it as a view that may not be row-major."""
        self.local_copy: Array | None = None
        """Its elements, if it is small and has been fetched."""
        self.file: FileTensor | None = None
        """Where it lies, if the server reads it from a mount."""
        self.write: UnreadWrite | None = None
        """The write into a slice that made it, until something uses it."""
        self.origin: tuple[weakref.ref[Value], tuple[Any, ...]] | None = None
        """For a slice of a small value: that value, and the keys that lead from it to this one.

        Reading this fetches the whole, so that one round trip serves all of its slices. The
        reference is weak, so that a slice keeps no old version of an array alive.
        """

    def whole(self) -> tuple["Value", tuple[Any, ...]]:
        """Returns the value to fetch for its elements, and the keys that lead from that to it."""
        if self.origin and (whole := self.origin[0]()):
            return whole, self.origin[1]
        return self, ()

    def mark_used(self) -> None:
        """Notes that something reads it, so that the write that made it was not in vain."""
        if write := self.write:
            write.is_read, self.write = True, None

    @property
    def spec(self) -> Spec:
        """The spec that stands for it in steps. Most values never need one."""
        if self._spec is None:
            twin = self.like.twin()
            # Another thread may have been quicker.
            self._spec = self._spec or twin
        return self._spec


NUMBER_FORMS: dict[type, Spec] = {
    kind: representative((np.dtype(kind), (), True)) for kind in (bool, int, float, complex)
}


class Scalar:
    """A Python number among an op's inputs, with a spec that stands for it in steps."""

    __slots__ = ("like", "number", "spec")
    tape = None

    def __init__(self, number: Number, dtype: Dtype) -> None:
        self.number = number
        self.like = representative((dtype, (), True))
        self.spec = self.like.twin(Immediate)


Source: TypeAlias = Value | Scalar
"""An operand of a recorded op."""

Input: TypeAlias = Source | Number | None
"""An operand as it is given: a source, a plain number that fits NumPy's dtype for it, or None."""

Window: TypeAlias = tuple[Call, Value, int]
"""An operand that is yet to be read: the call of `as_strided`, its value, and its offset. A tape
records that along with the op, which spares it a `Value`."""


def form_of(x: Input) -> Spec | None:
    """Gives the spec that operands of this one's form share."""
    return x.like if type(x) is Value or type(x) is Scalar else NUMBER_FORMS.get(type(x))


def is_strided_view(op: Primitive, x: Input) -> bool:
    """Says whether the view that an op makes of x may not be row-major."""
    return op.layout is not _RESHAPE or (type(x) is Value and x.is_view)


class GradientTape:
    """The forward pass of a function that is being differentiated.

    It has the steps that depend on the arguments, and keeps alive the values that their gradient
    rules will read.
    """

    def __init__(self, arguments: Sequence[Value]) -> None:
        self.steps: list[Step] = []
        self.sources: dict[Spec, Source] = {value.spec: value for value in arguments}
        """The values that the backward pass will read."""
        self.dependent = set(self.sources)
        """Every value that is computed from the arguments."""
        self.varying = set(self.sources)
        """The dependent values that a gradient can flow back from."""
        self.read: dict[Spec, str] = {}
        """The dependent values that were brought to the client, and on which line."""

    def record(self, step: Step, inputs: Sequence[Source | None], outputs: Sequence[Value]) -> None:
        """Adds a step if it depends on the arguments, and keeps what its gradient rule reads."""
        if self.dependent.isdisjoint(step.inputs):
            return
        self.steps.append(step)
        self.dependent.update(step.outputs)
        varying = varying_outputs(step, self.varying)
        self.varying.update(varying)
        if varying and step.op.is_view:
            # Its rule reads only the cotangent, and where the view lies.
            self.sources.update((each.spec, each) for each in inputs[1:] if each)
        elif varying:
            used = {each.spec: each for each in (*inputs, *outputs) if each}
            if any(spec.size > _SMALL_SIZE for spec in used):
                used = {spec: used[spec] for spec in residuals(step, self.varying) if spec}
            self.sources.update(used)
