"""One run's copies go on while another has the GPU. The fake holds work up, so nothing is timed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from ndwire.v1.run_pb2 import CallRequest
from support.gpu_counts import counted
from support.servers import Server, array, eventually, fake_gpus

MIB = 1 << 20
X = np.arange(MIB, dtype="float32")
HANDLE = {"result_form": "RESULT_FORM_HANDLE", "device": "cuda"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    flags = "--devices=auto", "--gpu-memory-limit=60MiB"
    with Server(folder, *flags, env=fake_gpus(folder)) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def gpu(shared):
    eventually(lambda: state(shared) == (0, 0, 0))
    return shared


@pytest.fixture
def threads():
    with ThreadPoolExecutor(12) as pool:
        yield pool


def state(server):
    """The GPU's runs, and its MiB in use and in idle copies."""
    worker = server.worker("cuda:0")
    return worker.active, worker.memory_used_bytes // MIB, worker.memory_cached_bytes // MIB


def negative(server, x, **options):
    return server.client.call("negative", x, **{"device": "cuda", **options})


@contextmanager
def held_up(server, threads, what, x):
    """Keeps a run on `x` stuck in its "kernels" or its "downloads" until the block ends."""
    hold, held = (server.data.parent / name for name in (f"hold-{what}-0", "held-0"))
    held.unlink(missing_ok=True)
    hold.touch()
    try:
        run = threads.submit(negative, server, x)
        eventually(held.exists)
        yield
        assert not run.done()
    finally:
        hold.unlink()
    assert (run.result() == -x).all()


def test_a_queued_run_sends_its_input_while_another_computes(gpu, threads):
    with counted(gpu) as counts:
        with held_up(gpu, threads, "kernels", X[:1]):
            queued = threads.submit(negative, gpu, X)
            eventually(lambda: state(gpu) == (2, 0, 4))
        assert (queued.result() == -X).all()
    assert counts.bytes_to_device == counts.bytes_to_host == X.nbytes + 4


def test_a_tensor_is_downloaded_while_a_run_computes(gpu, threads):
    session = gpu.raw.open()
    options = {**HANDLE, "session_id": session}
    reply = gpu.raw.call("negative", {"x": gpu.raw.upload(session, X)}, options=options)
    with held_up(gpu, threads, "kernels", X[:1]):
        assert (gpu.raw.download(reply.outputs["out"].held.handle) == -X).all()
    gpu.raw.close(session)


def test_a_run_computes_while_another_downloads_its_result(gpu, threads):
    with held_up(gpu, threads, "downloads", X):
        reply = gpu.raw.call("negative", {"x": [2.0]}, options=HANDLE)
    handle = reply.outputs["out"].held.handle
    assert (reply.device, gpu.raw.download(handle).tolist()) == ("cuda:0", [-2])
    gpu.raw.close(handle.session_id)


def test_a_run_waits_for_the_memory_of_a_result_that_is_on_its_way_out(gpu, threads):
    large = np.tile(X, 6)
    with held_up(gpu, threads, "downloads", large):
        later = threads.submit(negative, gpu, large + 1)
        # Its input is there, and its result has no room.
        eventually(lambda: state(gpu) == (2, 48, 0))
    assert (later.result() == -large - 1).all()


def test_queued_runs_take_a_bounded_part_of_the_memory_and_give_it_up(gpu, threads):
    with held_up(gpu, threads, "kernels", X[:1]):
        inputs = [np.tile(X, 6), *(X + number for number in range(7))]
        queued = [threads.submit(negative, gpu, x) for x in inputs[1:]]
        eventually(lambda: state(gpu) == (8, 0, 28))
        queued.insert(0, threads.submit(negative, gpu, inputs[0]))
        eventually(lambda: state(gpu)[0] == 9)
        assert state(gpu) == (9, 0, 28)
    for x, run in zip(inputs, queued, strict=True):
        assert (run.result() == -x).all()


def test_kernels_can_use_memory_that_is_free_only_on_the_uploads_stream(gpu):
    (split := gpu.data.parent / "split-0").touch()
    try:
        assert (negative(gpu, X) == -X).all()
    finally:
        split.unlink()
    eventually(lambda: state(gpu) == (0, 0, 0))


def test_a_run_that_is_cancelled_in_the_queue_leaves_nothing(gpu, threads):
    with held_up(gpu, threads, "kernels", X[:1]):
        fields = {"op": "negative", "options": {"device": "cuda"}}
        call = gpu.raw.stub.Call.future(gpu.raw.request(CallRequest, fields, {"x": X}, None))
        eventually(lambda: state(gpu) == (2, 0, 4))
        call.cancel()
        eventually(lambda: state(gpu) == (1, 0, 0))


@pytest.mark.parametrize(("count", "most_syncs"), [(1, 3), (MIB, 4), (6 * MIB, 8)])
def test_a_call_copies_each_byte_once_and_waits_once_for_each_piece(gpu, count, most_syncs):
    x = np.arange(count, dtype="float32")
    with counted(gpu) as counts:
        assert (negative(gpu, x) == -x).all()
    assert counts.bytes_to_device == counts.bytes_to_host == x.nbytes
    assert counts.syncs <= most_syncs


def test_small_inputs_need_no_wait_of_their_own(gpu):
    values = {f"x{index}": np.full(3, float(index)) for index in range(20)}
    nodes = [("add", [f"s{i - 1}" if i > 1 else "x0", f"x{i}"], [f"s{i}"]) for i in range(1, 20)]
    with counted(gpu) as counts:
        reply = gpu.raw.run(nodes, values, outputs=["s19"], options={"device": "cuda"})
    assert array(reply.outputs["s19"]).tolist() == [190] * 3
    assert counts.syncs <= 3
