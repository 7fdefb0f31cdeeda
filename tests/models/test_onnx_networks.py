"""Networks from either of PyTorch's exporters, against its values and gradients."""

import numpy as np
import pytest

import ndwire
from support.onnx_models import publish

pytestmark = pytest.mark.torch

NETWORKS = [
    *("bert", "roberta", "mpnet", "deberta", "gpt2", "llama", "clip_text", "t5", "whisper"),
    *("vit", "swin", "convnext", "mobilenet", "unet", "lstm", "gru", "encoder"),
]


# The dynamo exporter takes seconds for each, so it is left to `make test-networks`.
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.stress)])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches_pytorch(client, name, dynamo):
    from support import model_zoo

    module, model = model_zoo.export(name, dynamo)
    inputs = model_zoo.NETWORKS[name].inputs(*model_zoo.SIZES)
    expected = module(*inputs).detach().numpy()
    for batched in (False, True):
        got = publish(client, model, batched=batched)(*[x.numpy() for x in inputs])
        np.testing.assert_allclose(got, expected, 0, 1e-4 * abs(expected).max(), strict=True)
    if inputs[0].is_floating_point():
        function, x = publish(client, model), inputs[0].requires_grad_()
        weights = np.random.default_rng(0).standard_normal(expected.shape).astype(np.float32)
        module(x).backward(x.new_tensor(weights))
        got = ndwire.grad(lambda x: (function(x) * weights).sum())(client.put(x.detach().numpy()))
        np.testing.assert_allclose(got.numpy(), x.grad.numpy(), 0, 1e-2 * float(x.grad.abs().max()))
