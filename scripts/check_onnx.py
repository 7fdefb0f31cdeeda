"""Runs ONNX's node tests through a server, and prints the counts and the reasons for refusals.

It fails if any result is wrong, or if too few pass. Arguments are patterns such as `'*lstm*'`.
"""

import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import ndwire
from ndwire.ops.dtypes import BFLOAT16

LEAST_PASSED = 1960
# The tolerance that ONNX's own runner gives this dtype.
BFLOAT16_RTOL = 2**-6
REFUSALS = {"UNSUPPORTED_MODEL", "BAD_ARGUMENT"}


def is_on_tensors(case: Any) -> bool:
    """Says whether a test has no sequence or optional value among its inputs and outputs."""
    ports = [*case.model.graph.input, *case.model.graph.output]
    return all(port.type.HasField("tensor_type") for port in ports)


def as_array(value: Any) -> Any:
    is_message = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_message else np.asarray(value)


def matches(got: Any, expected: Any, case: Any) -> bool:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(got, expected)
    rtol = max(case.rtol, BFLOAT16_RTOL) if expected.dtype == BFLOAT16 else case.rtol
    return np.allclose(got.astype(complex), expected.astype(complex), rtol, case.atol, True)


def outcome(client: ndwire.Client, case: Any) -> tuple[str, str]:
    """Runs one test. Returns what came of it, and the reason or the test's name."""
    stage, name = "refused at publish", f"case{id(case)}"
    try:
        function = client.functions.publish(name, case.model.SerializeToString())
        stage = "refused at the call"
        for inputs, outputs in case.data_sets:
            results = function(*map(as_array, inputs))
            pairs = zip(results if len(outputs) > 1 else [results], outputs, strict=True)
            if not all(matches(got, as_array(expected), case) for got, expected in pairs):
                return "wrong", case.name
    except ndwire.Error as cause:
        if cause.reason not in REFUSALS:
            return "wrong", f"{case.name}: {cause}"
        return stage, str(cause).removeprefix(f"{name}: ").rpartition("support. ")[2]
    return "passed", ""


def main(patterns: list[str]) -> int:
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case
            for case in load_model_tests(kind="node")
            if is_on_tensors(case) and any(fnmatch(case.name, each) for each in patterns or "*")
        ]
    with ndwire.local() as client, ThreadPoolExecutor(2) as pool:
        outcomes = Counter(pool.map(partial(outcome, client), cases))
    totals = Counter(kind for kind, _ in outcomes.elements())
    for kind in ("refused at publish", "refused at the call", "wrong", "passed"):
        print(f"{totals[kind]:5} {kind}")
        for (each, why), count in outcomes.most_common():
            if each == kind and why:
                print(f"{count:11} {why}")
    print(f"{len(cases):5} in all")
    return int(totals["wrong"] > 0 or totals["passed"] < (1 if patterns else LEAST_PASSED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
