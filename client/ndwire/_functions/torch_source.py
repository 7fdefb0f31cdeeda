"""Exports a `torch.nn.Module` as an ONNX model, with every size free that the module allows."""

import inspect
import io
import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from ndwire._arguments import to_operand
from ndwire._arrays.operands import ValueHolder
from ndwire._functions.draft import Draft, split_example
from ndwire._functions.onnx_source import LARGE_BYTES, mark_external
from ndwire._functions.packages import require
from ndwire._functions.python_source import call_by_name, name_examples, name_results
from ndwire._transforms.signatures import is_array
from ndwire._transforms.trees import Structure, count_leaves, flatten, leaf_paths, unflatten
from ndwire.errors import Error, quote
from ndwire.ops.dtypes import BFLOAT16
from ndwire.ops.spec import invalid

_LOGGERS = "torch", "onnxscript", "onnx_ir", "transformers"
# PyTorch's exporter changes global state, and so does keeping it quiet.
_EXPORTING = threading.Lock()


def is_module(source: Any) -> bool:
    """Says whether it is a `torch.nn.Module`, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)


def export_module(module: Any, example: Any, batched: bool) -> Draft:
    """Exports what a module does in eval mode. The module is left as it was."""
    torch = sys.modules["torch"]
    for package in ("onnx", "onnxscript"):
        require(package, "publishing a torch.nn.Module")
    if isinstance(module, torch.jit.ScriptModule):
        raise invalid("PyTorch cannot export TorchScript; publish the module that it was made from")
    # `torch.compile` wraps a module, and hides its parameters' names.
    module = getattr(module, "_orig_mod", module)
    flat, inputs = _flattened(torch, module, example)
    with _EXPORTING, _in_eval_mode(flat), _quietly(), torch.no_grad():
        exported = _export(torch, flat, inputs, batched)
        rows = {name: x[:1] if x.ndim else x for name, x in inputs.items()}
        if batched and not _takes(exported, rows.values()):
            # The server stacks a model of one row, so that will do where the batch is not free.
            try:
                exported = _export(torch, flat, rows, batched)
            except Error as cause:
                raise invalid(
                    "for a batched module, each input of the example needs a first axis of rows, "
                    "as in x[None], and the module must take a single row"
                ) from cause
    return _draft(exported)


def _flattened(torch: Any, module: Any, example: Any) -> tuple[Any, dict[str, Any]]:
    """Wraps a module in one from tensors to a dict of tensors. Also gives the inputs by name."""
    positional, named = split_example(example)
    parameters = list(inspect.signature(module.forward).parameters)
    # A transformer's cache of keys and values is no tensor, and no call could pass it back.
    if "use_cache" in parameters[len(positional) :]:
        named.setdefault("use_cache", False)
    arguments = name_examples(module.forward, positional, named)
    trees = {name: _split(name, x) for name, x in arguments.items()}
    leaves = {name: x for _, parts in trees.values() for name, x in parts.items()}
    if len(leaves) < sum(count_leaves(structure) for structure, _ in trees.values()):
        raise invalid(f"two of the example's tensors would have one name, among {quote([*leaves])}")
    converted = {name: _as_tensor(torch, module, name, x) for name, x in leaves.items()}
    if not (inputs := {name: x for name, x in converted.items() if x is not None}):
        raise invalid("the example has no tensor, so the module would have no input")

    def forward(self: Any, *tensors: Any) -> dict[str, Any]:
        supply = iter((leaves | dict(zip(inputs, tensors, strict=True))).values())
        given = {name: unflatten(structure, supply) for name, (structure, _) in trees.items()}
        results = name_results(call_by_name(self.module, given, len(positional)))
        return {f"{k}_output" if k in inputs else k: x for k, x in results if torch.is_tensor(x)}

    flat = type(type(module).__name__, (torch.nn.Module,), {"forward": forward})()
    flat.module = module
    return flat, inputs


def _export(torch: Any, flat: Any, inputs: Mapping[str, Any], batched: bool) -> Any:
    """Exports with as many free sizes as PyTorch can manage, and returns its `ONNXProgram`."""
    name, tensors = type(flat).__name__, tuple(inputs.values())
    try:
        wanted = _run(torch, flat, tensors)
    except Exception as cause:
        raise invalid(f"{name} fails on the example: {_summary(cause)}") from cause
    if not wanted:
        raise invalid("the module must return at least one tensor")
    failure = Exception()
    for example, free_axes in _attempts(torch, tensors, batched):
        free = [dict.fromkeys(range(x.ndim)[:free_axes], torch.export.Dim.AUTO) for x in example]
        try:
            # `torch.onnx.export` would trace it too, but wrongly if a free size is 1.
            traced = torch.export.export(flat, example, dynamic_shapes=(tuple(free),), strict=False)
            exported = torch.onnx.export(
                traced, input_names=list(inputs), output_names=list(wanted), verbose=False
            )
        except Exception as cause:
            failure = cause
            continue
        # A repeated batch is of no use if the module fixed its size, or squeezes a batch of one.
        ranks = [len(value.shape) for value in exported.model.graph.outputs]
        is_alike = ranks == [x.ndim for x in wanted.values()] and _takes(exported, tensors)
        if example is tensors or is_alike:
            return exported
    raise invalid(f"PyTorch cannot export {name}: {_summary(failure)}") from failure


def _run(torch: Any, module: Any, tensors: Sequence[Any]) -> Any:
    """Runs a module, with no effect on its buffers, its inputs or the random numbers."""
    buffers = {name: x.clone() for name, x in module.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        return torch.func.functional_call(module, buffers, tuple(x.clone() for x in tensors))


def _attempts(
    torch: Any, tensors: tuple[Any, ...], batched: bool
) -> Iterator[tuple[tuple[Any, ...], int | None]]:
    """Yields examples, each with how many leading axes may be free, the most general first."""
    # PyTorch fixes any size that is 1 in the example, so a batch of one is repeated.
    lone = [x.ndim > (not batched) and len(x) == 1 for x in tensors]
    if any(lone):
        pairs = zip(tensors, lone, strict=True)
        yield tuple(torch.cat([x, x]) if is_lone else x for x, is_lone in pairs), None
    yield from ((tensors, None), (tensors, 1), (tensors, 0))


def _takes(exported: Any, tensors: Iterable[Any]) -> bool:
    """Says whether the first size of each of an export's inputs is free, or is that tensor's."""
    pairs = zip(exported.model.graph.inputs, tensors, strict=True)
    sizes = [(str(value.shape[0]), len(x)) for value, x in pairs if x.ndim]
    return all(not size.isdigit() or int(size) == given for size, given in sizes)


def _split(name: str, example: Any) -> tuple[Structure, dict[str, Any]]:
    """Takes apart an argument that holds tensors, such as an LSTM's state, and names each part."""
    leaves: list[Any] = []
    structure = flatten(example, leaves)
    if structure is None or not any(map(is_array, leaves)):
        return None, {name: example}
    paths = ("_".join([name, *re.findall(r"\w+", path)]) for path in leaf_paths(structure))
    return structure, dict(zip(paths, leaves, strict=True))


def _as_tensor(torch: Any, module: Any, name: str, example: Any) -> Any:
    """Converts an example to a tensor. None means a setting, such as a flag, which stays fixed."""
    if isinstance(example, int | float | str | None) and not isinstance(example, np.generic):
        return None
    if torch.is_tensor(example):
        tensor = example.detach()
    else:
        local = np.asarray(example) if isinstance(example, ValueHolder) else example
        array = to_operand(local, f"the example of {quote(name)}").array
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
        if array.dtype == BFLOAT16:
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        if isinstance(example, list | tuple) and tensor.is_floating_point():
            tensor = tensor.to(torch.get_default_dtype())
    # It is a copy, since a module may write to its input, and one tensor may be given twice.
    device = next(module.parameters(), tensor).device
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _summary(failure: BaseException) -> str:
    """Gives the first line of an export's deepest cause. The outer ones only say how to debug."""
    while failure.__cause__:
        failure = failure.__cause__
    return f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    # `eval` and `train` would give every part one mode, and a module's own may change its weights.
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences the exporter's warnings, logs and printed graphs."""
    known = [name for name in logging.root.manager.loggerDict if name.split(".")[0] in _LOGGERS]
    with ExitStack() as stack:
        for logger in map(logging.getLogger, {*_LOGGERS, *known}):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def _draft(exported: Any) -> Draft:
    """Serialises an export without its large weights, which are sent from where they lie."""
    ir, tensors = require("onnx_ir", "publishing a torch.nn.Module"), {}
    _yield_names_to_ports(exported.model.graph)
    for name, value in exported.model.graph.initializers.items():
        if (weight := value.const_value).nbytes >= LARGE_BYTES:
            tensors[name] = to_operand(weight.numpy(), f"the weight {quote(name)}")
            value.const_value = ir.ExternalTensor(
                name, 0, weight.nbytes, weight.dtype, shape=weight.shape, name=name
            )
    graph = (model := exported.model_proto).graph
    for tensor in graph.initializer:
        if tensor.name in tensors:
            mark_external(tensor)
    # These hold stack traces, with this machine's paths, and are most of what is left.
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")
    _name_sizes(graph)
    return Draft(model.SerializeToString(), tensors)


def _yield_names_to_ports(graph: Any) -> None:
    """Renames each inner value that has a port's name. PyTorch names them after ops, as "mean"."""
    ports = {*graph.inputs, *graph.outputs}
    inner = [x for node in graph.all_nodes() for x in node.outputs if x not in ports]
    inner += [x for x in graph.initializers.values() if x not in ports]
    reserved = {x.name for x in ports}
    taken = reserved | {x.name for x in inner}
    for value in (x for x in inner if x.name in reserved):
        name = value.name
        while name in taken:
            name += "_"
        value.name = name
        taken.add(name)


def _name_sizes(graph: Any) -> None:
    """Replaces PyTorch's names for free sizes, such as "s77", with "batch" or "pixels_2"."""
    names: dict[str, str] = {}
    for port in graph.input:
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            if size.dim_param.isidentifier():
                is_first = not axis and "batch" not in names.values()
                names.setdefault(size.dim_param, "batch" if is_first else f"{port.name}_{axis}")
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in value.type.tensor_type.shape.dim:
            # A size that the export turned out to fix is still written as a name.
            if size.dim_param.isdigit():
                size.dim_value = int(size.dim_param)
            elif size.dim_param:
                size.dim_param = _substitute(size.dim_param, names)


def _substitute(formula: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)
