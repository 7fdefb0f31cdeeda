"""`client.functions`: publishing, finding, sharing and deleting functions."""

import builtins
import copy
import os
import secrets
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ndwire._arguments import to_operand
from ndwire._arrays import recording
from ndwire._arrays.connection import Connection
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire._functions.draft import Draft
from ndwire._functions.info import FunctionInfo, read_function
from ndwire._functions.onnx_source import is_model_message, read_model, split_model
from ndwire._functions.published import Function, describe
from ndwire._functions.python_source import trace_function
from ndwire._functions.torch_source import export_module, is_module
from ndwire._request_operands import RequestOperands
from ndwire._store.sharing import write_audience
from ndwire._store.text import check_text
from ndwire._transport.retry import retry, through_restarts
from ndwire.errors import error, quote
from ndwire.ops.spec import invalid
from ndwire.v1 import function_pb2

# How long `publish` waits for the server, or for memory that other uploads hold.
_BUDGET = through_restarts(5.0)
_NAME = "a function's name"


def _version_number(version: object) -> int:
    """Checks a `version` argument, and returns it as a request has it."""
    if version is None:
        return 0
    if not isinstance(version, Integral) or not 0 < int(version) < 2**63:
        raise invalid(f"a version is a whole number from 1, or None, not {quote(version)}")
    return int(version)


class Functions:
    """The functions and models that a server keeps on disk under names. It is `client.functions`.

    Example:
        w = np.array([[1.0, 2.0], [3.0, 4.0]])
        client.functions.publish("project", lambda x: x @ w, example=(np.zeros(2),))
        project = client.functions.get("project")
        assert project([1, 1]).tolist() == [4, 6]
        client.functions.delete("project")
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def publish(
        self, name: str, source: Any, example: Any = None, batched: bool = False
    ) -> Function:
        """Stores a function or a model as the name's next version, and returns that `Function`.

        It is on disk when this returns, with the values that its tensors have now.

        Args:
            name: Up to 128 letters, digits, dots, hyphens and underscores.
            source: A Python function that `program` could trace, a `torch.nn.Module`, or an ONNX
                model's path or bytes.
            example: For a function or a module, a tuple of inputs or a mapping of keyword inputs.
                Only their dtypes and shapes are kept.
            batched: Whether callers pass a first axis of independent rows, so that the server may
                merge their calls. A Python function and its example are then for one row.
        """
        request = function_pb2.PublishFunctionRequest(
            name=check_text(name, _NAME), batched=bool(batched), request_id=secrets.token_hex(16)
        )
        deadline = Deadline()
        draft = self._draft(source, example, bool(batched))
        if remote := [x for x in draft.tensors.values() if isinstance(x, Value)]:
            recording.export(remote).wait(remote, deadline)

        def attempt() -> function_pb2.PublishFunctionResponse:
            with RequestOperands(
                self._connection.transfers, deadline, may_be_stored=True
            ) as operands:
                if isinstance(draft.source, bytes):
                    model = to_operand(np.frombuffer(draft.source, np.uint8), "the model")
                    operands.write(request.onnx, model)
                else:
                    request.graph.CopyFrom(draft.source)
                for key, tensor in sorted(draft.tensors.items(), key=lambda x: x[1].spec.nbytes):
                    operands.write(request.tensors[key], tensor)
                reply = function_pb2.PublishFunctionResponse
                return self._connection.transport.unary("PublishFunction", request, reply, deadline)

        info = read_function(retry(attempt, _BUDGET, deadline).function)
        return Function(self._connection, info, is_pinned=True)

    def _draft(self, source: Any, example: Any, batched: bool) -> Draft:
        if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            return read_model(source)
        if is_module(source):
            return export_module(source, example, batched)
        if callable(source):
            return trace_function(source, example, self._connection.session(Deadline()))
        if is_model_message(source):
            return split_model(copy.deepcopy(source), None)
        raise invalid(
            "the source must be a Python function, a torch.nn.Module, or an ONNX model's path or "
            f"bytes, not {quote(source)}"
        )

    def get(self, name: str, version: int | None = None) -> Function:
        """Returns a published function as a `Function`. "ada/embed" is one that ada shares.

        Without a `version`, each call runs the version that is then the newest. An unknown name or
        version raises `NotFound`.
        """
        name, number = check_text(name, _NAME), _version_number(version)
        info = describe(self._connection, name, number, Deadline())
        return Function(self._connection, info, is_pinned=bool(number))

    def list(self) -> builtins.list[FunctionInfo]:
        """Returns a `FunctionInfo` for the newest version of each function that you may call."""
        request, found = function_pb2.ListFunctionsRequest(), builtins.list[FunctionInfo]()
        while True:
            reply = function_pb2.ListFunctionsResponse
            page = self._connection.transport.unary("ListFunctions", request, reply, Deadline())
            found += map(read_function, page.functions)
            request.page_token = page.next_page_token
            if not request.page_token:
                return found

    def delete(self, name: str, version: int | None = None) -> None:
        """Removes one of your functions, or one version of it. Calls and jobs under way go on.

        An unknown name or version raises `NotFound`, and so does another tenant's function.
        """
        # The reply cannot tell, since a repeated request finds that its work has been done.
        if "/" in self.get(name, version).name:
            raise error("NO_SUCH_FUNCTION", f"{quote(name)} is not yours, so you cannot delete it")
        request = function_pb2.DeleteFunctionRequest(name=name, version=_version_number(version))
        reply = function_pb2.DeleteFunctionResponse
        self._connection.transport.unary("DeleteFunction", request, reply, Deadline())

    def share(self, name: str, to: str | Iterable[str] | None) -> None:
        """Says who else may call every version of one of your functions, and read its tensors.

        `to` is a tenant's name, a list of them, or "*" for everyone. It replaces the earlier
        choice, so an empty list ends the sharing.
        """
        request = function_pb2.ShareFunctionRequest(
            name=check_text(name, _NAME), audience=write_audience(to)
        )
        reply = function_pb2.ShareFunctionResponse
        self._connection.transport.unary("ShareFunction", request, reply, Deadline())
