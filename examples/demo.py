"""Starts a server, runs five ops through it, and checks each against NumPy."""

from typing import Any

import numpy as np

import ndwire


def show(what: str, got: Any, want: Any) -> None:
    np.testing.assert_allclose(got, want, rtol=1e-6)
    value = f"= {got}" if got.ndim == 0 else f"{got.dtype}{list(got.shape)}"
    print(f"{what:<48}{value:<24}matches NumPy")


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((64, 5)), rng.standard_normal((48, 5))
    with ndwire.local() as client:
        devices = ", ".join(worker.device for worker in client.info().workers)
        print(f"A server is running at {client.address}, on {devices}.\n")

        c = client.call("matmul", a, b, transpose_y=True, alpha=0.5)
        show("c = matmul(a, b, transpose_y=True, alpha=0.5)", c, 0.5 * a @ b.T)

        stacked = client.call("reshape", c, shape=[0, 6, -1])
        show("reshape(c, shape=[0, 6, -1])", stacked, c.reshape(64, 6, 8))

        rows = client.call("expand_as", c[0], c)
        show("expand_as(c[0], c)", rows, np.broadcast_to(c[0], c.shape))

        show("matrix_rank(c)", client.call("matrix_rank", c), np.linalg.matrix_rank(c))

        sigma = client.call("spectral_norm", c, power_iters=200, outputs="sigma")
        show("spectral_norm(c, power_iters=200).sigma", sigma, np.linalg.norm(c, 2))

        da, _ = client.vjp("matmul", a, b, cotangent=c, transpose_y=True)
        show("the gradient of matmul for a", da, c @ b)

        print(f"\n{client.stats()}")


if __name__ == "__main__":
    main()
