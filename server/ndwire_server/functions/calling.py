"""Runs a published function on some tensors, for `CallFunction` and the inference protocol."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from ndwire.errors import Error, quote, within
from ndwire.graph.function import Signature
from ndwire.ops.dtypes import promote
from ndwire.ops.spec import Form, invalid
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.functions.published import Published
from ndwire_server.functions.specialising import Specialisation, specialise
from ndwire_server.scheduler.calls import call
from ndwire_server.scheduler.scheduler import Scheduler

_IS_WEAK = itemgetter(2)


def call_function(
    scheduler: Scheduler,
    published: Published,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    context: RunContext,
) -> tuple[str, dict[str, Tensor]]:
    """Returns the device that it ran on, and the outputs by name. Naming none asks for all."""
    wanted = dict.fromkeys(outputs or [port.name for port in published.outputs])
    # In the codec's order, so that the calls of either protocol may run together.
    names = Signature(tuple(sorted(inputs)), tuple(wanted))
    arguments = [inputs[name] for name in names.inputs]
    forms = tuple([(x.array.dtype, x.array.shape, False) for x in arguments])
    device, results = run_function(scheduler, published, names, forms, arguments, context)
    return device, dict(zip(wanted, results, strict=True))


def run_function(
    scheduler: Scheduler,
    published: Published,
    names: Signature,
    forms: tuple[Form, ...],
    arguments: Sequence[Tensor | None],
    context: RunContext,
) -> tuple[str, list[Tensor]]:
    """Takes the inputs and then the cotangents, and gives the outputs and then the gradients."""
    try:
        forms, arguments = with_port_dtypes(published, names, forms, arguments)
        made, rows = specialise(scheduler, published, names, forms, arguments, context)
        values = list(made.constants)
        if made.stored:
            held, blobs = list(context.live_tensors), published.tensors
            context = context._replace(live_tensors=held)
            for position, name in made.stored:
                values[position] = tensor = scheduler.open(blobs[name], context)
                held.append(tensor)
        for position, index in made.given:
            values[position] = arguments[index]
        if published.batched:
            return _call_rows(scheduler, made, values, rows, context)
        return call(scheduler, made.executable, values, context)
    except Error as cause:
        raise within(published.name, cause) from None


def _call_rows(
    scheduler: Scheduler,
    made: Specialisation,
    values: Sequence[Tensor | None],
    rows: int,
    context: RunContext,
) -> tuple[str, list[Tensor]]:
    """Runs a batched function, whose `given` arguments each have so many rows."""
    positions = tuple([position for position, _ in made.given])
    return call(scheduler, made.executable.stacked(positions, rows), values, context)


def with_port_dtypes(
    published: Published,
    names: Signature,
    forms: tuple[Form, ...],
    arguments: Sequence[Tensor | None],
) -> tuple[tuple[Form, ...], Sequence[Tensor | None]]:
    """Converts each input that is a plain number to its port's dtype, as an op would."""
    if not any(map(_IS_WEAK, forms)):
        return forms, arguments
    dtypes = {port.name: port.dtype for port in published.inputs}
    new_forms, tensors = list(forms), list(arguments)
    for index, name in enumerate(names.inputs):
        (own, _, weak), dtype, tensor = forms[index], dtypes.get(name), tensors[index]
        if weak and tensor and dtype is not None and promote((dtype, False), (own, True)) == dtype:
            try:
                with np.errstate(over="ignore"):
                    tensors[index] = Tensor(np.array(tensor.array.item(), dtype))
            except OverflowError:
                raise invalid(f"the input {quote(name)} does not fit in {dtype}") from None
            new_forms[index] = dtype, (), False
    return tuple(new_forms), tensors
