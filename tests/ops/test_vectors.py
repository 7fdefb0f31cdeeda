"""The reference vectors, whose answers come from PaddlePaddle, PyTorch or the contract."""

import json
from pathlib import Path

import numpy as np
import pytest

import ndwire
from support.numerics import double

LINES = Path(__file__).with_name("op_vectors.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]


def load(tensor):
    def number(value):
        if isinstance(value, list):
            return complex(*map(float, value))
        return float(value) if isinstance(value, str) else value

    return np.array(list(map(number, tensor["data"])), tensor["dtype"]).reshape(tensor["shape"])


def check(got, tensor, case):
    want = load(tensor)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(double(got), double(want), rtol=case["rtol"], atol=case["atol"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_vector(on, case):
    op = case["op"]
    inputs = {name: load(tensor) for name, tensor in case["inputs"].items()}
    if "error" in case:
        with pytest.raises(ndwire.InvalidArgument, match=f"^{op}: "):
            on.call(op, **inputs, **case["attrs"])
        return
    results = on.call(op, **inputs, **case["attrs"], outputs=list(case["outputs"]))
    for name, tensor in case["outputs"].items():
        check(getattr(results, name), tensor, case)
    if "grads" in case:
        gradients = on.vjp(op, **inputs, **case["attrs"], cotangent=load(case["cotangent"]))
        for name, gradient in zip(inputs, gradients, strict=True):
            if name in case["grads"]:
                check(gradient, case["grads"][name], case)
            else:
                assert gradient is None
