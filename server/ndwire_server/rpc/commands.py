"""The commands of a `Session` stream, applied to its session."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from ndwire.errors import Error, error, within
from ndwire.graph.function import Signature
from ndwire.ops.dtypes import FLOAT64, INT64
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import stream_pb2
from ndwire.wire.graphs import count_nodes, packing
from ndwire.wire.headers import from_message
from ndwire.wire.tensors import decode_spec, read_scalar, read_tensor, spec_of
from ndwire_server.base import logs
from ndwire_server.base.context import RunContext
from ndwire_server.base.requests import record_failure
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Timing
from ndwire_server.compiler.executable import compile
from ndwire_server.compiler.function import Function
from ndwire_server.rpc.operands import Resources
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.sessions.dataflow import Dataflow, accept, cancel, mismatch, when_ready
from ndwire_server.sessions.profiles import Profiled
from ndwire_server.sessions.session import Program, Run, Session, Slot
from ndwire_server.storage.lazy import LazyTensor

# Far above what the SDK keeps open in one session.
_MAX_RUNS = _MAX_PROGRAMS = 4096


def _program(define: stream_pb2.DefineCommand, limits: WorkLimits) -> Program | Error:
    """Translates a definition to a function, and compiles that."""
    try:
        limits.check_nodes(count_nodes(define.graph))
        signature = Signature(
            inputs=tuple([each.name for each in define.inputs]), outputs=tuple(define.outputs)
        )
        forms = tuple([(*decode_spec(each.spec).form[:2], each.weak) for each in define.inputs])
        executable = compile(Function.of(define.graph, signature), forms, is_held=True)
        executable.require_fixed_shapes()
        pairs = list(zip(executable.inputs, define.inputs, strict=True))
        tensors = [value for value, each in pairs if not each.scalar]
        scalars = [value for value, each in pairs if each.scalar]
        layout = packing(scalars)
        unread = set(executable.inputs).difference([value for _, value in executable.reads])
        return Program(executable, tensors, scalars, layout.size if layout else None, unread)
    except Error as cause:
        return within("", cause)


class Commands:
    """Applies commands to a session. `answer` gets each fetch once its slots are filled."""

    def __init__(
        self,
        session: Session,
        dataflow: Dataflow,
        resources: Resources,
        context: RunContext,
        answer: Callable[[stream_pb2.Command, list[Slot]], None],
    ) -> None:
        self._session = session
        self._dataflow = dataflow
        self._resources, self._scheduler = resources, resources.scheduler
        self._context = context
        self._answer = answer
        self._unstarted: Run | None = None
        self._stream_id = logs.current.request_id

    def apply(self, command: stream_pb2.Command) -> None:
        """Applies one command. Call `start_run` after the last one of a message."""
        session = self._session
        action = command.WhichOneof("action")
        # A run starts after the frees that follow it, so that it can take over those inputs.
        if action not in ("free", "define"):
            self.start_run()
        logs.current.request_id = request_id = self._stream_id
        if command.HasField("headers"):
            headers = from_message(command.headers, logs.headers_of(request_id))
            logs.current.request_id = logs.tagged(request_id, headers)
        # What takes long, or may wait, is done before the lock is taken.
        is_new = command.number > session.received
        program = self._define(command) if is_new and action == "define" else None
        tensor = self._tensor(command.put) if is_new and action == "put" else None
        with session.lock:
            session.require_open()
            if not 0 < command.number <= session.received + 1:
                raise error(
                    "BAD_MESSAGE", f"command {command.number} came after {session.received}"
                )
            if action == "fetch":
                slots = list(map(session.slot, command.fetch.ids))
                when_ready(slots, lambda: self._answer(command, slots))
            elif command.number <= session.received:
                return
            elif action == "put":
                session.promise([command.put.id])[0].value = tensor
            elif program is not None:
                _require_room(len(session.programs), _MAX_PROGRAMS, "graphs are defined")
                session.programs[command.define.hash] = program
            elif action == "run":
                self._unstarted = self._submit(command.run, self._profiled(command))
            elif action == "free":
                session.free(command.free.ids)
                for key in command.free.hashes:
                    session.programs.pop(key, None)
            elif action == "cancel":
                cancel(map(session.slot, command.cancel.ids))
            else:
                raise error("BAD_MESSAGE", f"command {command.number} has no known action")
            session.received = max(session.received, command.number)

    def start_run(self) -> None:
        """Starts the latest run, if that has not been done."""
        if run := self._unstarted:
            self._unstarted = None
            self._dataflow.start(self._session, run)

    def _profiled(self, command: stream_pb2.Command) -> Profiled | None:
        if not command.HasField("profile"):
            return None
        return self._resources.profiles.find(self._session.tenant, command.profile)

    def _define(self, command: stream_pb2.Command) -> Program | Error:
        profiled = self._profiled(command)
        with profiled.whole(Timing()) if profiled else nullcontext():
            return _program(command.define, self._scheduler.limits)

    def _tensor(self, put: stream_pb2.PutCommand) -> Tensor | LazyTensor | Error:
        try:
            if put.HasField("file"):
                return self._resources.file(put.file, self._context)
            array = read_tensor(put.tensor)
            self._scheduler.memory.admit(array, f"a put of {spec_of(array)}", self._session.tenant)
            return self._scheduler.hold(array, self._session.tenant)
        except Error as cause:
            record_failure("Session.put", self._session.tenant, cause)
            return within("", cause)

    def _submit(self, command: stream_pb2.RunCommand, profiled: Profiled | None) -> Run | None:
        session = self._session
        _require_room(len(session.runs), _MAX_RUNS, "runs are unfinished")
        # Looked up first, so that a run cannot wait for its own output.
        held = list(map(session.slot, command.input_ids))
        outputs = session.promise(command.output_ids)
        try:
            run = self._bind(command, held, outputs)
        except Error as cause:
            record_failure("Session.run", session.tenant, cause)
            for slot in outputs:
                slot.value = within("", cause)
            return None
        if profiled:
            run.profiled = profiled
            profiled.begin(run.timing)
        accept(session, run)
        return run

    def _bind(self, command: stream_pb2.RunCommand, held: list[Slot], outputs: list[Slot]) -> Run:
        program = self._session.programs.get(command.hash)
        if program is None:
            raise error("NO_SUCH_GRAPH", "the session has no graph with that hash; define it")
        if isinstance(program, Error):
            raise within("", program)
        packed = command.packed_scalars
        if packed and (command.scalars or len(packed) != program.packed_bytes):
            raise invalid("packed_scalars must hold every scalar, and each be int64 or float64")
        takes = (len(program.tensors), len(program.scalars), len(program.executable.outputs))
        if (given := (len(held), len(command.scalars) or len(packed) // 8, len(outputs))) != takes:
            raise invalid(f"the graph has (tensors, scalars, outputs) of {takes}, not {given}")
        scalars = _unpack(packed, program) if packed else _read_scalars(command, program)
        for value in program.unread:
            scalars.pop(value, None)
        return Run(program, held, scalars, outputs, command.device)


def _unpack(packed: bytes, program: Program) -> dict[Spec, Tensor]:
    """Makes each packed scalar a view of the bytes. A loop's batch may have hundreds."""
    floats, ints = np.frombuffer(packed, FLOAT64), np.frombuffer(packed, INT64)
    return {
        value: tuple.__new__(Tensor, ((ints if value.dtype == INT64 else floats)[i, ...], None))
        for i, value in enumerate(program.scalars)
    }


def _read_scalars(command: stream_pb2.RunCommand, program: Program) -> dict[Spec, Tensor]:
    scalars = {}
    for value, array in zip(program.scalars, map(read_scalar, command.scalars), strict=True):
        if value not in program.unread and (fault := mismatch(value, array)):
            raise fault
        scalars[value] = Tensor(array)
    return scalars


def _require_room(count: int, limit: int, what: str) -> None:
    if count >= limit:
        raise error("SERVER_BUSY", f"{limit} {what} in this session")
