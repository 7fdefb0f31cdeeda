"""Ops and jobs, as messages."""

from ndwire.ops.attributes import Attribute
from ndwire.ops.record import Op
from ndwire.v1 import catalogue_pb2, job_pb2
from ndwire.wire.attributes import write_attribute
from ndwire.wire.jobs import FINAL, STATES
from ndwire_server.jobs.queue import Queue
from ndwire_server.storage.tables import Job


def _attribute(attribute: Attribute) -> catalogue_pb2.AttributeInfo:
    info = catalogue_pb2.AttributeInfo(
        name=attribute.name,
        doc=attribute.doc,
        type=catalogue_pb2.AttributeType.Value(f"ATTRIBUTE_TYPE_{attribute.type.upper()}"),
        required=attribute.required,
        choices=attribute.choices,
    )
    if attribute.default is not None:
        write_attribute(info.default_value, attribute.default)
    return info


def describe_op(op: Op) -> catalogue_pb2.OpInfo:
    return catalogue_pb2.OpInfo(
        name=op.name,
        summary=op.summary,
        doc=op.doc,
        inputs=[
            catalogue_pb2.InputInfo(
                name=port.name,
                doc=port.doc,
                optional=port.optional,
                differentiable=port.differentiable,
                variadic=port.variadic,
            )
            for port in op.inputs
        ],
        attributes=map(_attribute, op.attributes),
        outputs=[
            catalogue_pb2.OutputInfo(name=port.name, doc=port.doc, variadic=port.variadic)
            for port in op.outputs
        ],
        cpu_only=op.cpu_only,
    )


def describe_job(job: Job, queue: Queue) -> job_pb2.Job:
    is_final = job.state in FINAL
    seconds_left, obstacle = (0.0, None) if is_final else queue.status(job)
    message = job_pb2.Job(
        id=job.id,
        name=job.name,
        state=STATES[job.state],
        priority=job.priority,
        items=job.items,
        succeeded=job.succeeded,
        failed=job.failed,
        created_time=job.created,
        finished_time=job.updated if is_final else None,
        seconds_left=seconds_left,
        output=job.output,
        tenant=job.tenant,
        started_time=job.started,
        retry_of=job.retry_of or "",
    )
    if obstacle:
        message.obstacle.reason, message.obstacle.message = obstacle.reason or "", str(obstacle)
    return message
