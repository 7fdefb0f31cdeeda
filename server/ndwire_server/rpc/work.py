"""`Call`, `Run` and `CallFunction`: from a request's bytes to the scheduler, and to a reply."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ndwire._cache import SizedCache
from ndwire.errors import Error, error, quote, within
from ndwire.graph.function import Signature, single_op
from ndwire.ops import find_op
from ndwire.ops.spec import Form, invalid
from ndwire.v1 import function_pb2, run_pb2, tensor_pb2
from ndwire.wire import codec
from ndwire.wire.attributes import read_attributes
from ndwire.wire.codec import Key, Outline
from ndwire.wire.graphs import count_nodes, write_nodes
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.executable import compile
from ndwire_server.compiler.function import Function
from ndwire_server.functions.calling import run_function
from ndwire_server.functions.published import Published
from ndwire_server.rpc.operands import Operands
from ndwire_server.rpc.results import check_form, pack_results
from ndwire_server.scheduler.calls import call
from ndwire_server.sessions.session import Session
from ndwire_server.storage.lazy import LazyTensor


class _Translation(NamedTuple):
    """A request without its operands, as a function."""

    function: Function
    names: Signature
    """What the request calls the function's arguments and results."""
    results: list[Key]
    """What the reply calls each of the function's results."""
    name_bytes: int
    op: str
    """A `Call`'s op, as the request names it."""


_TRANSLATIONS: SizedCache[Hashable, _Translation] = SizedCache(4 << 20)


def _call_function(head: run_pb2.CallRequest, names: Signature) -> tuple[Function, Signature]:
    op = find_op(head.op)
    try:
        read_attributes(head.attributes)
    except Error as cause:
        raise within(op.name, cause) from None
    names = names._replace(outputs=names.outputs or op.output_names)
    node, signature = single_op(op, {}, names)
    graph = write_nodes([node])
    graph.nodes[0].attributes.MergeFrom(head.attributes)
    return Function.of(graph, signature), names


def _run_function(head: run_pb2.RunRequest, names: Signature) -> tuple[Function, Signature]:
    if not names.outputs and not names.wrt:
        raise invalid("the request asks for no outputs and no gradients")
    return Function.of(head.graph, names), names


def _published_function(
    published: Published, head: object, names: Signature
) -> tuple[Function, Signature]:
    """A published function has no graph until its inputs are known."""
    names = names._replace(outputs=names.outputs or tuple(x.name for x in published.outputs))
    return Function(b"", names), names


def _translate(
    key: Hashable,
    outline: Outline[Any],
    to_function: Callable[[Any, Signature], tuple[Function, Signature]],
) -> _Translation:
    head = outline.head
    names = Signature(
        inputs=tuple(name for role, name in outline.slots if role == "input"),
        outputs=tuple(dict.fromkeys(head.outputs)),
        cotangents=tuple(name for role, name in outline.slots if role == "cotangent"),
        wrt=tuple(dict.fromkeys(head.gradient.wrt)),
    )
    function, names = to_function(head, names)
    if head.gradient.omit_outputs:
        if not names.wrt:
            raise invalid("omit_outputs needs a gradient to return instead")
        names = names._replace(outputs=())
        function = function._replace(signature=function.signature._replace(outputs=()))
    results = [("output", name) for name in names.outputs] + [("gradient", x) for x in names.wrt]
    name_bytes = sum(len(name.encode()) for _, name in results)
    translation = _Translation(function, names, results, name_bytes, getattr(head, "op", ""))
    size = 1024 + 3 * len(outline.head_bytes)
    size += sum(256 + 2 * len(name) for _, name in (*outline.slots, *results))
    # A request that names a session is seldom made twice.
    if size < _TRANSLATIONS.capacity // 8 and not head.options.session_id:
        _TRANSLATIONS.put(key, translation, size)
    return translation


@lru_cache
def _response_head(device: str, version: int) -> bytes:
    """With no version, it is the head of a `CallResponse` and of a `RunResponse` too."""
    return function_pb2.CallFunctionResponse(device=device, version=version).SerializeToString()


class Work(Operands):
    """Serves one `Call`, `Run` or `CallFunction`."""

    _session: Session | None = None
    _result_form = run_pb2.RESULT_FORM_UNSPECIFIED

    def call(self, serialised: bytes) -> bytes:
        return self._answer(*codec.CALL_REQUEST.decode(serialised), _call_function)

    def run(self, serialised: bytes) -> bytes:
        outline, operands = codec.RUN_REQUEST.decode(serialised)
        self.resources.scheduler.limits.check_nodes(count_nodes(outline.head.graph))
        return self._answer(outline, operands, _run_function)

    def call_function(self, serialised: bytes) -> bytes:
        outline, operands = codec.FUNCTION_REQUEST.decode(serialised)
        head = outline.head
        published = self.resources.functions.find(self.tenant, head.name, head.version)
        arguments, forms = self._begin(outline, operands)
        key = published.identity, outline.head_bytes, outline.slots
        _, names, results, name_bytes, _ = _TRANSLATIONS.get(key) or _translate(
            key, outline, partial(_published_function, published)
        )
        scheduler = self.resources.scheduler
        ran = run_function(scheduler, published, names, forms, arguments, self.context)
        return self._reply(*ran, results, name_bytes, published.version)

    def _answer(self, outline: Outline[Any], operands: list[Any], to_function: Any) -> bytes:
        arguments, forms = self._begin(outline, operands)
        key = to_function, outline.head_bytes, outline.slots
        function, _, results, name_bytes, op = _TRANSLATIONS.get(key) or _translate(
            key, outline, to_function
        )
        executable = compile(function, forms)
        self.context.timing.subject = op or executable, forms
        ran = call(self.resources.scheduler, executable, arguments, self.context)
        return self._reply(*ran, results, name_bytes)

    def _begin(
        self, outline: Outline[Any], operands: list[Any]
    ) -> tuple[list[Tensor | None], tuple[Form, ...]]:
        """Applies the options. Returns the inputs and then the cotangents, and their forms."""
        head, _, slots, known_forms = outline
        if head.HasField("options"):
            self._apply(head.options)
        if not self._session:
            self.rpc.refuse_if_draining()
        forms: Any = known_forms
        if None in forms:
            arguments, forms = self._resolve(outline, operands)
        else:
            arguments = list(map(Tensor, operands))
        # The codec gives the cotangents first, and a function takes them last.
        if slots and slots[0][0] == "cotangent":
            count = sum([role == "cotangent" for role, _ in slots])
            return arguments[count:] + arguments[:count], forms[count:] + forms[:count]
        return arguments, forms

    def _reply(
        self, device: str, results: list[Tensor], keys: list[Key], name_bytes: int, version: int = 0
    ) -> bytes:
        if self.context.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled")
        packed = pack_results(results, self._result_form, name_bytes, self._hold)
        head = _response_head(device, version)
        return codec.RESPONSE.encode(head, list(zip(keys, packed, strict=True)))

    def _apply(self, options: run_pb2.RunOptions) -> None:
        check_form(form := options.result_form)
        self._session = self.session(options.session_id) if options.session_id else None
        keep = form == run_pb2.RESULT_FORM_HANDLE
        self.context = self.context._replace(device=options.device, keep=keep)
        self._result_form = form
        if options.HasField("profile"):
            self.profile(options.profile)

    def _resolve(
        self, outline: Outline[Any], operands: list[Any]
    ) -> tuple[list[Tensor | None], tuple[Form, ...]]:
        """Finds each operand's tensor, or None for one that is only a spec, and its form."""
        tensors: list[Tensor | None] = []
        forms = []
        for (role, name), known, operand in zip(
            outline.slots, outline.forms, operands, strict=True
        ):
            try:
                form, tensor = (known, Tensor(operand)) if known else self.argument(operand)
            except Error as cause:
                op = getattr(outline.head, "op", "")
                raise within(op, within(f"{role} {quote(name)}", cause)) from None
            tensors.append(tensor)
            forms.append(form)
        # Their messages hold a second copy of the elements.
        operands.clear()
        return tensors, tuple(forms)

    def _hold(self, index: int, value: Tensor | LazyTensor) -> tensor_pb2.Handle:
        assert isinstance(value, Tensor)
        self._session = session = self._session or self.resources.sessions.open(self.tenant)
        self.resources.scheduler.memory.charge(value.array, self.tenant)
        return tensor_pb2.Handle(session_id=session.id, id=session.hold(value))
