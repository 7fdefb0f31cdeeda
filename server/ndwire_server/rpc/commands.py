"""The commands of a `Session` stream, applied to its session."""

from collections.abc import Callable

from ndwire.errors import Error, error, within
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import stream_pb2
from ndwire.wire.graphs import Immediate, read_nodes
from ndwire.wire.tensors import decode_spec, read_scalar, read_tensor, spec_of
from ndwire_server.base import logs
from ndwire_server.base.tensor import Tensor
from ndwire_server.scheduler.executor import Executor
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.scheduler.program import Program
from ndwire_server.sessions.dataflow import Scheduler, cancel, when_ready
from ndwire_server.sessions.session import Run, Session, Slot

# Far above what the SDK keeps open in one session.
_MAX_RUNS = _MAX_PROGRAMS = 4096


def _program(define: stream_pb2.DefineCommand, limits: WorkLimits) -> Program | Error:
    try:
        limits.check_nodes(len(define.graph.nodes))
        inputs = {}
        for each in define.inputs:
            spec = decode_spec(each.spec)
            if each.name in inputs:
                raise error("BAD_GRAPH", "two inputs have one name")
            kind = Immediate if each.scalar else Spec
            inputs[each.name] = kind(spec.dtype, spec.shape, each.weak)
        return Program(read_nodes(define.graph), inputs, list(define.outputs))
    except Error as cause:
        return within("", cause)


class Commands:
    """`answer` is called with a fetch and its slots, once they are filled."""

    def __init__(
        self,
        session: Session,
        scheduler: Scheduler,
        executor: Executor,
        answer: Callable[[stream_pb2.Command, list[Slot]], None],
    ) -> None:
        self._session = session
        self._scheduler = scheduler
        self._executor = executor
        self._answer = answer

    def apply(self, command: stream_pb2.Command) -> None:
        session = self._session
        action = command.WhichOneof("action")
        # What takes long, or may wait, is done before the lock is taken.
        is_new = command.number > session.received
        limits = self._executor.limits
        program = _program(command.define, limits) if is_new and action == "define" else None
        tensor = self._tensor(command.put) if is_new and action == "put" else None
        tiny_run = None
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
                tiny_run = self._submit(command.run)
            elif action == "free":
                session.free(command.free.ids)
                for key in command.free.hashes:
                    session.programs.pop(key, None)
            elif action == "cancel":
                cancel(map(session.slot, command.cancel.ids))
            else:
                raise error("BAD_MESSAGE", f"command {command.number} has no known action")
            session.received = max(session.received, command.number)
        if tiny_run:
            self._scheduler.perform(session, tiny_run)

    def _tensor(self, put: stream_pb2.PutCommand) -> Tensor | Error:
        try:
            array = read_tensor(put.tensor)
            self._executor.memory.admit(array, f"a put of {spec_of(array)}", self._session.tenant)
            return self._executor.hold(array)
        except Error as cause:
            logs.failure("Session.put", self._session.tenant, cause)
            return within("", cause)

    def _submit(self, command: stream_pb2.RunCommand) -> Run | None:
        session = self._session
        _require_room(len(session.runs), _MAX_RUNS, "runs are unfinished")
        # Looked up first, so that a run cannot wait for its own output.
        held = list(map(session.slot, command.input_ids))
        outputs = session.promise(command.output_ids)
        try:
            run = self._bind(command, held, outputs)
        except Error as cause:
            logs.failure("Session.run", session.tenant, cause)
            for slot in outputs:
                slot.value = within("", cause)
            return None
        return run if self._scheduler.submit(session, run) else None

    def _bind(self, command: stream_pb2.RunCommand, held: list[Slot], outputs: list[Slot]) -> Run:
        program = self._session.programs.get(command.hash)
        if program is None:
            raise error("NO_SUCH_GRAPH", "the session has no graph with that hash; define it")
        if isinstance(program, Error):
            raise within("", program)
        is_scalar = [isinstance(value, Immediate) for value in program.inputs]
        takes = (is_scalar.count(False), is_scalar.count(True), len(program.outputs))
        if (given := (len(held), len(command.scalars), len(outputs))) != takes:
            raise invalid(f"the graph has (tensors, scalars, outputs) of {takes}, not {given}")
        tensors, scalars = iter(held), map(read_scalar, command.scalars)
        inputs = [Slot(Tensor(next(scalars))) if each else next(tensors) for each in is_scalar]
        return Run(program, inputs, outputs, command.device)


def _require_room(count: int, limit: int, what: str) -> None:
    if count >= limit:
        raise error("SERVER_BUSY", f"{limit} {what} in this session")
