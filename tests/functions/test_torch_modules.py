"""PyTorch modules that the SDK exports, against PyTorch itself."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ndwire

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def test_a_module_in_training_and_its_gradient(client, torch, capfd):
    nn = torch.nn
    module = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)),
        *(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(8, 600),
            nn.LayerNorm(600),
        ),
    )
    module(torch.randn(4, 2, 8, 8))
    module[2].eval()
    modes = [part.training for part in module.modules()]
    state = {name: value.clone() for name, value in module.state_dict().items()}
    f = client.functions.publish("sdk.cnn", module, (torch.randn(1, 2, 12, 12),), batched=True)
    assert capfd.readouterr() == ("", "")
    assert [part.training for part in module.modules()] == modes
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)

    module.eval()
    for shape in ((1, 2, 12, 12), (3, 2, 17, 20)):
        x, weights = torch.randn(shape, requires_grad=True), torch.randn(600)
        want = module(x)
        (want * weights).sum().backward()
        assert_allclose(f(x), want.detach(), atol=1e-4)
        gradient = ndwire.grad(lambda x, w: (f(x) * w).sum())(
            client.put(x.detach()), weights.numpy()
        )
        assert_allclose(gradient.numpy(), x.grad, atol=1e-4)


def test_keywords_settings_and_named_results(client, torch):
    class Gate(torch.nn.Module):
        def forward(self, x, unused=None, *, gates, flip=False):
            return {"x": x * gates["in"][0], "sign": -x if flip else x, "note": "no tensor"}

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    f = client.functions.publish(
        "sdk.gate", Gate(), {"flip": True, "gates": {"in": (x,)}, "x": x.tolist()}
    )
    assert [port.name for port in f.info.inputs] == ["x", "gates_in_0"]
    y = x.reshape(3, 2)
    assert {name: value.tolist() for name, value in f(y, gates_in_0=y + 1)._asdict().items()} == {
        "x_output": (y * (y + 1)).tolist(),
        "sign": (-y).tolist(),
    }


def test_sizes_that_the_module_fixes(client, torch):
    class Squeezing(torch.nn.Module):
        def forward(self, x):
            return x.squeeze(0).sum(0)

    class RowByRow(torch.nn.Module):
        def forward(self, x):
            return torch.stack([row * 2 for row in x])

    x = torch.arange(12.0).reshape(3, 4)
    f = client.functions.publish("sdk.fixed", Squeezing(), (x[None],))
    assert f.info.inputs[0].shape == (1, "x_1", "x_2")
    assert_allclose(f(x.T[None]), x.sum(1))
    f = client.functions.publish("sdk.fixed", RowByRow(), (x[:2],), batched=True)
    assert_allclose(f(x), 2 * x)
    with pytest.raises(ndwire.InvalidArgument, match=r"Linear fails on the example: .*dtype"):
        client.functions.publish("sdk.fixed", torch.nn.Linear(4, 2), (x.double(),))


def test_a_module_that_cannot_be_exported(client, torch, monkeypatch, capfd):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    module, example = Branching(), (torch.ones(3),)
    with pytest.raises(ndwire.InvalidArgument, match=r"^PyTorch cannot export Branching: [^\n]+$"):
        client.functions.publish("sdk.unexported", module, example)
    assert module.training
    assert capfd.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ndwire.Error, match=r"^[^\n]*: pip install onnxscript$"):
        client.functions.publish("sdk.unexported", module, example)


@pytest.mark.download
def test_minilm(client, torch, transformers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    f = client.functions.publish("sdk.minilm", model, tokenizer(["An example."]), batched=True)
    for texts in (
        ["Hello"],
        ["A short one.", "One that is longer, so the others are padded.", "Hi"],
    ):
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        with torch.no_grad():
            want = model(**tokens)
        got = f(**tokens)
        assert_allclose(got.last_hidden_state, want.last_hidden_state, atol=1e-4)
        assert_allclose(got.pooler_output, want.pooler_output, atol=1e-4)
    remote = f(**{name: client.put(x) for name, x in tokens.items()})
    assert_allclose(remote.pooler_output.numpy(), want.pooler_output, atol=1e-4)
    job = client.jobs.submit(f, map(tokenizer, texts), outputs="pooler_output")
    assert_allclose([result.value for result in job.results()], want.pooler_output, atol=1e-4)
    client.functions.delete("sdk.minilm")


@pytest.mark.download
def test_resnet_50(client, torch, transformers):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    f = client.functions.publish("sdk.resnet", model, (torch.zeros(1, 3, 224, 224),))
    for pixels in (torch.randn(1, 3, 224, 224), torch.randn(3, 3, 65, 96)):
        with torch.no_grad():
            assert_allclose(f(pixels), model(pixels).logits, atol=1e-3)
    client.functions.delete("sdk.resnet")


@pytest.mark.download
def test_distilgpt2(client, torch, transformers):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    f = client.functions.publish("sdk.gpt", model, (torch.zeros(1, 8, dtype=torch.int64),))
    for shape in ((1, 1), (3, 21)):
        ids = torch.randint(50_000, shape)
        with torch.no_grad():
            assert_allclose(f(input_ids=ids), model(ids).logits, atol=2e-3)
    client.functions.delete("sdk.gpt")


def test_ports_may_have_the_names_of_ops_inside(client, torch):
    class Pooler(torch.nn.Module):
        def forward(self, relu):
            return {"mean": relu.relu().mean(1) * 2, "mul": relu.sum(1)}

    x = torch.randn(2, 3)
    got = client.functions.publish("sdk.names", Pooler(), x)(relu=x)
    assert_allclose(got, [*Pooler()(x).values()], atol=1e-6)
