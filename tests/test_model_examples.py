"""The examples that train or run a model."""

import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers

import generate_text
import ndwire
import ndwire.array_api
from generate_text import GPT2
from support.servers import ROOT

LAYERS, HEADS, WIDTH, VOCABULARY, POSITIONS = 2, 3, 12, 50, 16


def run(script, *arguments):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_digits_are_learnt(server):
    output = run("train_digits.py", "--address", server.address)
    assert float(re.search(r"held-out accuracy: ([\d.]+)% of 450", output)[1]) >= 95


@pytest.fixture(scope="module")
def weights():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    parts = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    for name, shape in {**parts, "ln_f": (WIDTH,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    scales = {
        name: 0.1 if name.endswith("bias") else 0.4 if ".c_" in name else 1 for name in shapes
    }
    return {name: scales[name] * rng.standard_normal(shapes[name], "f4") for name in shapes}


def uncached_logits(weights, tokens):
    """Every position's logits, in float64, a head at a time."""
    w = {name: weight.astype(float) for name, weight in weights.items()}

    def norm(name, x):
        x = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    future = np.triu(np.full((len(tokens), len(tokens)), -np.inf), 1)
    for layer in (f"h.{i}" for i in range(LAYERS)):
        parts = np.hsplit(linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)), 3 * HEADS)
        heads = [
            softmax(q @ k.T / np.sqrt(WIDTH // HEADS) + future, axis=1) @ v
            for q, k, v in (parts[head::HEADS] for head in range(HEADS))
        ]
        x = x + linear(f"{layer}.attn.c_proj", np.hstack(heads))
        h = linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(f"{layer}.mlp.c_proj", h)
    return norm("ln_f", x) @ w["wte.weight"].T


def generated(xp, weights, prompt, count):
    tokens, logits = zip(*GPT2(xp, weights, HEADS).generate(prompt, count), strict=True)
    return xp.concat(tokens).tolist(), np.asarray(xp.stack(logits))


@pytest.mark.parametrize(
    ("prompt", "count"), [([7, 0, 49, 7], 12), ([3], 6), ([3], 1), ([1, 2], 1)]
)
def test_gpt2_matches_numpy_and_an_uncached_pass(server, weights, prompt, count):
    with ndwire.connect(server.address):
        tokens, logits = generated(ndwire.array_api, weights, prompt, count)
    local_tokens, local_logits = generated(np, weights, prompt, count)
    want = uncached_logits(weights, prompt + tokens[:-1])[len(prompt) - 1 :]
    assert tokens == local_tokens == want.argmax(1).tolist()
    assert len(tokens) == count
    assert logits.dtype == local_logits.dtype == np.float32
    assert_allclose(logits, local_logits, atol=1e-4)
    assert_allclose(logits, want, atol=1e-4)


def test_gpt2_is_traced_once_for_the_prompt_and_once_for_the_rest(server, weights):
    traced = []

    class Counted(GPT2):
        def step(self, tokens, *rest):
            traced.append(len(tokens))
            return super().step(tokens, *rest)

    with ndwire.connect(server.address):
        assert len(Counted(ndwire.array_api, weights, HEADS).complete([1, 2, 3], 10)) == 10
    assert traced == [3, 1]


def test_comparing_notices_other_logits(server, weights, capsys):
    other = {**weights, "ln_f.bias": weights["ln_f.bias"] + 0.1}
    with ndwire.connect(server.address):
        remote = GPT2(ndwire.array_api, weights, HEADS)
        generate_text.compare(remote, GPT2(np, weights, HEADS), [1, 2], 3)
        with pytest.raises(ValueError, match="logits differ"):
            generate_text.compare(remote, GPT2(np, other, HEADS), [1, 2], 3)
    assert capsys.readouterr().out.count("tokens a second") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["a " * 1024, "--tokens", "1"], "1,024 positions"),
        (["a", "--tokens", "1024"], "1,024 positions"),
        (["a", "--tokens", "0"], "1 or more"),
        (["a\udcff"], "utf-8"),
        (["a", "--tokens", "1023"], "cannot download distilbert/distilgpt2: no network"),
    ],
)
def test_bad_input_for_text_gives_one_line(monkeypatch, tmp_path, arguments, message):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def download(model, file):
        if file != "tokenizer.json":
            raise OSError("no network\nand more advice")
        return str(tmp_path / file)

    monkeypatch.setattr(generate_text, "hf_hub_download", download)
    monkeypatch.setattr(sys, "argv", ["generate_text.py", *arguments])
    with pytest.raises(SystemExit, match=message) as stopped:
        generate_text.main()
    assert "\n" not in stopped.value.code


@pytest.mark.download
def test_distilgpt2_continues_as_transformers_does(server):
    prompt = "The meaning of life is"
    output = run(
        "generate_text.py", prompt, "--tokens", "12", "--compare", "--address", server.address
    )
    assert output.startswith(f"{prompt} to be understood as a whole, and to be understood as\n")
    assert "The logits match NumPy's" in output
    assert output.count("tokens a second") == 2


@pytest.mark.torch
def test_the_torch_layer_matches_autograd_over_several_steps(client):
    torch = pytest.importorskip("torch")
    from torch_spectral_norm import NormalisedLinear

    torch.manual_seed(0)
    layer = NormalisedLinear(client, 5, 4).double()
    # Far from converged, so that an iteration too many or too few shows.
    layer.u = torch.nn.functional.normalize(torch.randn(4, dtype=torch.float64), dim=0)
    weight, u = layer.weight.detach().clone().requires_grad_(), layer.u.clone()
    optimiser = torch.optim.SGD([layer.weight, weight], lr=0.05)
    for training in (True, True, False, True, True):
        layer.train(training)
        got, want = [], []
        # Two passes before one backward, as in a GAN: each must keep its own u and v.
        for x in torch.randn(2, 3, 5, dtype=torch.float64):
            if training:
                v = torch.nn.functional.normalize(weight.detach().T @ u, dim=0)
                u = torch.nn.functional.normalize(weight.detach() @ v, dim=0)
            got.append(layer(x))
            want.append(x @ (weight / (u @ weight @ v)).T + layer.bias.detach())
        optimiser.zero_grad()
        torch.cat(got + want).sin().sum().backward()
        torch.testing.assert_close((got, layer.u, layer.v), (want, u, v))
        torch.testing.assert_close(layer.weight.grad, weight.grad)
        optimiser.step()


@pytest.mark.torch
def test_the_torch_example_learns(capsys):
    pytest.importorskip("torch")
    from torch_spectral_norm import main

    main()
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 10
