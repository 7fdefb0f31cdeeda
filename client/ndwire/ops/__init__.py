"""The catalogue: one record per op. Internal, and shared by the SDK and the server."""

from ndwire.errors import error, quote, unknown
from ndwire.ops import elementwise, matmul, matrix_rank, reduction, spectral_norm, views
from ndwire.ops.record import Op

_FAMILIES = (elementwise, matmul, matrix_rank, reduction, spectral_norm, views)

CATALOGUE: dict[str, Op] = dict(sorted((op.name, op) for family in _FAMILIES for op in family.OPS))


def find_op(name: str) -> Op:
    if not isinstance(name, str):
        raise error("UNKNOWN_OP", f"an op is given by its name, not by {quote(name)}")
    if name not in CATALOGUE:
        raise error("UNKNOWN_OP", unknown("op", name, CATALOGUE))
    return CATALOGUE[name]
