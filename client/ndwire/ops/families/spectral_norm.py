"""Spectral normalisation by power iteration."""

import math

from ndwire.ops import itemwise
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import is_half, kind, working_dtype
from ndwire.ops.record import Cost, Input, Layout, Output, Step
from ndwire.ops.spec import Spec, invalid, normalise_axis, require_matrices, resized
from ndwire.ops.term import Term


def _infer(
    weight: Spec, u: Spec | None, v: Spec | None, *, dim: int, power_iters: int, eps: float
) -> tuple[Spec, ...]:
    require_matrices("weight", weight)
    if not weight.size:
        raise invalid(f"weight is empty: its shape is {list(weight.shape)}")
    if kind(weight.dtype) != "f":
        raise invalid(f"weight must be a real float, not {weight.dtype}")
    if power_iters < 0:
        raise invalid(f"power_iters must be 0 or more, not {power_iters}")
    if not 0 <= eps < math.inf:
        raise invalid(f"eps must be finite and 0 or more, not {eps}")
    height = weight.shape[normalise_axis(dim, weight, "dim")]
    width = weight.size // height
    for name, vector, size in (("u", u, height), ("v", v, width)):
        if vector is None:
            if not power_iters:
                raise invalid(f"power_iters=0 needs both u and v, but {name} is missing")
        elif vector.shape != (size,):
            raise invalid(
                f"{name} must have the shape [{size}] for weight {list(weight.shape)} and "
                f"dim {dim}, not {list(vector.shape)}"
            )
        elif vector.dtype.kind == "c":
            raise invalid(f"{name} must be real, not {vector.dtype}")
    dtype = working_dtype(weight.dtype)
    vectors = Spec(dtype, [height]), Spec(dtype, [width])
    return Spec(weight.dtype, weight.shape), *vectors, Spec(dtype, ())


def _cost(step: Step, weight: Spec, *vectors: Spec | None) -> Cost:
    _, u, v, sigma = step.outputs
    matrix = weight.size * sigma.dtype.itemsize
    copied = is_half(weight.dtype) or 0 < step.attrs["dim"] % weight.ndim < weight.ndim - 1
    passes = max(2 * step.attrs["power_iters"], 1)
    partial_sums = min(matrix // 16, 2 << 20)
    return Cost(
        flops=2 * passes * weight.size,
        bytes=(passes + 2 * copied + 2 * step.wanted[0]) * matrix,
        launches=10 * passes + 10,
        scratch=copied * matrix + 48 * (u.size + v.size) + partial_sums,
    )


def _vjp(
    cotangents: tuple[Term | None, ...],
    outputs: tuple[Term, ...],
    weight: Term,
    *vectors: Term | None,
    dim: int,
    batch_dims: int | None,
    **attrs: object,
) -> Term:
    """Computes `g / sigma + (g_sigma - sum(g * out) / sigma) * outer(u, v)`."""
    out, u, v, sigma = outputs
    g, _, _, factor = cotangents
    dims = batch_dims or 0
    batch, shape = weight.shape[:dims], weight.shape[dims:]
    ones, dim = (1,) * len(shape), dim % len(shape)
    # With no batch, the scalars broadcast as they are.
    scalars = (*batch, *ones) if batch else ()
    sigma, factor, direct = sigma.reshape(scalars), factor and factor.reshape(scalars), None
    if g is not None:
        if is_half(out.dtype):
            out = weight.widen() / sigma
        direct = g.widen() / sigma
        overlap = (direct * out).sum(range(dims, weight.ndim)).reshape(scalars)
        factor = -overlap if factor is None else factor - overlap
    assert factor is not None
    u = u.reshape((*batch, *resized(ones, dim, shape[dim])))
    through_sigma = factor * u * v.reshape((*batch, *resized(shape, dim, 1)))
    return through_sigma if direct is None else direct + through_sigma


OPS = (
    itemwise.primitive(
        "spectral_norm",
        "Divides a weight by an estimate of its largest singular value.",
        """\
Axis `dim` moves to the front and the rest are flattened, which gives the h×w matrix W. Then, \
`power_iters` times: `v = Wᵀu`, `v /= |v| + eps`, `u = Wv`, `u /= |u| + eps`. Finally \
`sigma = u·(Wv)` and `out = weight / sigma`. u, v and sigma have the weight's dtype, or float32 \
for a half-precision weight.

sigma approaches the true norm from below, and one iteration from a fresh start can be a quarter \
short. Pass the returned u to the next call to go on from it. With `power_iters=0`, u and v are \
both required and used as given, and sigma may be negative. Asking for `sigma` alone skips the \
work and memory of `out`.

Errors: fewer than 2 axes, a weight that is empty or not a real float, `dim` out of range, a wrong \
u or v shape, negative `power_iters`, a negative or non-finite `eps`, a sigma that is zero or not \
finite.

Gradient, for the weight only: `(g - sum(g * out) * R) / sigma`, where R is `outer(u, v)` laid \
out in the weight's axes. The gradient of sigma is R. The returned u and v are constants at every \
order. To differentiate an earlier call, pass its own inputs again, or the u and v that it \
returned with `power_iters=0`:

```python
r = client.call("spectral_norm", w, u, power_iters=1)
dw, _ = client.vjp("spectral_norm", w, u, power_iters=1, cotangent=g)  # right
dw, _, _ = client.vjp("spectral_norm", w, r.u, r.v, power_iters=0, cotangent=g)  # right
dw, _, _ = client.vjp("spectral_norm", w, r.u, r.v, cotangent=g)  # wrong: iterates once more
```

Paddle's early kernel merged axes 0 to `dim` into the rows, left the result as h×w, dropped u and \
v, and had an empty gradient. For that meaning of `dim`, reshape first.""",
        inputs=(
            Input("weight", "A real float tensor with at least 2 axes.", vjp=_vjp),
            Input(
                "u",
                "`[h]`. By default, a fixed pseudo-random unit vector, the same on every device.",
                optional=True,
            ),
            Input("v", "`[w]`. Used only if `power_iters` is 0.", optional=True),
        ),
        infer=_infer,
        cost=_cost,
        attributes=(
            Attribute(
                "dim", "int", "The axis of W's rows. Negative counts from the end.", default=0
            ),
            Attribute("power_iters", "int", "The number of iterations.", default=1),
            Attribute("eps", "float", "Added to each norm before dividing by it.", default=1e-12),
        ),
        outputs=(
            Output("out", "`weight / sigma`, in the weight's shape and dtype."),
            Output("u", "The final u.", constant=True),
            Output("v", "The final v.", constant=True),
            Output("sigma", "The estimate of the norm, 0-d."),
        ),
        layout=Layout.DENSE,
        iteration_attribute="power_iters",
        returns_new_memory=True,
    ),
)
