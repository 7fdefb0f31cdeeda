"""The ufuncs that work on whole vectors and matrices: `matmul`, `matvec`, `vecmat` and `vecdot`."""

from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._ufunc import Computation, ufunc
from ndwire.ops.spec import invalid

_CORE_RANKS: dict[np.ufunc, tuple[int, int]] = {
    np.matmul: (2, 2),
    np.matvec: (2, 1),
    np.vecmat: (1, 2),
    np.vecdot: (1, 1),
}


class gufunc(ufunc):
    """A product that contracts one axis. It also takes `axes`, `axis` and `keepdims`."""

    def _call(
        self, *args: Any, axes: Any = None, axis: Any = None, keepdims: Any = False, **options: Any
    ) -> Any:
        if axes is None and axis is None and not keepdims:
            return super()._call(*args, **options)
        is_dot = self._reference is np.vecdot
        if not (is_dot or (axis is None and not keepdims)) or None not in (axes, axis):
            raise invalid("only vecdot takes keepdims, or axis in place of axes")
        a, b, *outs = args
        operands: tuple[Any, Any] = as_array(a), as_array(b)
        out = outs[0] if outs else options.pop("out", None)
        out = out[0] if type(out) is tuple else out
        pairs = zip(operands, _CORE_RANKS[self._reference], strict=True)
        ranks = [min(x.ndim, rank) for x, rank in pairs]
        ranks.append(sum(ranks) - 2 + bool(keepdims))
        if axes is None:
            axes = [(-1 if axis is None else axis,) * rank for rank in ranks]
        elif is_dot and len(axes) == 2:
            axes = [*axes, (-1,) * ranks[2]]
        cores = [each if type(each) is tuple else (each,) for each in axes]
        if type(axes) is not list or [len(core) for core in cores] != ranks:
            raise invalid("axes must list the core axes of each operand and of the result")
        last = [tuple(range(-rank, 0)) for rank in ranks]
        moved = [np.moveaxis(x, cores[i], last[i]) for i, x in enumerate(operands)]
        if out is not None and out is not ...:
            target = np.moveaxis(out, cores[2], last[2])
            super()._call(*moved, out=target[..., 0] if keepdims else target, **options)
            return out
        product = super()._call(*moved, out=..., **options)
        product = np.moveaxis(product[..., None] if keepdims else product, last[2], cores[2])
        return product if out is ... or product.ndim else product[()]


def _matmul(a: ndarray, b: ndarray) -> Any:
    if a.dtype.kind == "b":
        return op("matmul", a.astype(np.float32), b.astype(np.float32)) > 0
    return op("matmul", a, b)


def _vector_product(reference: np.ufunc) -> Computation:
    """Makes a product in which a first vector is a conjugated row, and a second one a column."""
    first, second = _CORE_RANKS[reference]

    def product(a: ndarray, b: ndarray) -> Any:
        if a.ndim < first or b.ndim < second:
            raise invalid("an operand has too few dimensions")
        a = a.conj() if first == 1 else a
        if (second == 1 and b.ndim == 1) or (first == 1 and b.ndim == second == 2):
            return _matmul(a, b)
        rows = a if first == 2 else op("expand_dims", a, axis=-2)
        found = _matmul(rows, b if second == 2 else op("expand_dims", b, axis=-1))
        return op("squeeze", found, axis=[-2] * (first == 1) + [-1] * (second == 1))

    return product


gufunc(np.matmul, "matmul", b=_matmul)
for _reference in (np.matvec, np.vecmat, np.vecdot):
    gufunc(_reference, _vector_product(_reference))
