"""The way to `ndwire_server.onnx`, which needs an extra and so is imported only when it is used."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ndwire.errors import error
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.allowance import Allowance

if TYPE_CHECKING:
    from ndwire_server.onnx import OnnxSource


@contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as cause:
        if (cause.name or "").startswith("ndwire"):
            raise
        why = "ONNX models need the onnx extra on the server: pip install 'ndwire[onnx]'"
        raise error("MISSING_EXTRA", why) from None


def prepare_model(
    model: Array,
    external: Mapping[str, Spec],
    read: Callable[[str], Array],
    allowance: Allowance,
) -> tuple[bytes, Mapping[str, Array]]:
    """Checks a serialised model, and splits it into its structure and its large tensors."""
    with _needing_extra():
        from ndwire_server.onnx import prepare
    return prepare(model.data, external, read, allowance)


def model_source(structure: bytes, tensors: Mapping[str, Spec]) -> "OnnxSource":
    with _needing_extra():
        from ndwire_server.onnx import OnnxSource
    return OnnxSource(structure, tensors)
