"""Checks a model at publish, and splits its large tensors from its structure."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from onnx import FunctionProto, ModelProto

from ndwire.errors import Error
from ndwire.graph.builder import NeedsElements
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.allowance import Allowance
from ndwire_server.onnx.checking import check
from ndwire_server.onnx.reading import (
    all_nodes,
    all_tensors,
    parse,
    stored_names,
)
from ndwire_server.onnx.source import OnnxSource
from ndwire_server.onnx.weights import StoredTensors, fold_weights

_GUESSED_SIZE = 1


def prepare(
    model: bytes | bytearray | memoryview,
    external: Mapping[str, Spec],
    read: Callable[[str], Array],
    allowance: Allowance,
) -> tuple[bytes, dict[str, Array]]:
    """Checks a model, and returns its structure and the tensors to store beside the external ones.

    `external` has the tensors that were sent apart, by their names in the model, and `read` gives
    their elements.
    """
    parsed = parse(model)
    _strip(parsed, check(parsed, allowance))
    tensors = StoredTensors(parsed, external, read)
    for tensor in all_tensors(parsed):
        tensors.take(tensor)
    fold_weights(parsed, tensors, allowance)
    used = stored_names(parsed)
    arrays = {name: array for name, array in tensors.arrays.items() if name in used}
    structure = parsed.SerializeToString(deterministic=True)
    specs = {name: Spec(array.dtype, array.shape) for name, array in arrays.items()}
    _try_lowering(OnnxSource(structure, {**external, **specs}), tensors, allowance)
    return structure, arrays


def _strip(model: ModelProto, called: Sequence[FunctionProto]) -> None:
    """Removes what lowering does not read, and the inputs that old models list for each weight."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]
    kept = [function.SerializeToString() for function in called]
    del model.functions[:]
    model.functions.extend(map(FunctionProto.FromString, kept))
    del model.training_info[:], model.metadata_props[:], graph.value_info[:]
    for node in all_nodes(graph.node):
        del node.metadata_props[:]
        node.ClearField("doc_string")


def _try_lowering(source: OnnxSource, tensors: StoredTensors, allowance: Allowance) -> None:
    """Lowers a model once, so that a fault shows before the first call.

    Sizes that may differ are guessed, and a misfit of shapes may then be the guess's fault.
    """
    specs, is_guess = {}, False
    for port in source.inputs:
        is_guess |= port.shape is None or str in map(type, port.shape)
        sizes = [size if isinstance(size, int) else _GUESSED_SIZE for size in port.shape or ()]
        specs[port.name] = Spec(port.dtype, sizes)
    try:
        with suppress(NeedsElements):
            source.specialise(specs, tensors.read, allowance)
    except Error as cause:
        if not is_guess or cause.reason == "UNSUPPORTED_MODEL":
            raise
