"""The text example's model, on a server and on NumPy."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import ndwire
import ndwire.array_api
from serving import started
from timing import Row, duel

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

from generate_text import GPT2, encode, load_tokenizer, load_weights

PROMPT, LENGTHS = "The meaning of life is", (64, 200)


def text() -> Iterator[Row]:
    prompt, weights = encode(load_tokenizer(), PROMPT, max(LENGTHS)), load_weights()
    with started():
        remote, local = GPT2(ndwire.array_api, weights), GPT2(np, weights)
        for tokens in LENGTHS:
            yield duel(
                f"{tokens} tokens from distilgpt2, weights resident",
                partial(remote.complete, prompt, tokens),
                partial(local.complete, prompt, tokens),
                "NumPy",
                assert_array_equal,
                rounds=5,
                target=1.1,
            )
