"""A function's inputs and outputs as its callers see them, and the checking of calls by them."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ndwire.errors import quote, unknown
from ndwire.graph.function import Signature
from ndwire.ops.dtypes import DTYPES
from ndwire.ops.spec import Form, Shape, invalid
from ndwire_server.functions.source import Port


class Ports(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def to_json(self) -> str:
        rows = [[(x.name, x.dtype.name, x.shape, x.optional) for x in side] for side in self]
        return json.dumps(rows, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Ports":
        inputs, outputs = (
            tuple(
                Port(name, DTYPES[dtype], None if shape is None else tuple(shape), optional)
                for name, dtype, shape, optional in side
            )
            for side in json.loads(text)
        )
        return cls(inputs, outputs)

    def with_rows(self, has_row_axis: bool) -> "Ports":
        """Gives each a first axis of rows, unless `has_row_axis` says that it has one."""
        if all(port.optional for port in self.inputs):
            raise invalid("a batched function needs an input, whose first axis has the rows")
        inputs, outputs = (tuple(_with_rows(x, has_row_axis) for x in side) for side in self)
        return Ports(inputs, outputs)

    def check_names(self, names: Signature) -> None:
        """Raises if a call names what the function does not have, or leaves out an input."""
        for kind, ports, given in (
            ("input", self.inputs, (*names.inputs, *names.wrt)),
            ("output", self.outputs, (*names.outputs, *names.cotangents)),
        ):
            known = dict.fromkeys(port.name for port in ports)
            for name in given:
                if name not in known:
                    raise invalid(unknown(kind, name, known))
        present = set(names.inputs)
        for port in self.inputs:
            if not port.optional and port.name not in present:
                raise invalid(f"the input {quote(port.name)} is missing; it is {_written(port)}")

    def check_forms(self, names: Sequence[str], forms: Sequence[Form]) -> None:
        """Raises unless each of these inputs has its port's dtype and shape."""
        ports = {port.name: port for port in self.inputs}
        for name, (dtype, shape, _) in zip(names, forms, strict=False):
            if dtype != (port := ports[name]).dtype or not _fits(shape, port):
                raise invalid(
                    f"the input {quote(name)} must be {_written(port)}, not {dtype}{list(shape)}"
                )


def count_rows(names: Signature, forms: Sequence[Form]) -> int:
    """The first size of a batched function's inputs and cotangents, which must all agree."""
    sizes = [shape[:1] for _, shape, _ in forms]
    if len(set(sizes)) > 1 or not sizes[0]:
        shapes = zip((*names.inputs, *names.cotangents), forms, strict=True)
        listed = ", ".join(f"{quote(name)} is {list(form[1])}" for name, form in shapes)
        raise invalid(f"each input and cotangent must have the same number of rows, but {listed}")
    return sizes[0][0]


def _with_rows(port: Port, has_row_axis: bool) -> Port:
    if port.shape is None:
        return port
    if not has_row_axis:
        return port._replace(shape=("batch", *port.shape))
    if not port.shape or (isinstance(port.shape[0], int) and port.shape[0] != 1):
        raise invalid(
            "to be batched, each input and output needs a first size that is dynamic or 1, but "
            f"{quote(port.name)} is {_written(port)}"
        )
    first = port.shape[0]
    return port._replace(shape=(first if first and first != 1 else "batch", *port.shape[1:]))


def _fits(shape: Shape, port: Port) -> bool:
    return port.shape is None or (
        len(shape) == len(port.shape)
        and all(isinstance(b, str) or a == b for a, b in zip(shape, port.shape, strict=True))
    )


def _written(port: Port) -> str:
    if port.shape is None:
        return str(port.dtype)
    sizes = (x if isinstance(x, int) else quote(x) if x else "any" for x in port.shape)
    return f"{port.dtype}[{', '.join(map(str, sizes))}]"
