"""The numerical rank of matrices."""

import math
from collections.abc import Sequence

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import workspace_bytes
from ndwire.ops.dtypes import INT64
from ndwire.ops.record import BatchInputs, Cost, Input, Layout, Output, Primitive, Step
from ndwire.ops.spec import Spec, broadcast, invalid, require_matrices
from ndwire.ops.term import Term


def gram_strips(short: int, long: int) -> int:
    """Bounds the number of partial Gram matrices that are summed at once for one matrix."""
    return min(max(long // short, 2), 16)


def footprint(x: Spec) -> int:
    """Bounds the temporary bytes for one of x's matrices, which must not be empty.

    They are a double-precision copy (and its conjugate), each strip's sum and latest term, and the
    solver's workspace.
    """
    short, long = sorted(x.shape[-2:])
    copies, itemsize = (2, 16) if x.dtype.kind == "c" else (1, 8)
    grams = 2 * gram_strips(short, long) * short
    return itemsize * short * (copies * long + grams + min(2 * short, 128) + 8)


def _infer(
    x: Spec, tol: Spec | None, *, atol: float | None, rtol: float | None, hermitian: bool
) -> Spec:
    require_matrices("x", x)
    if hermitian and x.shape[-1] != x.shape[-2]:
        raise invalid(f"hermitian needs square matrices, but x is {list(x.shape)}")
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not value >= 0:
            raise invalid(f"{name} must be 0 or more, not {value}")
        if value is not None and tol is not None:
            raise invalid(f"tol excludes {name}, which is {value}")
    if tol is None:
        return Spec(INT64, x.shape[:-2])
    if tol.dtype.kind == "c":
        raise invalid(f"tol must be real, not {tol.dtype}")
    return Spec(INT64, broadcast(x.shape[:-2], tol.shape, "the batch axes of x and tol"))


def _cost(step: Step, x: Spec, tol: Spec | None) -> Cost:
    thresholds = 0 if tol is None else 9 * tol.size
    if not x.size:
        return Cost(bytes=step.out.nbytes, scratch=thresholds)
    short, long = sorted(x.shape[-2:])
    count = math.prod(x.shape[:-2])
    matrices = workspace_bytes(count, footprint(x))
    # Two bounds on each singular value, and one comparison for each value and threshold.
    counting = count * (16 * short + 64) + step.out.size * (short + 48)
    # The solver runs at about a tenth of a matrix product's speed.
    flops = count * (2 * long * short**2 + 15 * short**3 + 4000 * short)
    return Cost(
        double_flops=flops * (4 if x.dtype.kind == "c" else 1),
        bytes=3 * x.nbytes + counting,
        launches=60 + (count * short if short > 32 else 0),
        scratch=matrices + counting + thresholds,
    )


def _batch(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x = batching.aligned(inputs[0], step.inputs[0], step.out.ndim + 2)
    return batching.reapply(step, [x, batching.aligned(inputs[1], step.inputs[1], step.out.ndim)])


OPS = (
    Primitive(
        "matrix_rank",
        "Counts each matrix's singular values above a threshold.",
        """\
For each m×n matrix in the last two axes, s is its singular values, in double precision on every \
device. The rank counts those strictly above `max(atol, rtol * max(s))`. An unset `atol` is 0. An \
unset `rtol` is 0 if `atol > 0`, and otherwise `eps * max(m, n)` with the eps of x's real dtype. \
An empty matrix has rank 0. Nothing overflows or underflows: a float32 matrix full of 3e38 has \
rank 1.

Integers are taken as float64. float16 and bfloat16 are taken as float32, eps included, because \
their own eps would give every large matrix rank 0. **So by default their rounding noise counts \
as rank**, and a low-rank matrix stored in bfloat16 looks nearly full. Pass `rtol=2**-8` for \
bfloat16, or `2**-11` for float16, to see past the noise.

Errors: fewer than 2 axes, `hermitian` on a matrix that is not square, a `tol` that does not \
broadcast, `tol` beside `atol` or `rtol`, a negative or NaN tolerance, NaN or inf anywhere in x.

There is no gradient.

Paddle's early kernel gave the shape `[1]` for one matrix, and needed `use_default_tol=false` to \
honour a tolerance. Here one matrix gives 0-d, and a given tolerance is always used.""",
        inputs=(
            Input("x", "A matrix, or a stack of them."),
            Input(
                "tol",
                "A real absolute threshold, with `rtol = 0`. It broadcasts with the batch shape, "
                "and may add axes to it.",
                optional=True,
            ),
        ),
        infer=_infer,
        cost=_cost,
        attributes=(
            Attribute("atol", "float", "The absolute threshold."),
            Attribute("rtol", "float", "The threshold relative to the largest singular value."),
            Attribute(
                "hermitian",
                "bool",
                "Take s as the absolute eigenvalues of the matrix that the lower triangle defines.",
                default=False,
            ),
        ),
        outputs=(Output("out", "int64, of the batch shape: 0-d for one matrix."),),
        layout=Layout.DENSE,
        batching=_batch,
        returns_new_memory=True,
    ),
)
