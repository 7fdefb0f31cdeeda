"""Solvers and factorisations. Each works on groups of matrices, in double precision.

The iterative ones require finite elements, because LAPACK may hang on inf.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import BOOL, COMPLEX128, FLOAT64, Dtype, double_dtype, working_dtype
from ndwire.ops.families.decompositions import PIVOT
from ndwire.ops.families.solvers import footprint
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape
from ndwire_server.kernels import elimination, spectrum
from ndwire_server.kernels.device import Bounds, Device, DeviceArray, Kernels
from ndwire_server.kernels.elimination import adjoint
from ndwire_server.kernels.exponents import (
    exponents_of,
    has_tiny,
    rescale,
    shift_into,
    sum_of_squares,
)
from ndwire_server.kernels.spectrum import require_finite
from ndwire_server.kernels.tiles import copy, dense, in_groups, one_group_bytes

Results: TypeAlias = Sequence[DeviceArray]

_LIMIT = 2.0**elimination.MODERATE
_FAILURES = {
    "cholesky": "x is not positive definite",
    "inv": "x is singular",
    "solve": "x1 is singular",
    "eig": "the eigenvalues did not converge",
}


def _fill(device: Device, step: Step, solve: Callable[[slice], Results]) -> tuple[DeviceArray, ...]:
    """Makes the outputs from `solve`, which gives the results for a range of the problems."""
    count, each = footprint(step)
    specs = [spec if used else None for spec, used in zip(step.outputs, step.wanted, strict=True)]

    def results(span: slice) -> Results:
        try:
            return solve(span)
        except np.linalg.LinAlgError:
            if step.op.name not in _FAILURES:
                raise
            raise error("BAD_VALUE", _FAILURES[step.op.name]) from None

    if step.out.size and count * each < one_group_bytes(device):
        # They are one group, whose results need no gathering.
        pairs = zip(specs, results(slice(0, count)), strict=True)
        return tuple(
            [spec and dense(device, x, spec.dtype).reshape(spec.shape) for spec, x in pairs]
        )
    outputs = [device.empty(spec.shape, spec.dtype) if spec else None for spec in specs]

    def work(span: slice) -> None:
        for out, result in zip(outputs, results(span), strict=True):
            if out is not None:
                device.assign(out.reshape(count, *result.shape[1:])[span], result)

    if any(spec.size for spec in step.outputs):
        in_groups(device, count, each, work)
    return tuple(outputs)


def _empty_results(device: Device, step: Step, x: DeviceArray) -> tuple[DeviceArray, ...]:
    """Makes the results for matrices with no elements: bases are identities, and a product is 1."""
    xp, outputs = device.xp, []
    for port, spec in zip(step.op.outputs, step.outputs, strict=True):
        value = xp.full((), int(port.name != "logabsdet"))
        if spec.size and spec.ndim == x.ndim:
            value = xp.arange(spec.shape[-2])[:, None] == xp.arange(spec.shape[-1])
        outputs.append(copy(device, xp.broadcast_to(value, spec.shape), spec.dtype))
    return tuple(outputs)


def _kernel(solve: Callable[..., Results], overwrites: bool = False) -> Callable[..., DeviceArray]:
    """Makes a kernel from `solve(device, stack, extreme, **attrs)`.

    `solve` may overwrite an extreme stack, or with `overwrites` any stack.
    """

    def kernel(device: Device, step: Step, x: DeviceArray) -> tuple[DeviceArray, ...]:
        if not x.size:
            return _empty_results(device, step, x)
        stack = x.reshape(-1, *x.shape[-2:])

        attrs = dict(step.attrs)
        checks_finite = attrs.pop("check_finite", None) is not False

        def results(span: slice) -> Results:
            matrices, extreme = _double(device, stack[span], overwrites)
            if extreme and not checks_finite:
                return _unchecked(device, step, matrices, partial(solve, device, **attrs))
            return solve(device, matrices, extreme, **attrs)

        return _fill(device, step, results)

    return kernel


def _unchecked(
    device: Device, step: Step, stack: DeviceArray, solve: Callable[..., Results]
) -> Results:
    """Solves an extreme stack, and gives NaN results for the matrices that hold NaN or inf."""
    xp, name = device.xp, step.op.name
    if name in ("cholesky", "eigh", "eigvalsh"):
        spectrum.keep_triangle(device, stack, bool(step.attrs.get("upper")))
    is_finite = xp.isfinite(stack).all(axis=(1, 2))
    if is_finite.all():
        return solve(stack, True)
    if name in ("cholesky", "qr", "qr_reflectors") and device.kind == "cpu":
        # These do not iterate, so LAPACK ends, and leaves finite what NaN does not reach.
        return solve(stack, False)
    identity = xp.arange(stack.shape[1])[:, None] == xp.arange(stack.shape[2])
    results = solve(xp.where(is_finite[:, None, None], stack, identity), True)
    return [xp.where(is_finite.reshape(-1, *[1] * (x.ndim - 1)), x, math.nan) for x in results]


def _is_extreme(device: Device, *operands: tuple[DeviceArray, Dtype]) -> bool:
    """Says whether double-precision arrays hold NaN, inf, or elements that may need scaling.

    Each comes with the dtype that it was converted from.
    """
    if device.screen:
        return not device.screen(*[Bounds(x, -_LIMIT, _LIMIT, 1 / _LIMIT) for x, _ in operands])
    for x, source in operands:
        if not sum_of_squares(x) < _LIMIT**2:
            return True
        if source in (FLOAT64, COMPLEX128) and has_tiny(device, x, 1 / _LIMIT):
            return True
    return False


def _double(device: Device, x: DeviceArray, overwrites: bool = False) -> tuple[DeviceArray, bool]:
    """Converts x to double precision, and says whether it is extreme.

    The result is a copy wherever a solver may overwrite it.
    """
    stack = dense(device, x, double_dtype(x.dtype))
    extreme = _is_extreme(device, (stack, x.dtype))
    return copy(device, x, x.dtype) if stack is x and (extreme or overwrites) else stack, extreme


def _scale_matrices(
    device: Device, stack: DeviceArray, extreme: bool, hermitian: bool = False, upper: bool = False
) -> DeviceArray | None:
    """Checks an extreme stack and scales each matrix into a safe range. Returns the shifts."""
    if not extreme:
        return None
    if hermitian:
        spectrum.keep_triangle(device, stack, upper)
    require_finite(device, stack)
    shift = spectrum.scaling(device, stack)[:, None]
    rescale(device, stack, shift[:, None])
    return shift


def _unscaled(device: Device, values: DeviceArray, shift: DeviceArray | None) -> DeviceArray:
    return values if shift is None else rescale(device, values, -shift)


def _phases(device: Device, vectors: DeviceArray) -> DeviceArray:
    """Finds the factor, for each column, that makes its pivot real and positive."""
    xp = device.xp
    sizes = xp.abs(vectors)
    rows = (sizes >= PIVOT * sizes.max(axis=1, keepdims=True)).argmax(axis=1, keepdims=True)
    pivots = xp.take_along_axis(vectors, rows, axis=1)
    return xp.abs(pivots) / pivots


def _real_phases(device: Device, row: DeviceArray) -> DeviceArray:
    """Finds the factors that make a row of complex vectors real, as LAPACK's already is.

    The gradient relies on that row being real.
    """
    xp = device.xp
    return xp.where(row == 0, 1, xp.abs(row) / row)


def _cholesky(device: Device, stack: DeviceArray, extreme: bool, *, upper: bool) -> Results:
    shift = None
    if extreme:
        spectrum.keep_triangle(device, stack, upper)
        require_finite(device, stack)
        shift = shift_into(device, exponents_of(device, stack.diagonal(0, 1, 2)), 0, 0) // 2
        rescale(device, stack, shift[:, None] + shift[:, :, None])
        shift = shift[:, :, None]
    (factor,) = device.factor("cholesky", adjoint(device, stack) if upper else stack)
    factor = _unscaled(device, factor, shift)
    return [adjoint(device, factor) if upper else factor]


def _qr(device: Device, stack: DeviceArray, extreme: bool, *, mode: str) -> Results:
    shift = None
    if extreme:
        require_finite(device, stack)
        # A column's scale changes only that column of R. A reflection needs some room to grow.
        shift = shift_into(device, exponents_of(device, stack).max(axis=1, keepdims=True), 0, 960)
        rescale(device, stack, shift)
    q, r = device.factor("qr", stack, mode=mode)
    return q, _unscaled(device, r, shift)


def _qr_reflectors(device: Device, stack: DeviceArray, extreme: bool) -> Results:
    if extreme:
        require_finite(device, stack)
    return device.factor("qr", stack, mode="raw")


def _svd(
    device: Device, stack: DeviceArray, extreme: bool, *, full_matrices: bool, signs: str | None
) -> Results:
    shift = _scale_matrices(device, stack, extreme)
    u, s, vh = device.factor("svd", stack, full_matrices=full_matrices)
    rank = s.shape[1]
    if signs != "solver":
        phases = _phases(device, u[:, :, :rank])
    elif device.kind == "cpu" or stack.dtype.kind != "c":
        return u, _unscaled(device, s, shift), vh
    else:
        is_wide = stack.shape[1] < stack.shape[2]
        phases = _real_phases(device, (u if is_wide else adjoint(device, vh))[:, :1, :rank])
    u[:, :, :rank] *= phases
    vh[:, :rank] *= adjoint(device, phases)
    return u, _unscaled(device, s, shift), vh


def _svdvals(device: Device, stack: DeviceArray, extreme: bool) -> Results:
    shift = _scale_matrices(device, stack, extreme)
    wide = stack.swapaxes(1, 2) if stack.shape[1] > stack.shape[2] else stack
    return [_unscaled(device, device.singular_values(dense(device, wide, stack.dtype)), shift)]


def _eigh(
    device: Device, stack: DeviceArray, extreme: bool, *, upper: bool | None, signs: str | None
) -> Results:
    shift = _scale_matrices(device, stack, extreme, hermitian=True, upper=bool(upper))
    values, vectors = device.factor("eigh", stack, UPLO="U" if upper else "L")
    if signs != "solver":
        vectors = vectors * _phases(device, vectors)
    elif device.kind != "cpu" and stack.dtype.kind == "c":
        vectors = vectors * _real_phases(device, vectors[:, -1:] if upper else vectors[:, :1])
    return _unscaled(device, values, shift), vectors


def _eig(device: Device, stack: DeviceArray, extreme: bool, *, signs: str | None) -> Results:
    shift = _scale_matrices(device, stack, extreme)
    values, vectors = device.factor("eig", stack)
    if signs != "solver":
        vectors = vectors * _phases(device, vectors)
    return _unscaled(device, values, shift), vectors


def _eigvalsh(device: Device, stack: DeviceArray, extreme: bool) -> Results:
    shift = _scale_matrices(device, stack, extreme, hermitian=True)
    return [_unscaled(device, device.eigenvalues(stack), shift)]


def _broadcast_indices(device: Device, own: Shape, batch: Shape, span: slice) -> DeviceArray:
    """Maps a range of a broadcast batch to the flat indices of one operand's matrices."""
    position = device.xp.arange(span.start, span.stop)
    index, stride = position * 0, 1
    for size, full in zip(own[::-1], batch[::-1], strict=False):
        index, position, stride = index + position % size * stride, position // full, stride * size
    return index


def solve(device: Device, step: Step, x1: DeviceArray, x2: DeviceArray) -> tuple[DeviceArray, ...]:
    dtype, size = double_dtype(step.out.dtype), x1.shape[-1]
    batch = step.out.shape[: -1 if x2.ndim == 1 else -2]
    columns = x2[:, None] if x2.ndim == 1 else x2
    stacks = [x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (x1, columns)]

    def picked(operand: int, span: slice) -> DeviceArray:
        own = (x1, columns)[operand].shape[:-2]
        return stacks[operand][
            span if own == batch else _broadcast_indices(device, own, batch, span)
        ]

    def solved(matrices: DeviceArray, values: DeviceArray) -> DeviceArray:
        matrices, values = dense(device, matrices, dtype), dense(device, values, dtype)
        extreme = _is_extreme(device, (matrices, x1.dtype), (values, x2.dtype))
        return elimination.solve(device, matrices, values, extreme)

    def solutions(span: slice) -> Results:
        values = picked(1, span)
        if len(stacks[0]) > 1:
            return [solved(picked(0, span), values)]
        # One matrix serves the whole group, so it is factored once.
        wide = solved(stacks[0], values.swapaxes(0, 1).reshape(1, size, -1))
        return [wide.reshape(size, len(values), -1).swapaxes(0, 1)]

    return _fill(device, step, solutions)


def pinv(device: Device, step: Step, x: DeviceArray, rtol: DeviceArray) -> tuple[DeviceArray, ...]:
    xp = device.xp
    if not x.size:
        return _empty_results(device, step, x)
    if rtol is None:
        rtol = xp.full((), max(x.shape[-2:]) * float(np.finfo(working_dtype(step.out.dtype)).eps))
    cutoffs = xp.broadcast_to(dense(device, rtol, FLOAT64), x.shape[:-2]).reshape(-1, 1)
    stack = x.reshape(-1, *x.shape[-2:])

    def inverses(span: slice) -> Results:
        matrices, extreme = _double(device, stack[span])
        shift = _scale_matrices(device, matrices, extreme)
        u, s, vh = device.factor("svd", matrices, full_matrices=False)
        scale = xp.where((s > cutoffs[span] * s[:, :1]) & (s > 0), 1 / s, 0.0)
        inverse = xp.matmul(adjoint(device, vh) * scale[:, None], adjoint(device, u))
        return [inverse if shift is None else rescale(device, inverse, shift[:, None])]

    return _fill(device, step, inverses)


def nonsingular_or(device: Device, step: Step, x: DeviceArray, mask: DeviceArray) -> DeviceArray:
    """Computes `isfinite(slogdet(x).logabsdet) | mask`, factoring only where the mask is false."""
    xp, out = device.xp, mask.astype(BOOL, "C")
    if xp.count_nonzero(out) == out.size:
        return out
    stack, flat, rest = x.reshape(-1, *x.shape[-2:]), out.reshape(-1), xp.flatnonzero(~out)

    def work(span: slice) -> None:
        _, logarithm = elimination.slogdet(device, *_double(device, stack[rest[span]]))
        flat[rest[span]] = xp.isfinite(logarithm)

    in_groups(device, len(rest), footprint(step.attrs["slogdet"])[1], work)
    return out


KERNELS: Kernels = {
    "solve": solve,
    "pinv": pinv,
    "inv": _kernel(elimination.inv),
    "slogdet": _kernel(elimination.slogdet),
    "det": _kernel(elimination.det),
    "adjugate": _kernel(elimination.adjugate),
    "cholesky": _kernel(_cholesky),
    "qr": _kernel(_qr),
    "qr_reflectors": _kernel(_qr_reflectors),
    "svd": _kernel(_svd),
    "svdvals": _kernel(_svdvals, overwrites=True),
    "eigh": _kernel(_eigh),
    "eigvalsh": _kernel(_eigvalsh, overwrites=True),
    "eig": _kernel(_eig),
}
