"""Runs a published function on some tensors, for `CallFunction` and the inference protocol."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from ndwire.errors import Error, quote, within
from ndwire.graph.function import Signature
from ndwire.ops.dtypes import promote
from ndwire.ops.spec import Form, invalid
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.functions.activity import ACTIVITY
from ndwire_server.functions.published import Published
from ndwire_server.functions.specialising import Specialisation, specialise
from ndwire_server.scheduler.calls import call
from ndwire_server.scheduler.merging import call_rows
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.scheduler.stacks import RowFunction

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
    key, timing = (published.owner, published.name), context.timing
    timing.subject = published.name, forms
    before, until, rows, ran = timing.compute, None, 0, None
    try:
        forms, arguments = with_port_dtypes(published, names, forms, arguments)
        made, _ = specialise(scheduler, published, names, forms, arguments, context)
        if published.batched:
            # A merged call's record gets the whole batch's time, so batches count their own.
            until = timing.compute
            ran = _call_rows(scheduler, published, made, arguments, context)
            rows = len(ran[1][0].array)
            return ran
        values, context = _load(scheduler, published, made, context)
        for position, index in made.given:
            values[position] = arguments[index]
        ran = call(scheduler, made.executable, values, context)
        return ran
    except Error as cause:
        raise within(published.name, cause) from None
    finally:
        ACTIVITY.called(key, time.monotonic() - timing.began, rows, has_failed=not ran)
        if seconds := (timing.compute if until is None else until) - before:
            ACTIVITY.computed(key, seconds)


def _load(
    scheduler: Scheduler, published: Published, made: Specialisation, context: RunContext
) -> tuple[list[Tensor | None], RunContext]:
    """The arguments that no call gives, each in its place, and a context that holds them."""
    values = list(made.constants)
    if made.stored:
        held, blobs = list(context.live_tensors), published.tensors
        context = context._replace(live_tensors=held)
        for position, name in made.stored:
            values[position] = tensor = scheduler.open(blobs[name], context)
            held.append(tensor)
    return values, context


def _call_rows(
    scheduler: Scheduler,
    published: Published,
    made: Specialisation,
    arguments: Sequence[Tensor | None],
    context: RunContext,
) -> tuple[str, list[Tensor]]:
    """Runs a batched function, together with any other calls that wait for it."""
    given = {position: x for position, index in made.given if (x := arguments[index])}
    if not given:
        raise invalid("each input is only a spec, but the elements of one are needed")
    # Each call holds `made` for as long as it waits, so no other object can have its id.
    positions, load = tuple(given), partial(_load, scheduler, published, made)
    computed = partial(ACTIVITY.computed, (published.owner, published.name))
    function = RowFunction((id(made), positions), made.executable, positions, load, computed)
    rows = [scheduler.to_host(tensor, context) for tensor in given.values()]
    device, outputs = call_rows(scheduler, function, rows, context)
    return device, list(map(Tensor, outputs))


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
