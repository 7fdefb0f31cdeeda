"""Ordinary networks, exported from PyTorch by either of its exporters, against PyTorch."""

import numpy as np
import pytest

from support.onnx_models import publish

pytestmark = pytest.mark.torch

NETWORKS = [
    *("bert", "roberta", "mpnet", "deberta", "gpt2", "llama", "clip_text", "t5", "whisper"),
    *("vit", "swin", "convnext", "mobilenet", "unet", "lstm", "gru", "encoder"),
]
# The dynamo exporter takes seconds for each, so the others are left to the stress run.
QUICK_WITH_DYNAMO = {"unet"}


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(
            name, dynamo, marks=[pytest.mark.stress] * (dynamo and name not in QUICK_WITH_DYNAMO)
        )
        for name in NETWORKS
        for dynamo in (False, True)
    ],
)
def test_a_network_matches_pytorch(client, name, dynamo):
    from support import model_zoo

    module, model = model_zoo.export(name, dynamo)
    inputs = model_zoo.NETWORKS[name].inputs(*model_zoo.SIZES)
    expected = module(*inputs).detach().numpy()
    is_dynamic = isinstance(publish(client, model).info.inputs[0].shape[0], str)
    for batched in (False, True)[: 1 + is_dynamic]:
        got = publish(client, model, batched=batched)(*[x.numpy() for x in inputs])
        np.testing.assert_allclose(got, expected, 0, 1e-4 * abs(expected).max(), strict=True)
