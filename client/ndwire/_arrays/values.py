"""Immutable values on the server, and the tapes of steps that will compute them."""

import os
import sys
import warnings
import weakref
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

from ndwire.graph.gradient import residuals, varying_outputs
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Layout, Step
from ndwire.ops.spec import Spec
from ndwire.wire.graphs import Immediate
from ndwire.wire.tensors import Array, Number

if TYPE_CHECKING:
    from ndwire._arrays.session import Session

# Fetched values up to this size are kept, since consumers of arrays read the same scalar often.
LOCAL_COPY_BYTES = 8 << 10
# A gradient tape keeps values up to this many elements without checking that a rule reads them,
# since the check costs more than their memory.
_SMALL_SIZE = 256


def caller(own_frames: int = 1) -> str:
    """Returns the innermost line of code outside ndwire, as `file.py:12`, for error messages.

    `own_frames` is how many frames are known to be ndwire's, and need not be examined.
    """
    frame = _users_frame(sys._getframe(own_frames + 1))
    return _label(frame.f_code.co_filename, frame.f_lineno)


def _users_frame(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__", "")[:7] == "ndwire." and frame.f_back:
        frame = frame.f_back
    return frame


@lru_cache(4096)
def _label(file: str, line: int) -> str:
    name = os.fsencode(Path(file).name).decode(errors="replace")
    return f"{name}:{line}"


class UnreadWrite:
    """A write into a slice of a `RemoteArray`. It warns if its result is dropped unread."""

    def __init__(self) -> None:
        frame = _users_frame(sys._getframe())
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
        *("__weakref__", "id", "is_view", "local_copy"),
        *("origin", "session", "spec", "tape", "write"),
    )

    def __init__(self, spec: Spec, session: "Session", tape: "Tape | None" = None) -> None:
        self.id = 0
        """Its id in the session, once its command is queued."""
        self.spec = spec
        self.session = session
        self.tape = tape
        """The tape that will compute it, until that is sent."""
        self.is_view = False
        """Whether the server is known to hold it as a view that may not be row-major."""
        self.local_copy: Array | None = None
        """Its elements, if it is small and has been fetched."""
        self.write: UnreadWrite | None = None
        """The write into a slice that made it, until something uses it."""
        self.origin: tuple[Value, tuple[Any, ...]] | None = None
        """For a slice of a small value: that value, and the keys that lead from it to this one.

        Reading this fetches the whole, so that one round trip serves all of its slices.
        """


@cache
def _scalar_form(dtype: Dtype) -> Spec:
    return Spec(dtype, (), weak=True)


class Scalar:
    """A Python number among an op's inputs."""

    __slots__ = ("number", "spec")
    tape = None

    def __init__(self, number: Number, dtype: Dtype) -> None:
        self.number = number
        self.spec = _scalar_form(dtype).twin(Immediate)


Source: TypeAlias = Value | Scalar
"""An operand of a recorded op."""


class Tape:
    """A list of recorded steps that have not been sent.

    It holds its inputs strongly, and its results weakly. So when it is sent, a result that nothing
    refers to is known to be an intermediate, which the server need not keep and may not compute.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.sources: dict[Spec, Source] = {}
        """The inputs that come from outside this tape."""
        self.scalars: dict[int, Scalar] = {}
        """By the `id` of each number, which stays valid because the scalar holds the number."""
        self.results: list[weakref.ref[Value]] = []

    def append(
        self, step: Step, inputs: Sequence[Source | None], session: "Session"
    ) -> list[Value]:
        """Adds a step, and returns a value for each of its outputs."""
        for source in inputs:
            if source and source.tape is not self:
                self.sources[source.spec] = source
        self.steps.append(step)
        values = []
        for spec in step.outputs:
            values.append(value := Value(spec, session, self))
            self.results.append(weakref.ref(value))
        if step.op.is_view:
            keeps_order = step.op.layout is Layout.RESHAPE
            value.is_view = not keeps_order or getattr(inputs[0], "is_view", False)
        return values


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
