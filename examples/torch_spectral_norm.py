"""Uses a server's spectral_norm as a differentiable function inside a PyTorch model.

pip install torch
python examples/torch_spectral_norm.py
"""

from typing import Any

import torch
from torch import Tensor, nn

import ndwire


class SpectralNorm(torch.autograd.Function):
    """`apply(client, weight, u, v, power_iters)` gives the normalised weight, and the new u and v.

    Its gradient cannot be differentiated again.
    """

    @staticmethod
    def forward(
        ctx: Any, client: ndwire.Client, weight: Tensor, u: Tensor, v: Tensor, power_iters: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = client.call("spectral_norm", weight.detach(), u, v, power_iters=power_iters)
        out, u, v = map(torch.from_numpy, (result.out, result.u, result.v))
        ctx.client = client
        ctx.save_for_backward(weight, u, v)
        ctx.mark_non_differentiable(u, v)
        return out, u, v

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        weight, u, v = ctx.saved_tensors
        # The saved u and v are the ones that gave the output, so they must not be iterated again.
        gradient, _, _ = ctx.client.vjp(
            "spectral_norm", weight.detach(), u, v, power_iters=0, cotangent=cotangent
        )
        return None, torch.from_numpy(gradient), None, None, None


class NormalisedLinear(nn.Linear):
    """A linear layer whose spectral norm is 1. Each training step iterates u and v once."""

    u: Tensor
    v: Tensor

    def __init__(self, client: ndwire.Client, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.client = client
        start = client.call("spectral_norm", self.weight.detach(), power_iters=15)
        self.register_buffer("u", torch.from_numpy(start.u))
        self.register_buffer("v", torch.from_numpy(start.v))

    def forward(self, x: Tensor) -> Tensor:
        weight, self.u, self.v = SpectralNorm.apply(
            self.client, self.weight, self.u, self.v, 1 if self.training else 0
        )
        return nn.functional.linear(x, weight, self.bias)


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    y = x.norm(dim=1, keepdim=True)
    with ndwire.local() as client:
        model = nn.Sequential(
            NormalisedLinear(client, 8, 32), nn.ReLU(), NormalisedLinear(client, 32, 1)
        )
        optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
        for step in range(101):
            loss = nn.functional.mse_loss(model(x), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step % 25 == 0:
                print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
