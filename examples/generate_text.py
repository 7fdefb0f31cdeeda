"""Generates text with distilgpt2, on a server. The same model code runs on NumPy.

    pip install huggingface-hub 'tokenizers<1'
    python examples/generate_text.py "The meaning of life is" --tokens 40 --compare

The weights, about 350 MB, are downloaded on the first run and uploaded once in each.
"""

import argparse
import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import ndwire
import ndwire.array_api

Array: TypeAlias = Any
"""An array of whichever namespace the model was given."""
Cache: TypeAlias = list[Array]
"""Each layer's keys and values, as [2, heads, positions, head width]."""

MODEL = "distilbert/distilgpt2"
HEADS, POSITIONS = 12, 1024
LOGIT_TOLERANCE = 1e-2


class GPT2:
    """GPT-2 in the array API. `xp` is `numpy` or `ndwire.array_api`."""

    def __init__(self, xp: ModuleType, weights: Mapping[str, Array], heads: int = HEADS) -> None:
        self.xp, self.heads = xp, heads
        self.weights = {name: xp.asarray(weight) for name, weight in weights.items()}
        self.layers = sum(name.endswith("ln_1.weight") for name in weights)

    def linear(self, name: str, x: Array) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def layer_norm(self, name: str, x: Array) -> Array:
        x = x - self.xp.mean(x, axis=-1, keepdims=True)
        x = x / self.xp.sqrt(self.xp.mean(x * x, axis=-1, keepdims=True) + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def gelu(self, x: Array) -> Array:
        return 0.5 * x * (1 + self.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def attention(self, layer: int, x: Array, cache: Cache, positions: Array, mask: Array) -> Array:
        xp, (count, span) = self.xp, mask.shape
        packed = xp.reshape(self.linear(f"h.{layer}.attn.c_attn", x), (count, 3, self.heads, -1))
        packed = xp.permute_dims(packed, (1, 2, 0, 3))
        cache[layer][:, :, positions] = packed[1:]
        query, (keys, values) = packed[0], cache[layer][:, :, :span]
        scores = xp.where(mask, query @ keys.mT / math.sqrt(query.shape[-1]), -xp.inf)
        shares = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
        mixed = shares @ values / xp.sum(shares, axis=-1, keepdims=True)
        merged = xp.reshape(xp.permute_dims(mixed, (1, 0, 2)), x.shape)
        return self.linear(f"h.{layer}.attn.c_proj", merged)

    def step(self, tokens: Array, positions: Array, cache: Cache, span: int) -> tuple[Array, ...]:
        """Writes the tokens into the cache, and attends to its first `span` positions.

        Returns the likeliest next token, its position, and the logits that chose it.
        """
        xp, embedding = self.xp, self.weights["wte.weight"]
        x = embedding[tokens] + self.weights["wpe.weight"][positions]
        mask = xp.arange(span) <= positions[:, None]
        for layer in range(self.layers):
            name = f"h.{layer}"
            x = x + self.attention(
                layer, self.layer_norm(f"{name}.ln_1", x), cache, positions, mask
            )
            hidden = self.linear(f"{name}.mlp.c_fc", self.layer_norm(f"{name}.ln_2", x))
            x = x + self.linear(f"{name}.mlp.c_proj", self.gelu(hidden))
        logits = self.layer_norm("ln_f", x[-1]) @ embedding.T
        return xp.argmax(logits, keepdims=True), positions[-1:] + 1, logits

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[tuple[Array, Array]]:
        """Yields each new token and its logits. It reads neither, so it waits for no server."""
        xp, embedding = self.xp, self.weights["wte.weight"]
        size = len(prompt) + count - 1
        shape = (2, self.heads, size, embedding.shape[1] // self.heads)
        cache = [xp.zeros(shape, dtype=embedding.dtype) for _ in range(self.layers)]
        tokens, positions = xp.asarray(prompt), xp.arange(len(prompt))
        remote = xp is ndwire.array_api
        step = ndwire.program(self.step) if remote else self.step
        for filled in range(len(prompt), size + 1):
            # A program is traced again for each new int, so its span stays the same.
            tokens, positions, logits = step(tokens, positions, cache, size if remote else filled)
            yield tokens, logits

    def complete(self, prompt: Sequence[int], count: int) -> list[int]:
        """The next `count` tokens, in one read."""
        tokens = self.xp.concat([token for token, _ in self.generate(prompt, count)])
        return list(tokens.tolist())


def download(file: str) -> str:
    try:
        return hf_hub_download(MODEL, file)
    except Exception as cause:
        why = str(cause).strip().partition("\n")[0]
        raise ValueError(f"cannot download {MODEL}: {why}") from None


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(download("tokenizer.json"))


def load_weights() -> dict[str, NDArray[Any]]:
    """The checkpoint, without the causal masks that it stores as `attn.bias`."""
    return {
        name.removeprefix("transformer."): weight
        for name, weight in load_file(download("model.safetensors")).items()
        if not name.endswith(".attn.bias")
    }


def encode(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """The prompt's tokens, which must leave room for `count` more."""
    if count < 1:
        raise ValueError(f"--tokens must be 1 or more, not {count}")
    # Bytes of the command line that are not text raise a ValueError here.
    text.encode()
    prompt = list(tokenizer.encode(text).ids)
    if not prompt:
        raise ValueError("the prompt is empty")
    if len(prompt) + count > POSITIONS:
        raise ValueError(
            f"the prompt's {len(prompt):,} tokens and {count:,} new ones do not fit in the "
            f"model's {POSITIONS:,} positions"
        )
    return prompt


def compare(remote: GPT2, local: GPT2, prompt: Sequence[int], count: int) -> None:
    """Checks every step's logits against NumPy's, and then times both."""
    got, want = (
        np.asarray(model.xp.stack([logits for _, logits in model.generate(prompt, count)]))
        for model in (remote, local)
    )
    difference = np.abs(got - want).max()
    if not difference <= LOGIT_TOLERANCE:
        raise ValueError(f"the logits differ from NumPy's by up to {difference:.2g}")
    print(f"\nThe logits match NumPy's to within {difference:.2g}.")
    for name, model in (("ndwire", remote), ("NumPy", local)):
        # Lets the last run's BLAS threads stop spinning.
        time.sleep(0.2)
        start = time.perf_counter()
        model.complete(prompt, count)
        print(f"{name}: {count / (time.perf_counter() - start):.1f} tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate (default: 40)")
    parser.add_argument(
        "--compare", action="store_true", help="also run on NumPy, and compare logits and speed"
    )
    parser.add_argument(
        "--address",
        default=os.environ.get("NDWIRE_ADDRESS"),
        help="a running server; by default NDWIRE_ADDRESS, or else a private one is started",
    )
    options = parser.parse_args()
    # It would otherwise log every retry of a download that fails.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        tokenizer = load_tokenizer()
        prompt = encode(tokenizer, options.prompt, options.tokens)
        weights = load_weights()
        with ndwire.connect(options.address) if options.address else ndwire.local():
            model = GPT2(ndwire.array_api, weights)
            tokens = prompt + model.complete(prompt, options.tokens)
            print(tokenizer.decode(tokens, skip_special_tokens=False))
            if options.compare:
                compare(model, GPT2(np, weights), prompt, options.tokens)
    except (ValueError, ndwire.Error) as cause:
        sys.exit(str(cause))


if __name__ == "__main__":
    main()
