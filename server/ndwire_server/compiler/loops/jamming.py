"""Unroll and jam: has one turn of a product's loop work on several rows.

The large operand is then read once for all rows of the small one, and as several streams, which
memory delivers faster than one. Each total is also loaded and stored less often.
"""

import math
from collections.abc import Sequence

from ndwire.ops.spec import Shape, resized
from ndwire_server.compiler.loops.accesses import Access, Formula
from ndwire_server.compiler.loops.nests import Call, Write, loop_call

# More rows of the small operand, or more totals in a turn, would not fit in registers.
MAX_ROWS = 8
_MAX_TOTALS = 8
_STREAMS = 4
# Larger totals than this stay in the cache only if each core has a part of them.
_CACHED_BYTES = 128 << 10
# Those parts are then kept short by doing this many elements of the large operand at a time.
_ROUND_ELEMENTS = 1 << 24


def jam(shape: Shape, *sums: Write) -> list[Call]:
    """Makes the calls for sums of products with one large operand. The last does spare rows."""
    large = max(_loads(sums[0].formula), key=_span)
    writes, rows = list(sums), 1
    for axis, size in enumerate(shape):
        if not large.strides[axis] and rows * size <= MAX_ROWS:
            shape, rows = resized(shape, axis, 1), rows * size
            writes = _unrolled(writes, axis, range(size), shape)
    axes = (axis for axis in range(len(shape)) if large.strides[axis])
    if len(order := sorted(axes, key=lambda axis: abs(large.strides[axis]))) < 2:
        return [loop_call(shape, writes)]
    inner, axis = order[:2]
    if any(each.target.strides[inner] for each in sums):
        # Each turn loads and stores all the totals, which more streams make up for.
        count = max(_STREAMS, rows)
    else:
        count = min(_STREAMS, _MAX_TOTALS // rows)
    if shape[axis] < 4 * count:
        return [loop_call(shape, writes)]
    length, left = divmod(shape[axis], count)
    total = sums[0].target
    is_split = total.buffer.nbytes > _CACHED_BYTES and not (total.strides[axis] or sums[1:])
    step = max(_ROUND_ELEMENTS * length // math.prod(shape), 1) if is_split else length
    calls = []
    for start in range(0, length, step):
        part = resized(shape, axis, min(step, length - start))
        jammed = _unrolled(writes, axis, range(start, length * count, length), part)
        calls.append(loop_call(part, jammed, may_repeat_totals=not is_split))
    if left:
        rest = resized(shape, axis, left)
        jammed = _unrolled(writes, axis, [length * count], rest)
        calls.append(loop_call(rest, jammed, may_repeat_totals=False))
    return calls


def _span(access: Access) -> int:
    return math.prod(
        size for size, stride in zip(access.shape, access.strides, strict=True) if stride
    )


def _loads(formula: Formula) -> list[Access]:
    found, pending = dict[Formula, None](), [formula]
    while pending:
        if (each := pending.pop()) not in found:
            found[each] = None
            pending += each.args
    return [each.access for each in found if each.access]


def _unrolled(
    writes: Sequence[Write], axis: int, starts: Sequence[int], shape: Shape
) -> list[Write]:
    """Repeats the writes from each start along an axis, and adds up those that share a target."""
    terms: dict[Access, Formula] = {}
    for start in starts:
        done: dict[Formula, Formula] = {}
        for target, formula, _ in writes:
            place, term = (
                _from(target, axis, start, shape),
                _moved(formula, axis, start, shape, done),
            )
            terms[place] = (
                Formula("sum", term.dtype, terms[place], term) if place in terms else term
            )
    return [Write(place, term, "add") for place, term in terms.items()]


def _from(access: Access, axis: int, start: int, shape: Shape) -> Access:
    return access.window(shape, access.strides, start * access.strides[axis])


def _moved(
    formula: Formula, axis: int, start: int, shape: Shape, done: dict[Formula, Formula]
) -> Formula:
    if formula not in done:
        args = [_moved(each, axis, start, shape, done) for each in formula.args]
        access = formula.access and _from(formula.access, axis, start, shape)
        done[formula] = Formula(formula.op, formula.dtype, *args, access=access)
    return done[formula]
