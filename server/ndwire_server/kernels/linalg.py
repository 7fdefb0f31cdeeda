"""Solvers and factorisations. Each works on groups of matrices, copied to double precision."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import FLOAT64, double_dtype, working_dtype
from ndwire.ops.families.decompositions import PIVOT
from ndwire.ops.families.solvers import footprint
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.spectrum import require_finite
from ndwire_server.kernels.tiles import copy, dense, in_groups

Results: TypeAlias = Sequence[DeviceArray]

_FAILURES = {
    "cholesky": "x is not positive definite",
    "inv": "x is singular",
    "solve": "x1 is singular",
    "eig": "the eigenvalues did not converge",
}


def _adjoint(device: Device, stack: DeviceArray) -> DeviceArray:
    return (device.xp.conjugate(stack) if stack.dtype.kind == "c" else stack).swapaxes(1, 2)


def _fill(device: Device, step: Step, solve: Callable[[slice], Results]) -> tuple[DeviceArray, ...]:
    """Makes the outputs from `solve`, which gives the results for a range of the problems."""
    count, each = footprint(step)
    outputs = [
        device.empty(spec.shape, spec.dtype) if wanted else None
        for spec, wanted in zip(step.outputs, step.wanted, strict=True)
    ]

    def work(span: slice) -> None:
        try:
            results = solve(span)
        except np.linalg.LinAlgError:
            if step.op.name not in _FAILURES:
                raise
            raise error("BAD_VALUE", _FAILURES[step.op.name]) from None
        for out, result in zip(outputs, results, strict=True):
            if out is not None:
                device.assign(out.reshape(count, *result.shape[1:])[span], result)

    if any(spec.size for spec in step.outputs):
        in_groups(device, count, each, work)
    return tuple(outputs)


def _of_nothing(device: Device, step: Step, x: DeviceArray) -> tuple[DeviceArray, ...]:
    """The results for matrices with no elements: bases are identities, and a product is 1."""
    xp, outputs = device.xp, []
    for port, spec in zip(step.op.outputs, step.outputs, strict=True):
        value = xp.full((), int(port.name != "logabsdet"))
        if spec.size and spec.ndim == x.ndim:
            value = xp.arange(spec.shape[-2])[:, None] == xp.arange(spec.shape[-1])
        outputs.append(copy(device, xp.broadcast_to(value, spec.shape), spec.dtype))
    return tuple(outputs)


def _kernel(solve: Callable[..., Results], finite: bool = True) -> Callable[..., DeviceArray]:
    """From `solve(device, stack, **attrs)`, which may overwrite its stack."""

    def kernel(device: Device, step: Step, x: DeviceArray) -> tuple[DeviceArray, ...]:
        if not x.size:
            return _of_nothing(device, step, x)
        stack = x.reshape(-1, *x.shape[-2:])
        return _fill(
            device,
            step,
            lambda span: solve(device, _double(device, stack[span], finite), **step.attrs),
        )

    return kernel


def _double(device: Device, stack: DeviceArray, finite: bool) -> DeviceArray:
    stack = copy(device, stack, double_dtype(stack.dtype))
    if finite:
        # LAPACK may hang on inf.
        require_finite(device, stack)
    return stack


def _phases(device: Device, vectors: DeviceArray) -> DeviceArray:
    """The factor, for each column, that makes its pivot real and positive."""
    xp = device.xp
    sizes = xp.abs(vectors)
    rows = (sizes >= PIVOT * sizes.max(axis=1, keepdims=True)).argmax(axis=1, keepdims=True)
    pivots = xp.take_along_axis(vectors, rows, axis=1)
    return xp.abs(pivots) / pivots


def _cholesky(device: Device, stack: DeviceArray, *, upper: bool) -> Results:
    (factor,) = device.factor("cholesky", _adjoint(device, stack) if upper else stack)
    return [_adjoint(device, factor) if upper else factor]


def _svd(device: Device, stack: DeviceArray, *, full_matrices: bool) -> Results:
    u, s, vh = device.factor("svd", stack, full_matrices=full_matrices)
    rank = s.shape[1]
    phases = _phases(device, u[:, :, :rank])
    u[:, :, :rank] *= phases
    vh[:, :rank] *= _adjoint(device, phases)
    return u, s, vh


def _svdvals(device: Device, stack: DeviceArray) -> Results:
    wide = stack.swapaxes(1, 2) if stack.shape[1] > stack.shape[2] else stack
    return [device.singular_values(dense(device, wide, stack.dtype))]


def _eigenpairs(name: str, device: Device, stack: DeviceArray) -> Results:
    values, vectors = device.factor(name, stack)
    return values, vectors * _phases(device, vectors)


def _det(device: Device, stack: DeviceArray) -> Results:
    sign, logarithm = device.factor("slogdet", stack)
    return [sign * device.xp.exp(logarithm)]


def _adjugate(device: Device, stack: DeviceArray) -> Results:
    """With x = U S Vh, it is det(U Vh) V adj(S) Uh, which holds at any rank."""
    xp = device.xp
    try:
        (inverse,), (det,) = device.factor("inv", stack), _det(device, stack)
        if xp.isfinite(inverse).all() and (det != 0).all():
            return [det[:, None, None] * inverse]
    except np.linalg.LinAlgError:
        pass
    require_finite(device, stack)
    u, s, vh = device.factor("svd", stack, full_matrices=False)
    index = xp.arange(s.shape[1])
    others = xp.where(index[:, None] == index, 1.0, s[:, None]).prod(axis=2)
    scale = device.factor("slogdet", xp.matmul(u, vh))[0][:, None] * others
    return [xp.matmul(_adjoint(device, vh) * scale[:, None], _adjoint(device, u))]


def _members(device: Device, own: Shape, batch: Shape, span: slice) -> DeviceArray:
    """For a range of a broadcast batch, the flat index of each of an operand's matrices."""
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
        return dense(device, stacks[operand][_members(device, own, batch, span)], dtype)

    def solutions(span: slice) -> Results:
        values = picked(1, span)
        if len(stacks[0]) > 1:
            return device.factor("solve", picked(0, span), values)
        # One matrix serves the whole group, so it is factored once.
        wide = values.swapaxes(0, 1).reshape(1, size, -1)
        (solved,) = device.factor("solve", dense(device, stacks[0], dtype), wide)
        return [solved.reshape(size, len(values), -1).swapaxes(0, 1)]

    return _fill(device, step, solutions)


def pinv(device: Device, step: Step, x: DeviceArray, rtol: DeviceArray) -> tuple[DeviceArray, ...]:
    xp = device.xp
    if not x.size:
        return _of_nothing(device, step, x)
    if rtol is None:
        rtol = xp.full((), max(x.shape[-2:]) * float(np.finfo(working_dtype(step.out.dtype)).eps))
    cutoffs = xp.broadcast_to(dense(device, rtol, FLOAT64), x.shape[:-2]).reshape(-1, 1)
    stack = x.reshape(-1, *x.shape[-2:])

    def inverses(span: slice) -> Results:
        u, s, vh = device.factor("svd", _double(device, stack[span], True), full_matrices=False)
        scale = xp.where((s > cutoffs[span] * s[:, :1]) & (s > 0), 1 / s, 0.0)
        return [xp.matmul(_adjoint(device, vh) * scale[:, None], _adjoint(device, u))]

    return _fill(device, step, inverses)


def _plain(name: str, device: Device, stack: DeviceArray, **options: object) -> Results:
    return device.factor(name, stack, **options)


KERNELS: Kernels = {
    "solve": solve,
    "pinv": pinv,
    "inv": _kernel(partial(_plain, "inv"), finite=False),
    "slogdet": _kernel(partial(_plain, "slogdet"), finite=False),
    "det": _kernel(_det, finite=False),
    "adjugate": _kernel(_adjugate, finite=False),
    "cholesky": _kernel(_cholesky),
    "qr": _kernel(partial(_plain, "qr")),
    "svd": _kernel(_svd),
    "svdvals": _kernel(_svdvals),
    "eigh": _kernel(partial(_eigenpairs, "eigh")),
    "eigvalsh": _kernel(lambda device, stack: [device.eigenvalues(stack)]),
    "eig": _kernel(partial(_eigenpairs, "eig")),
}
