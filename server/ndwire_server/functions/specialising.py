"""Makes a published function's executable for inputs of some forms, once, and keeps it a while."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from ndwire._cache import SizedCache
from ndwire.errors import error, quote
from ndwire.graph.function import Node, Signature
from ndwire.graph.size import graph_bytes
from ndwire.ops.spec import Form, Spec, invalid
from ndwire.v1 import graph_pb2
from ndwire.wire.graphs import count_nodes, write_nodes
from ndwire.wire.tensors import Array
from ndwire_server.base.allowance import Allowance
from ndwire_server.base.context import RunContext
from ndwire_server.base.stopwatch import compiling
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Span
from ndwire_server.compiler.executable import Executable, compile
from ndwire_server.compiler.function import Function
from ndwire_server.functions.ports import count_rows
from ndwire_server.functions.published import Published
from ndwire_server.functions.source import Specialised
from ndwire_server.scheduler.preparing import Preparation
from ndwire_server.scheduler.scheduler import Scheduler

_CAPACITY = 128 << 20
_POLL_SECONDS = 0.05


class Specialisation(NamedTuple):
    """A version's executable for some calls, and where each of its arguments comes from.

    Two versions may have the same executable, but never the same one of these. It holds no blob,
    so that deleting a function frees its space.
    """

    executable: Executable
    """A batched function's is for one row."""
    constants: tuple[Tensor | None, ...]
    """For each argument, its value if that is a constant."""
    given: tuple[tuple[int, int], ...]
    """The position of each argument that a call gives, and its index among the call's."""
    stored: tuple[tuple[int, str], ...]
    """The position and name of each of the function's tensors that is read."""
    fixed_inputs: tuple[str, ...]


_CACHE = SizedCache[Hashable, Specialisation](_CAPACITY)
_FIXED_INPUTS = SizedCache[Hashable, tuple[str, ...]](1 << 20)
"""For calls whose elements decide a shape, the inputs that have been seen to do so."""
_CHECKED = SizedCache[Hashable, tuple[Hashable, tuple[Form, ...], int]](4 << 20)
"""For calls that fit their ports: their key in the other caches, one row's forms, and the rows."""
_UNDER_WAY: dict[Hashable, threading.Event] = {}


def specialise(
    scheduler: Scheduler,
    published: Published,
    names: Signature,
    forms: tuple[Form, ...],
    arguments: Sequence[Tensor | None],
    context: RunContext,
) -> tuple[Specialisation, int]:
    """Checks a call. Returns what runs it and, if the function is batched, its number of rows.

    `arguments` are the inputs and then the cotangents. None stands for a spec alone.
    """
    checked = _CHECKED.get((published.identity, names, forms))
    key, row_forms, rows = checked or _check(published, names, forms)
    if found := _CACHE.get(key):
        return found, rows

    def read(name: str) -> Array:
        if name not in names.inputs:
            return published.tensors[name].load(context)
        if not (tensor := arguments[names.inputs.index(name)]):
            raise invalid(f"the input {quote(name)} is only a spec, but its elements are needed")
        array = scheduler.to_host(tensor, context)
        return _common_row(name, array) if published.batched else array

    def with_elements(fixed: tuple[str, ...]) -> tuple[Hashable, ...]:
        return key, fixed, *(read(name).tobytes() for name in fixed)

    def cached() -> Specialisation | None:
        fixed = _FIXED_INPUTS.get(key)
        return _CACHE.get(with_elements(fixed) if fixed else key)

    if found := cached():
        return found, rows
    with _alone(key, context):
        if found := cached():
            return found, rows
        preparation = Preparation(scheduler, context)
        with closing(preparation), preparation.running(), compiling("specialise"):
            found = _make(scheduler, published, names, row_forms, read, preparation)
        size, full_key = _size(found), key
        if found.fixed_inputs:
            fixed = tuple(sorted({*found.fixed_inputs, *(_FIXED_INPUTS.get(key) or ())}))
            full_key, size = with_elements(fixed), size + sum(read(x).nbytes for x in fixed)
            _FIXED_INPUTS.put(key, fixed, _key_bytes(names))
        _CACHE.put(full_key, found, size)
    return found, rows


def unused_prefix(function: Function) -> str:
    """Finds text that none of a function's names starts with."""
    prefix, arguments = "%", "".join(function.signature.inputs)
    while prefix.encode() in function.graph or prefix in arguments:
        prefix += prefix
    return prefix


def _check(
    published: Published, names: Signature, forms: tuple[Form, ...]
) -> tuple[Hashable, tuple[Form, ...], int]:
    published.body.ports.check_names(names)
    published.body.ports.check_forms(names.inputs, forms)
    row_forms, rows = forms, 0
    if published.batched:
        rows = count_rows(names, forms)
        row_forms = tuple((dtype, shape[1:], False) for dtype, shape, _ in forms)
    checked = (published.identity, names, row_forms), row_forms, rows
    _CHECKED.put((published.identity, names, forms), checked, _key_bytes(names))
    return checked


def _key_bytes(names: Signature) -> int:
    return 1024 + sum(512 + len(name) for part in names for name in part)


def _common_row(name: str, array: Array) -> Array:
    """The one row that a batched function is specialised for, with its first axis."""
    if not len(array) or (array != array[:1]).any():
        raise invalid(
            f"the elements of the input {quote(name)} decide a shape, so its rows must be equal; "
            "or publish the function without batching"
        )
    return array[:1]


@contextmanager
def _alone(key: Hashable, context: RunContext) -> Iterator[None]:
    """Lets one thread at a time work on a key. Work on other keys goes on."""
    own = threading.Event()
    while (other := _UNDER_WAY.setdefault(key, own)) is not own:
        with Span(context.timing, "queue", "its function to be prepared"):
            other.wait(_POLL_SECONDS)
        if context.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled while its function was compiled")
    try:
        yield
    finally:
        del _UNDER_WAY[key]
        own.set()


def _make(
    scheduler: Scheduler,
    published: Published,
    names: Signature,
    forms: tuple[Form, ...],
    read: Callable[[str], Array],
    allowance: Allowance,
) -> Specialisation:
    def load(name: str) -> Array:
        with allowance.paused():
            return read(name)

    inputs = dict(zip(names.inputs, forms, strict=False))
    # A model is written for a stack of rows, and a graph for one.
    first = (1,) if published.batched and published.kind == "onnx" else ()
    specs = {name: Spec(dtype, first + shape) for name, (dtype, shape, _) in inputs.items()}
    made = published.source.specialise(specs, load, allowance)
    scheduler.limits.check_nodes(count_nodes(graph_pb2.Graph.FromString(made.function.graph)))
    kept = [name for name in made.function.signature.inputs if name not in inputs]
    function = made.function._replace(
        signature=Signature((*inputs, *kept), made.function.signature.outputs)
    )
    ports = [port.name for port in published.outputs]
    if first:
        function = _for_one_row(function, len(inputs), ports)
    function = _selecting(function, names, ports)
    kept_forms = [_kept_form(published, made, name) for name in kept]
    executable = compile(function, (*inputs.values(), *kept_forms, *forms[len(inputs) :]), True)
    if published.batched:
        executable.require_fixed_shapes()
    return _with_arguments(executable, made, dict(enumerate(kept, len(inputs))))


def _kept_form(published: Published, made: Specialised, name: str) -> Form:
    if (constant := made.constants.get(name)) is None:
        return published.tensors[name].spec.form
    return constant.dtype, constant.shape, name in made.weak


def _for_one_row(function: Function, count: int, ports: Sequence[str]) -> Function:
    """Drops the first axis, of size 1, from the first `count` inputs and from every output."""
    prefix, (inputs, outputs, *_) = unused_prefix(function), function.signature
    before = [Node("expand_dims", [prefix + x], {"axis": 0}, [x]) for x in inputs[:count]]
    after = [
        Node("squeeze", [x], {"axis": 0}, [f"{prefix * 2}{index}"], f"the rows of {quote(port)}")
        for index, (x, port) in enumerate(zip(outputs, ports, strict=True))
    ]
    # Serialised messages that are joined are merged.
    head, tail = (write_nodes(nodes).SerializeToString() for nodes in (before, after))
    signature = Signature(
        (*(node.inputs[0] for node in before), *inputs[count:]),
        tuple(node.outputs[0] for node in after),
    )
    return Function(head + function.graph + tail, signature, function.sizes)


def _selecting(function: Function, names: Signature, ports: Sequence[str]) -> Function:
    """Has a function return the outputs and gradients that a call asks for, by its ports' names."""
    inputs = dict(zip(names.inputs, function.signature.inputs, strict=False))
    outputs = dict(zip(ports, function.signature.outputs, strict=True))
    signature = function.signature._replace(
        outputs=tuple(outputs[name] for name in names.outputs),
        cotangents=tuple(outputs[name] for name in names.cotangents),
        wrt=tuple(inputs.get(name, name) for name in names.wrt),
    )
    if absent := [name for name in names.wrt if name not in inputs]:
        raise invalid(f"wrt names {quote(absent[0])}, which is not among the inputs given")
    return function._replace(signature=signature)


def _with_arguments(
    executable: Executable, made: Specialised, kept: Mapping[int, str]
) -> Specialisation:
    """`kept` names the constant or stored tensor at each position that a call does not give."""
    positions = range(len(executable.inputs))
    constants: list[Tensor | None] = [None] * len(positions)
    read, stored = {position for position, _ in executable.reads}, []
    for position, name in kept.items():
        if (constant := made.constants.get(name)) is not None:
            constants[position] = Tensor(view := constant.view())
            # So that no run takes its memory over.
            view.flags.writeable = False
        elif position in read:
            stored.append((position, name))
    given = [position for position in positions if position not in kept]
    pairs = tuple((position, index) for index, position in enumerate(given))
    return Specialisation(executable, tuple(constants), pairs, tuple(stored), made.fixed_inputs)


def _size(made: Specialisation) -> int:
    executable = made.executable
    steps = executable.plan.steps if executable.plan else ()
    constants = sum(each.array.nbytes for each in made.constants if each)
    return graph_bytes(steps, len(executable.inputs)) + len(executable.function.graph) + constants
