"""The benchmarked work as one would write it for NumPy, CuPy or PyTorch, given as `xp`."""

from typing import Any

POWER_ITERS = 5


def spectral_norm(xp: Any, weight: Any, u: Any) -> tuple[Any, ...]:
    """As in ndwire, sigma takes no pass of its own."""
    for _ in range(POWER_ITERS):
        v = weight.T @ u
        v /= xp.linalg.norm(v) + 1e-12
        image = weight @ v
        u = image / (xp.linalg.norm(image) + 1e-12)
    sigma = u @ image
    return weight / sigma, u, v, sigma


def matmul_gradient(x: Any, y: Any, g: Any) -> tuple[Any, Any]:
    """Of `x @ y`, for a stack x and one matrix y."""
    return g @ y.T, (x.swapaxes(1, 2) @ g).sum(0)


def folded_gradient(x: Any, y: Any, g: Any) -> tuple[Any, Any]:
    """The same, with the stack's rows as one tall matrix."""
    tall_x, tall_g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
    return (tall_g @ y.T).reshape(x.shape), tall_x.T @ tall_g


def seven_ops(xp: Any, x: Any, y: Any) -> Any:
    return xp.tanh(x * y + 0.5) * x - y * y + 1.0


def stencil(x: Any, out: Any) -> Any:
    """Sets the inside of `out` to the mean of each element of x and its four neighbours."""
    out[1:-1, 1:-1] = 0.2 * (
        x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    )
    return out
