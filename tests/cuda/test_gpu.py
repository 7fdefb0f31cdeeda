"""The CUDA worker's control flow, driven through the fake CuPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndwire
from support.numerics import assert_same, sample
from support.servers import array, command, eventually, fails, fake_gpus

HANDLES = {"result_form": "RESULT_FORM_HANDLE"}
WEIGHT = np.ones((1500, 1500), "float32")


def heavy(server, **options):
    """Work that a GPU should finish first, whatever the number of cores here."""
    sigma = server.client.call("spectral_norm", WEIGHT, power_iters=60, outputs="sigma", **options)
    assert sigma == pytest.approx(1500, rel=1e-4)


def completed(server):
    return [worker.completed for worker in server.client.info().workers]


def test_each_gpu_gets_a_worker(serve_gpus):
    workers = serve_gpus("--gpu-memory-limit=1GiB", count=2).client.info().workers
    assert [worker.device for worker in workers] == ["cpu", "cuda:0", "cuda:1"]
    assert (workers[2].description, workers[2].memory_limit_bytes) == ("Fake GPU", 1 << 30)


def test_small_and_memory_bound_work_stays_on_the_cpu_and_heavy_work_does_not(serve_gpus):
    server = serve_gpus()
    server.client.call("matmul", np.eye(8), np.eye(8))
    server.client.call("negative", WEIGHT)
    assert completed(server) == [2, 0]
    heavy(server)
    assert completed(server) == [2, 1]
    heavy(server, device="cpu")
    server.client.call("negative", 1, device="cuda")
    assert completed(server) == [3, 2]
    with pytest.raises(ndwire.InvalidArgument, match="no device 'cuda:1', only cpu, cuda:0"):
        heavy(server, device="cuda:1")


def test_work_goes_to_the_idle_gpu(serve_gpus):
    server = serve_gpus(count=2)
    with ndwire.connect(server.address) as hog, ThreadPoolExecutor(1) as thread:
        thread.submit(hog.call, "spectral_norm", np.eye(2), power_iters=10**9, device="cuda:0")
        try:
            eventually(lambda: server.worker("cuda:0").active)
            heavy(server)
        finally:
            hog.close()
    assert completed(server) == [0, 0, 1]


def test_work_follows_its_data_and_data_moves_when_it_must(serve_gpus):
    server = serve_gpus(count=2)
    raw, x = server.raw, sample(np.random.default_rng(0), (2500, 1201))
    options = {**HANDLES, "device": "cuda:1"}
    handle = raw.call("negative", {"x": raw.upload(raw.open(), x)}, options=options)
    handle = handle.outputs["out"].held.handle
    assert server.worker("cuda:1").memory_used_bytes == x.nbytes
    for device, ran_on in [("", "cuda:1"), ("cuda:0", "cuda:0"), ("cpu", "cpu")]:
        reply = raw.call("sum", {"x": handle}, options={"device": device})
        assert reply.device == ran_on
        assert array(reply.outputs["out"]) == pytest.approx(-x.sum())
    assert_same(raw.download(handle), -x)
    raw.close(handle.session_id)
    assert server.worker("cuda:1").memory_used_bytes == 0


def test_work_that_cannot_fit_is_not_sent_to_the_gpu(serve_gpus):
    server = serve_gpus("--gpu-memory-limit=4MiB")
    heavy(server)
    assert (completed(server), server.worker("cuda:0").cpu_fallbacks) == ([1, 0], 0)
    with pytest.raises(ndwire.ResourceExhausted, match="--gpu-memory-limit is 4 MiB"):
        heavy(server, device="cuda:0")


def test_running_out_of_memory_falls_back_unless_pinned(serve_gpus, tmp_path):
    server = serve_gpus()
    (tmp_path / "oom-0").touch()
    heavy(server)
    assert (completed(server), server.worker("cuda:0").cpu_fallbacks) == ([1, 0], 1)
    with pytest.raises(ndwire.ResourceExhausted) as caught:
        heavy(server, device="cuda")
    assert caught.value.reason == "GPU_MEMORY_LIMIT"
    (tmp_path / "oom-0").unlink()
    heavy(server)
    assert completed(server) == [1, 1]


def test_failures_leave_nothing_on_the_gpu(serve_gpus, tmp_path):
    server = serve_gpus("--gpu-memory-limit=12MiB")
    (tmp_path / "solver-0").touch()
    for op, x, kind in [
        ("negative", WEIGHT, ndwire.ResourceExhausted),
        ("matrix_rank", np.full((9, 9), np.nan), ndwire.InvalidArgument),
        ("matrix_rank", np.eye(9), ndwire.Internal),
    ]:
        with pytest.raises(kind) as caught:
            server.client.call(op, x, device="cuda")
        assert "devInfo" not in str(caught.value)
        worker = server.worker("cuda:0")
        assert (worker.memory_used_bytes, worker.fault) == (0, "")
    assert "devInfo" in server.log


def test_a_poisoned_gpu_leaves_the_pool(serve_gpus, tmp_path):
    server = serve_gpus()
    options = {**HANDLES, "device": "cuda"}
    lost = server.raw.call("negative", {"x": [1.0]}, options=options).outputs["out"].held.handle
    (tmp_path / "poison-0").touch()
    heavy(server)
    heavy(server)
    assert (completed(server), server.worker("cuda:0").cpu_fallbacks) == ([2, 1], 1)
    with pytest.raises(ndwire.Unavailable, match="cuda:0 has failed: cudaErrorIllegalAddress"):
        heavy(server, device="cuda:0")
    for attempt in (server.raw.download, lambda x: server.raw.call("negative", {"x": x})):
        with fails("UNAVAILABLE", "DEVICE_FAILED"):
            attempt(lost)
    status = command("status", "--address", server.address).stdout
    assert "cuda:0 has failed: cudaErrorIllegalAddress" in status


def test_a_named_gpu_that_is_poisoned_ends_the_server(serve, tmp_path):
    server = serve("--devices=cpu,cuda:0", env=fake_gpus(tmp_path))
    (tmp_path / "poison-0").touch()
    with pytest.raises(ndwire.Unavailable):
        heavy(server, device="cuda:0")
    assert server.process.wait(30) == 1
    assert "ERROR cuda:0 has failed, and only" in server.log.splitlines()[-1]


@pytest.fixture(params=["no CuPy", "no driver", "no start"])
def broken(request, tmp_path):
    """An environment without a usable GPU, and what the server should say of it."""
    if request.param == "no CuPy":
        (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError('no cupy', name='cupy')")
        return {"PYTHONPATH": str(tmp_path)}, "CuPy is not installed"
    if request.param == "no driver":
        return fake_gpus(tmp_path, 0), "cudaErrorInsufficientDriver"
    (tmp_path / "oom-0").touch()
    return fake_gpus(tmp_path), "cuda:0 does not start"


def test_auto_says_why_in_one_line_and_serves_on_the_cpu(serve, broken):
    env, why = broken
    server = serve("--devices=auto", "--http=off", env=env)
    heavy(server)
    assert completed(server) == [1]
    (line,) = [line for line in server.log.splitlines() if "worker cpu" not in line]
    assert why in line


def test_a_named_gpu_must_be_there(broken):
    env, why = broken
    result = command("serve", "--listen=127.0.0.1:0", "--devices=cpu,cuda:0", env=env)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert why in line


def test_a_named_gpu_past_the_last(tmp_path):
    result = command("serve", "--listen=127.0.0.1:0", "--devices=cuda:1", env=fake_gpus(tmp_path))
    assert result.returncode == 1
    assert result.stderr == "ndwire: --devices names cuda:1, but the last GPU is cuda:0\n"
