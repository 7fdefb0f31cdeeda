"""Lowering comes under the same cancellation and memory limit as a run."""

import grpc
import numpy as np
import pytest

import ndwire
from support.onnx_models import model, publish
from support.raw_functions import RawFunctions
from support.servers import Server, eventually

SHORT, LONG = np.ones(1, np.float32), np.ones(2, np.float32)


def with_slow_shape(nodes, **weights):
    """Its `nodes` work out a size of 1, with much work unless x has one element."""
    text = f"""g (float[n] x) => (float[] y) {{
        n = Size(x)
        more = Sub(n, one)
        count = Mul(more, many)
        {nodes}
        y = Expand(x, size)
    }}"""
    return model(text, one=1, **weights)


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    (quotas := folder / "quotas").write_text("[default]\nqueue = 1\n")
    with Server(folder, f"--quotas={quotas}", "--memory-limit=32MiB") as server:
        yield server


def test_a_cancelled_call_stops_its_lowering(limited):
    loop = """size = Loop(count, yes, one) <body = b (int64 i, bool c, int64 a)
        => (bool d, int64 e) {
        d = Equal(a, one)
        e = Abs(a)
    }>"""
    name = publish(limited.client, with_slow_shape(loop, yes=True, many=1 << 60)).name
    functions = RawFunctions(limited)
    with pytest.raises(grpc.RpcError) as late:
        functions.stub.CallFunction(functions.request(name, {"x": LONG}), timeout=0.5)
    assert late.value.code().name == "DEADLINE_EXCEEDED"

    def has_its_place_back():
        try:
            return functions.y(name, SHORT).tolist() == [1]
        except grpc.RpcError:
            return False

    # Left alone, the lowering would go on for 20 s.
    eventually(has_its_place_back, seconds=8)


def test_what_lowering_computes_counts_as_memory(limited):
    nodes = "end = Add(count, two) all = Range(one, end, one) size = ReduceMin(all)"
    function = publish(limited.client, with_slow_shape(nodes, two=2, many=8 << 20))
    with pytest.raises(ndwire.ResourceExhausted, match=r"lowering the model needs.*memory-limit"):
        function(LONG)
    assert function(SHORT).tolist() == [1]
