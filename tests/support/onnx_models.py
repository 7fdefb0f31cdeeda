"""Small ONNX models written as text, and their results in ONNX Runtime."""

from itertools import count

import numpy as np
import onnx
import onnx.parser
import pytest

_NAMES = (f"model{i}" for i in count())


def model(text, opset=21, imports="", **weights):
    """Parses a graph, and any functions after it, and gives it these initializers."""
    parsed = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{imports}]> {text}'
    )
    for name, array in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return parsed


def publish(client, source, **options):
    data = source if isinstance(source, bytes) else source.SerializeToString()
    return client.functions.publish(next(_NAMES), data, **options)


def assert_matches_runtime(function, source, *inputs, tolerance=1e-5):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(source.SerializeToString(), options)
    inputs = [np.asarray(x) for x in inputs]
    expected = session.run(
        None, {p.name: x for p, x in zip(session.get_inputs(), inputs, strict=True)}
    )
    results = function(*inputs)
    for got, want in zip(results if len(expected) > 1 else [results], expected, strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
