"""Seeded malformed requests for ndwire's own decoder and validator, made by spoiling good ones."""

import math
import random
from collections import Counter
from contextlib import suppress

import grpc
import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

from ndwire.ops import CATALOGUE, find_op
from ndwire.v1 import function_pb2, job_pb2, run_pb2, session_pb2, stream_pb2
from ndwire.v1.function_service_pb2_grpc import FunctionServiceStub
from ndwire.wire.attributes import write_attribute
from ndwire.wire.services import PATHS, SERVICES
from support.op_table import TABLE
from support.servers import operand, tensor

# With these, any request that is admitted ends soon.
FLAGS = (
    "--memory-limit=64MiB",
    "--max-work=0.2s",
    "--max-power-iters=100",
    "--memory-wait=0",
    "--lease=2s",
)

INTEGERS = [
    0,
    1,
    -1,
    2,
    -2,
    3,
    5,
    31,
    33,
    64,
    255,
    2**16,
    2**31 - 1,
    -(2**31),
    2**32,
    2**40,
    2**62,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
]
FLOATS = [0.0, -0.0, 0.5, -1.0, 1e-320, 1e308, -1e308, 2.0**63, math.inf, -math.inf, math.nan]
TEXTS = [
    "",
    "x",
    "y",
    "out",
    "0",
    "x0",
    "\0",
    "é" * 600,
    "../x",
    "cuda",
    "cpu",
    "ij,jk",
    "...->",
    "inf",
    "-1",
]
TEXTS += sorted(
    {each.name for op in CATALOGUE.values() for each in (*op.inputs, *op.attributes, *op.outputs)}
)
METHODS = [method for service in SERVICES.values() for method in service.methods]


def scalar(rng, field):
    if field.type == Field.TYPE_STRING:
        return rng.choice(list(CATALOGUE) if field.name == "op" and rng.random() < 0.9 else TEXTS)
    if field.type == Field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 4, 8, 24, 48]))
    if field.type == Field.TYPE_BOOL:
        return rng.random() < 0.5
    if field.type == Field.TYPE_ENUM:
        return rng.randrange(-1, 18)
    if field.name == "seconds":
        return rng.choice([0, -1, math.nan, 0.001])
    return rng.choice(FLOATS if field.type == Field.TYPE_DOUBLE else INTEGERS)


def children(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.is_repeated:
            yield from children(value)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for each in value:
                yield from children(each)
        elif field.message_type and field.message_type.fields_by_name["value"].message_type:
            for key in sorted(value):
                yield from children(value[key])


def spoil(rng, message, depth=0):
    """Changes, adds or drops one thing."""
    if not (fields := message.DESCRIPTOR.fields):
        return
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.6 else fields)
    value = getattr(message, field.name)
    try:
        if field in present and rng.random() < 0.15:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key = rng.choice(TEXTS)
            if field.message_type.fields_by_name["value"].message_type:
                spoil(rng, value[key], depth + 1)
            else:
                value[key] = rng.choice(TEXTS)
        elif field.message_type:
            for _ in range(2 if depth < 4 else 0):
                spoil(rng, value.add() if field.is_repeated else value, depth + 1)
        elif not field.is_repeated:
            setattr(message, field.name, scalar(rng, field))
        elif value and rng.random() < 0.6:
            value[rng.randrange(len(value))] = scalar(rng, field)
        else:
            value.extend([scalar(rng, field)] * rng.choice([1, 1, 2, 40]))
    except ValueError:
        # The number does not fit the field.
        return


class Fuzzer:
    def __init__(self, raw, seed):
        self.raw, self.rng, self.outcomes = raw, random.Random(seed), Counter()
        self.session = raw.open(600)
        self._calls = {}

    def good_call(self):
        index = self.rng.randrange(len(TABLE))
        row = TABLE[index]
        dtype = self.rng.choice(row.dtypes)
        if (index, dtype) not in self._calls:
            op, inputs = find_op(row.op).taking(len(row.inputs)), row.draw(dtype)
            call = run_pb2.CallRequest(
                op=row.op, inputs=dict(zip(op.input_names, map(operand, inputs), strict=False))
            )
            for name, value in op.coerce(row.attrs).items():
                write_attribute(call.attributes[name], value)
            self._calls[index, dtype] = call, op, operand(row.expected(inputs)[0])
        good, op, cotangent = self._calls[index, dtype]
        call = run_pb2.CallRequest()
        call.CopyFrom(good)
        if self.rng.random() < 0.25:
            call.gradient.cotangents[op.output_names[0]].CopyFrom(cotangent)
            call.gradient.wrt.extend(op.input_names[:1])
        if op.attributes and self.rng.random() < 0.5:
            spoil(self.rng, call.attributes[self.rng.choice(op.attributes).name])
        if call.inputs and self.rng.random() < 0.3:
            shape = self.rng.choices([0, 1, 2, 3], k=self.rng.randrange(4))
            values = np.resize(self.rng.choices(FLOATS + INTEGERS[:8], k=3), shape)
            with np.errstate(all="ignore"):
                other = values.astype(self.rng.choice(TABLE[0].dtypes))
            call.inputs[self.rng.choice(sorted(call.inputs))].CopyFrom(operand(other))
        return call, op

    def good_messages(self):
        """A method, and its messages."""
        rng = self.rng
        call, op = self.good_call()
        names = [name for name in op.input_names if name in call.inputs]
        outputs = list(op.output_names)
        graph = {
            "nodes": [
                {
                    "op": call.op,
                    "inputs": names,
                    "outputs": outputs,
                    "attributes": dict(call.attributes),
                }
            ]
        }
        kind = rng.random()
        if kind < 0.45:
            return "Call", [call]
        if kind < 0.65:
            return "Run", [
                run_pb2.RunRequest(
                    graph=graph, inputs=dict(call.inputs), outputs=outputs, gradient=call.gradient
                )
            ]
        if kind < 0.8:
            tensors = [call.inputs[name].tensor for name in names]
            inputs = [
                {"name": n, "spec": {"dtype": t.dtype, "shape": t.shape}}
                for n, t in zip(names, tensors, strict=True)
            ]
            made = [*range(100, 100 + len(outputs))]
            commands = [{"put": {"id": n + 1, "tensor": t}} for n, t in enumerate(tensors)] + [
                {"define": {"hash": b"h", "graph": graph, "inputs": inputs, "outputs": outputs}},
                {"run": {"hash": b"h", "input_ids": range(1, len(names) + 1), "output_ids": made}},
                {"fetch": {"ids": made}},
            ]
            numbered = [{"number": n + 1, **each} for n, each in enumerate(commands)]
            return "Session", [
                stream_pb2.SessionRequest(session_id=self.raw.open(), commands=numbered)
            ]
        if kind < 0.85:
            data = tensor(np.ones((2, 3), "f4")).data
            header = self.raw.header(self.session, "f4", [2, 3])
            return "Upload", [header, session_pb2.UploadRequest(chunk=data)]
        if kind < 0.9:
            group = {
                "graph": "g",
                "positions": [0],
                "inputs": [call.inputs[name] for name in names],
            }
            job = job_pb2.SubmitJobRequest(
                request_id=str(rng.random()),
                graphs={"g": {"graph": graph, "item_inputs": names, "outputs": outputs}},
                batch={"keys": ["k"], "groups": [group]},
                last=True,
            )
            return "SubmitJob", [job]
        if kind < 0.94:
            return self.function_messages(call, graph, outputs)
        method = rng.choice(METHODS)
        return method.name, [GetMessageClass(method.input_type)()]

    def function_messages(self, call, graph, outputs):
        """Publishes a call's op, of which some inputs become the function's own tensors."""
        rng, names = self.rng, sorted(call.inputs)
        given = {name: call.inputs[name].tensor for name in names[: rng.choice([1, 9])]}
        ports = [{"name": name, "dtype": x.dtype, "shape": x.shape} for name, x in given.items()]
        publish = function_pb2.PublishFunctionRequest(
            name="f",
            graph={"graph": graph, "inputs": ports, "outputs": outputs},
            tensors={name: call.inputs[name] for name in names if name not in given},
            batched=rng.random() < 0.5,
        )
        if (kind := rng.random()) < 0.3:
            return "PublishFunction", [publish]
        with suppress(grpc.RpcError):
            FunctionServiceStub(self.raw.channel).PublishFunction(publish)
        for x in (*given.values(), *(each.tensor for each in call.gradient.cotangents.values())):
            if publish.batched:
                x.shape.insert(0, 2)
                x.data *= 2
        fields = {"name": "f", "inputs": {name: {"tensor": x} for name, x in given.items()}}
        if kind < 0.5:
            expand = function_pb2.ExpandFunctionRequest(session_id=self.session, **fields)
            return "ExpandFunction", [expand]
        return "CallFunction", [function_pb2.CallFunctionRequest(gradient=call.gradient, **fields)]

    def send_one(self):
        rng = self.rng
        method, messages = self.good_messages()
        session = messages[0].session_id if method == "Session" else ""
        for _ in range(rng.choice([1, 1, 2, 4])):
            spoil(rng, rng.choice(list(children(rng.choice(messages)))))
        frames = [bytearray(each.SerializeToString(deterministic=True)) for each in messages]
        if rng.random() < 0.1 and (frame := rng.choice(frames)):
            at = rng.randrange(len(frame))
            frame[at : at + rng.choice([0, 1, 1, 1000])] = rng.randbytes(rng.choice([0, 1, 3]))
        try:
            replies = list(
                self.raw.channel.stream_stream(PATHS[method])(map(bytes, frames), timeout=30)
            )
            outcome = "INTERNAL" if any(b"INTERNAL" in reply for reply in replies) else "OK"
        except grpc.RpcError as failure:
            is_ours = "ndwire-request-id" in dict(failure.trailing_metadata() or ())
            outcome = failure.code().name if is_ours else f"unexplained {failure.code().name}"
        if session:
            self.raw.close(session)
        self.outcomes[outcome] += 1
        allowed = ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED")
        return None if outcome in allowed else f"{outcome} from {method}: {str(messages)[:1500]}"

    def run(self, count):
        """The requests that were mishandled."""
        return [fault for _ in range(count) if (fault := self.send_one())]
