"""Trains a spectrally normalised network on scikit-learn's digits, on a server.

    pip install scikit-learn
    python examples/train_digits.py

The images are uploaded once. After that, a step sends only the hash of its graph, the ids of its
arrays and the learning rate.
"""

import argparse
import itertools
import math
import os
import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ndwire
import ndwire.array_api as xp
from ndwire import RemoteArray

Arrays = list[RemoteArray]

WIDTHS = (64, 128, 64, 10)
STEPS, BATCH, RATE = 300, 128, 0.5
# Each layer has a norm of 1, which would keep the logits too close together to be confident.
LOGIT_SCALE = 8.0


def forward(
    weights: Arrays, biases: Arrays, us: Arrays, x: RemoteArray
) -> tuple[RemoteArray, Arrays]:
    """The logits, and each layer's u after one more power iteration."""
    next_us = []
    for layer, (weight, bias, u) in enumerate(zip(weights, biases, us, strict=True)):
        normalised = ndwire.op("spectral_norm", weight, u)
        x = (xp.maximum(x, 0) if layer else x) @ normalised.out + bias
        next_us.append(normalised.u)
    return LOGIT_SCALE * x, next_us


def loss(
    weights: Arrays, biases: Arrays, us: Arrays, images: RemoteArray, labels: RemoteArray
) -> tuple[RemoteArray, Arrays]:
    logits, us = forward(weights, biases, us, images)
    log_probabilities = xp.special.log_softmax(logits, axis=1)
    return -xp.mean(xp.take_along_axis(log_probabilities, labels[:, None], axis=1)), us


def train(images: RemoteArray, labels: RemoteArray) -> tuple[Arrays, Arrays, Arrays]:
    """The weights, the biases and each layer's u."""

    @ndwire.program
    def step(
        weights: Arrays, biases: Arrays, us: Arrays, seed: RemoteArray, rate: float
    ) -> tuple[Arrays, Arrays, Arrays, RemoteArray]:
        batch = xp.random.integers(BATCH, seed=seed, high=len(images))
        differentiate = ndwire.value_and_grad(loss, argnums=(0, 1), has_aux=True)
        (value, us), (dw, db) = differentiate(weights, biases, us, images[batch], labels[batch])
        weights = [w - rate * d for w, d in zip(weights, dw, strict=True)]
        biases = [b - rate / LOGIT_SCALE * d for b, d in zip(biases, db, strict=True)]
        return weights, biases, us, value

    weights = [
        xp.random.normal(shape, seed=layer, scale=shape[0] ** -0.5, dtype=xp.float32)
        for layer, shape in enumerate(itertools.pairwise(WIDTHS))
    ]
    biases = [xp.zeros(width, dtype=xp.float32) for width in WIDTHS[1:]]
    us = [ndwire.op("spectral_norm", weight, power_iters=10).u for weight in weights]
    # An array, since a new Python int would trace the step again.
    seed = xp.asarray(0)
    for index in range(STEPS):
        rate = RATE * (1 + math.cos(math.pi * index / STEPS)) / 2
        weights, biases, us, value = step(weights, biases, us, seed, rate)
        seed += 1
        if (index + 1) % 100 == 0:
            print(f"step {index + 1}: loss {float(value):.3f}")
    return weights, biases, us


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--address",
        default=os.environ.get("NDWIRE_ADDRESS"),
        help="a running server; by default NDWIRE_ADDRESS, or else a private one is started",
    )
    options = parser.parse_args()
    pixels, digits = load_digits(return_X_y=True)
    pixels = (pixels / 8 - 1).astype("float32")
    parts = train_test_split(pixels, digits, test_size=0.25, stratify=digits, random_state=0)
    try:
        with ndwire.connect(options.address) if options.address else ndwire.local() as client:
            images, held_images, labels, held_labels = map(client.put, parts)
            logits, _ = forward(*train(images, labels), held_images)
            correct = int(xp.sum(xp.argmax(logits, axis=1) == held_labels))
    except ndwire.Error as cause:
        sys.exit(str(cause))
    print(f"held-out accuracy: {correct / len(held_labels):.1%} of {len(held_labels)} images")


if __name__ == "__main__":
    main()
