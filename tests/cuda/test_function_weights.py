"""A published function's tensors stay on a GPU between calls, and go when it is deleted."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.gpu_counts import counted
from support.raw_functions import RawFunctions
from support.servers import array, eventually


@pytest.mark.parametrize("batched", [False, True])
def test_weights_are_sent_once_for_all_versions_that_have_them(serve_gpus, batched):
    server = serve_gpus()
    functions = RawFunctions(server)
    w = np.arange(512 * 512, dtype="f4").reshape(512, 512) % 3
    x = np.ones((2, 512) if batched else 512, "f4")
    with counted(server) as counts:
        for b in (1.0, 2.0):
            functions.publish_affine("f", w, b, batched=batched)
            for _ in range(3):
                response = functions.call("f", {"x": x}, options={"device": "cuda"})
                assert response.device == "cuda:0"
                assert_array_equal(array(response.outputs["y"]), x @ w + b)
    assert counts.bytes_to_device // w.nbytes == 1
    functions.delete("f")
    eventually(lambda: server.worker("cuda:0").memory_cached_bytes == 0)
