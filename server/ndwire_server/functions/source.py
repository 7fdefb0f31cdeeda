"""What a published function is made from: a graph or a model, which gives a graph for each call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.allowance import Allowance
from ndwire_server.compiler.function import Function


class Port(NamedTuple):
    """An input or an output of a source."""

    name: str
    dtype: Dtype
    shape: tuple[int | str, ...] | None
    """Text is a size that may differ, and is empty if it has no name. None is an unknown rank."""
    optional: bool = False


class Specialised(NamedTuple):
    """A source's graph for inputs of certain shapes."""

    function: Function
    """Its inputs are among the given ones, the stored tensors and `constants`, each by its name.
    Its outputs are the source's, in order."""
    constants: Mapping[str, Array]
    """Small tensors that were worked out from the shapes."""
    fixed_inputs: tuple[str, ...] = ()
    """The inputs whose elements it was made for."""
    weak: frozenset[str] = frozenset()
    """The constants that are Python numbers, and so take the dtype of what they meet."""


class Source(ABC):
    """A function without its stored tensors, which it knows by their names and specs alone."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]

    @abstractmethod
    def specialise(
        self, inputs: Mapping[str, Spec], read: Callable[[str], Array], allowance: Allowance
    ) -> Specialised:
        """Makes the graph for inputs that have been checked against the ports.

        `read` gives the elements of an input or a stored tensor, where they decide a shape.
        """
