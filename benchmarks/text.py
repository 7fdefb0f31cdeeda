"""The text example's model, on a server and on NumPy."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import ndwire
import ndwire.array_api
from serving import started
from timing import Row, duel

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

from generate_text import GPT2, encode, load_tokenizer, load_weights

PROMPT, TOKENS = "The meaning of life is", 64


def text() -> Iterator[Row]:
    prompt, weights = encode(load_tokenizer(), PROMPT, TOKENS), load_weights()
    with started():
        remote, local = GPT2(ndwire.array_api, weights), GPT2(np, weights)
        yield duel(
            f"{TOKENS} tokens from distilgpt2, weights resident",
            lambda: remote.complete(prompt, TOKENS),
            lambda: local.complete(prompt, TOKENS),
            "NumPy",
            assert_array_equal,
            rounds=7,
            target=0.8,
        )
