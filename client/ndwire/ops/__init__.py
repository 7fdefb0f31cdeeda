"""The catalogue, which has one record for each op. It is internal, and shared with the server."""

from ndwire.errors import error, quote, unknown
from ndwire.ops.families import (
    arithmetic,
    control_flow,
    conv,
    conversion,
    convolution,
    counting,
    creation,
    cumulative,
    decompositions,
    einsum,
    exponents,
    fft,
    indexing,
    interpolation,
    logic,
    manipulation,
    matmul,
    matrix_rank,
    normalisation,
    norms,
    pooling,
    products,
    random,
    reduction,
    resampling,
    selection,
    sets,
    solvers,
    sorting,
    special,
    spectral_norm,
    strided,
    transcendental,
    transformer,
    ufunc_methods,
    views,
)
from ndwire.ops.record import Op, Primitive

FAMILIES: dict[str, tuple[Op, ...]] = {
    "Products": (*matmul.OPS, *products.OPS, *einsum.OPS, *convolution.OPS),
    "Linear algebra": (
        *matrix_rank.OPS,
        *spectral_norm.OPS,
        *solvers.OPS,
        *decompositions.OPS,
        *norms.OPS,
    ),
    "Shapes": (*views.OPS, *manipulation.OPS, *strided.OPS),
    "Creation": (*creation.OPS, *random.OPS),
    "Elementwise": (
        *arithmetic.OPS,
        *transcendental.OPS,
        *exponents.OPS,
        *logic.OPS,
        *conversion.OPS,
    ),
    "Special functions": special.OPS,
    "Reductions": (*reduction.OPS, *cumulative.OPS, *ufunc_methods.OPS),
    "Indexing, sorting and sets": (
        *indexing.OPS,
        *sorting.OPS,
        *selection.OPS,
        *sets.OPS,
        *counting.OPS,
        *interpolation.OPS,
    ),
    "Fourier transforms": fft.OPS,
    "Neural networks": (
        *conv.OPS,
        *pooling.OPS,
        *resampling.OPS,
        *normalisation.OPS,
        *transformer.OPS,
    ),
    "Control flow": control_flow.OPS,
}

CATALOGUE: dict[str, Op] = dict(sorted((op.name, op) for ops in FAMILIES.values() for op in ops))


def find_op(name: str) -> Op:
    """Looks up the op that a caller has named, or raises `UNKNOWN_OP`."""
    if not isinstance(name, str):
        raise error("UNKNOWN_OP", f"an op is given by its name, not by {quote(name)}")
    if name not in CATALOGUE:
        raise error("UNKNOWN_OP", unknown("op", name, CATALOGUE))
    return CATALOGUE[name]


def find_primitive(name: str) -> Primitive:
    """Looks up a primitive that our own code names."""
    op = CATALOGUE[name]
    assert isinstance(op, Primitive)
    return op
