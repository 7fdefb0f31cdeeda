"""A profile puts measured time, traffic and fallbacks on the lines that caused them."""

import asyncio
import runpy
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as remote_np
from ndwire.v1 import profile_pb2, run_pb2
from support.profiles import here, named, on, saved, steps
from support.proxies import cutting_proxy
from support.servers import SCRIPTS, Raw, Server, eventually, fails, fake_gpus, operand
from support.tenants import as_tenant, endless_calls, token_flag

RANDOM = np.random.default_rng(0)
SMALL, LARGE = RANDOM.standard_normal((4, 4)), RANDOM.standard_normal((730, 730))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A server whose plans do not change as they run."""
    folder = tmp_path_factory.mktemp("profiles")
    flags = token_flag(folder), "--jit=off"
    with Server(folder, *flags, token="ada-secret") as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def ada(plain):
    with as_tenant(plain, "ada") as client:
        yield client


@pytest.mark.parametrize("carrier", ["lane", "tunnel", "grpc"])
def test_each_line_has_its_own_work_and_traffic(plain, carrier, tmp_path):
    with cutting_proxy([plain], 0, cuts=0) as proxy:
        address = proxy if carrier == "tunnel" else plain.address
        with ndwire.connect(address, token="ada-secret") as client:
            if carrier == "grpc":
                client._transport._providers = client._transport._providers[-1:]
            client.put(LARGE).numpy()
            with client.profile() as profile:
                before = client.stats()
                x, put = client.put(LARGE), here()
                y, product = x @ x, here()
                _, read = y.numpy(), here()
                _, call = client.call("negative", SMALL), here()
                after = client.stats()
    assert steps(profile) == {("matmul", product): 1, ("negative", call): 1}
    assert on(profile, product).devices == ("cpu",)
    assert on(profile, product).compute_seconds > 1e-4
    assert on(profile, call).compute_seconds < on(profile, call).wait_seconds
    assert [on(profile, x).round_trips for x in (put, product, read, call)] == [1, 0, 2, 1]
    assert 0 <= on(profile, put).bytes_sent - LARGE.nbytes < 200
    assert 0 <= on(profile, read).bytes_received - LARGE.nbytes < 200
    assert profile.total.bytes_sent == pytest.approx(after.bytes_sent - before.bytes_sent, 1e-3)
    assert 0 < profile.wait_seconds < profile.seconds
    assert not profile.notes
    assert "y, product = x @ x, here()" in str(profile)

    slices = {each["name"]: each for each in saved(profile, tmp_path)}
    step, upload, download = slices["matmul"], slices["Upload"], slices["Download"]
    assert (step["side"], step["track"], step["args"]["lines"]) == ("server", "cpu", product)
    assert (upload["side"], upload["track"]) == ("client", "MainThread")
    assert step["dur"] == pytest.approx(on(profile, product).compute_seconds * 1e6, abs=1)
    assert upload["ts"] < step["ts"] + step["dur"] / 2 < download["ts"] + download["dur"]


def test_earlier_work_is_left_out_and_unread_work_is_counted(ada):
    x = ada.put(LARGE)
    earlier = x @ x
    with ThreadPoolExecutor(1) as threads:
        others = threads.submit(xp.sort, x).result()
        with ada.profile() as profile:
            a, first = xp.max(earlier), here()
            b, second = threads.submit(lambda: xp.min(others)).result(), here()
    assert steps(profile) == {("max", first): 1, ("min", second): 1}
    assert profile.total.round_trips == 0
    assert (float(a), float(b)) == pytest.approx(((LARGE @ LARGE).max(), LARGE.min()))


def test_lines_that_share_a_graph_are_told_apart(ada):
    x = ada.put(SMALL)
    with ada.profile() as profile:
        for _ in range(3):
            _, first = ada.call("exp", SMALL), here()
            _, second = xp.exp(x).numpy(), here()
        _, third = ada.call("exp", SMALL), here()
        _, fourth = xp.exp(x).numpy(), here()
    counts = {first: 3, second: 3, third: 1, fourth: 1}
    assert steps(profile) == {("exp", line): count for line, count in counts.items()}
    assert on(profile, second).recorded_ops == on(profile, second).round_trips == 3


def test_files_of_one_name_are_told_apart(ada, tmp_path):
    x, functions = ada.put(SMALL), []
    for folder in ("first", "second"):
        (path := tmp_path / folder / "namesake.py").parent.mkdir()
        path.write_text(f"def f({folder}):\n    return -{folder}\n")
        functions.append(runpy.run_path(str(path))["f"])
    for name in "gh":
        exec(compile(f"def {name}(x): return -x", "<stdin>", "exec"), typed := {})
        functions.append(typed[name])
    with ada.profile() as profile:
        for function in functions:
            function(x).numpy()
    lines = "namesake.py:2", "second/namesake.py:2", "<stdin g>:1", "<stdin h>:1"
    assert steps(profile) == {("negative", line): 1 for line in lines}
    shown = {row.split()[0]: row.split()[-1] for row in str(profile).splitlines() if row}
    assert [shown[line] for line in lines[:2]] == ["-first", "-second"]


def test_a_profiles_own_reads_are_not_the_clients_traffic(ada):
    ada.info()
    before = ada.stats()
    with ada.profile() as profile:
        ada.call("negative", 1)
    after, total = ada.stats(), profile.total
    assert after.round_trips - before.round_trips == total.round_trips == 1
    assert after.bytes_sent - before.bytes_sent == total.bytes_sent
    assert after.bytes_received - before.bytes_received == total.bytes_received


def test_fused_and_merged_steps_are_one_row_with_the_same_result(ada, monkeypatch):
    # A pause between two ops would send them apart.
    monkeypatch.setattr("ndwire._arrays.flusher._DELAY_SECONDS", 5)

    def compute(x):
        a, one = x @ x, here()
        b, two = x @ x, here()
        c, three = xp.tanh(a), here()
        d, four = c + b, here()
        return d, {("matmul", one, two): 1, ("fused(tanh, add)", three, four): 1}

    x = ada.put(LARGE)
    with ada.profile() as profile:
        result, expected = compute(x)
    assert steps(profile) == expected
    assert_array_equal(result.numpy(), compute(x)[0].numpy())


def test_small_steps_give_the_same_results_and_failures(ada):
    def compute(x):
        good, bad = (x * 2 + 2) / 3, xp.take(x, xp.asarray([9]), axis=0) * 2
        with pytest.raises(ndwire.InvalidArgument) as caught:
            bad.numpy()
        return good.tolist(), str(caught.value)

    x = ada.put(SMALL.astype(np.float32))
    with ada.profile() as profile:
        measured = compute(x)
    assert measured == compute(x)
    assert {"multiply", "add", "divide", "take"} <= {name for name, *_ in steps(profile)}


def test_a_program_is_compiled_once_and_a_gradient_is_on_its_forward_line(ada):
    forward = here(3)

    def loss(x):
        y = xp.sin(x)
        return y.sum()

    gradient, x = ndwire.program(ndwire.grad(loss)), ada.put(SMALL[:3])
    profiles = []
    for _ in range(2):
        with ada.profile() as profile:
            gradient(x)
        profiles.append(profile)
    assert {"trace", "plan"} <= {row.names[0] for row in profiles[0].rows if row.compile_seconds}
    assert profiles[1].total.compile_seconds == 0
    assert steps(profiles[1])["cos in a gradient", forward] == 1


def test_a_long_loop_drops_intervals_and_keeps_its_totals(ada, tmp_path, monkeypatch):
    monkeypatch.setattr("ndwire._profile.measurements._MAX_SLICES", 100)
    body, x = here(3), ada.put(SMALL)

    def turn(i, carry):
        return xp.sin(carry)

    with ada.profile() as profile:
        _, line = ndwire.fori_loop(0, 21_000, turn, x), here()
    assert steps(profile) == {("sin", body): 21_000, ("loop", line): 1}
    # The loop's own time leaves out that of its body.
    assert profile.total.compute_seconds < profile.seconds
    assert len(saved(profile, tmp_path)) <= 101
    (note,) = profile.notes
    assert 20_900 < int(note.split()[3]) < 21_000
    assert note in str(profile)


def test_too_many_rows_are_added_up(ada, monkeypatch):
    monkeypatch.setattr("ndwire._profile.rows._MAX_ROWS", 1)
    with ada.profile() as profile:
        ada.call("negative", 1)
        ada.call("negative", 1)
    assert (len(profile.rows), profile.total.round_trips) == (2, 2)
    assert '"other"' in profile.notes[0]


def test_a_published_function_is_on_the_line_that_calls_it(ada):
    function = ada.functions.publish("profiled", lambda x: xp.cos(x), (SMALL,))
    x = ada.put(SMALL)
    with ada.profile() as profile:
        _, local = function(SMALL), here()
        _, remote = function(x), here()
    assert steps(profile) == {("cos", local): 1, ("cos", remote): 1}
    assert [row.lines for row in named(profile, "specialise")] == [(local,)]


def test_a_fallback_has_what_it_moved(ada):
    def slow(x):
        time.sleep(0.01)
        return x

    x = remote_np.asarray(LARGE) + 1
    with ndwire.profile() as profile, pytest.warns(ndwire.FallbackWarning):
        _, line = remote_np.vectorize(slow, signature="(m,n)->(m,n)")(x), here()
    (row,) = named(profile, "numpy.vectorize")
    assert (row.lines, row.fallbacks, profile.total.fallbacks) == ((line,), 1, 1)
    assert row.fallback_seconds >= 0.01
    assert row.bytes_sent == pytest.approx(LARGE.nbytes, 1e-3) == row.bytes_received
    assert profile.total.bytes_received == row.bytes_received


def test_a_failed_call_is_measured_and_the_blocks_error_is_its_own(ada):
    line = here(2)
    with pytest.raises(ndwire.InvalidArgument), ada.profile() as profile:
        ada.call("inv", np.zeros((2, 2)))
    assert steps(profile) == {("inv", line): 1}


def test_ctrl_c_does_not_wait_for_endless_work(ada):
    def interrupted():
        _ = ndwire.op("spectral_norm", ada.put(SMALL), power_iters=10**12)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ada.profile() as profile:
        interrupted()
    assert "interrupted" in profile.notes[0]


def test_asyncio(plain):
    async def main():
        async with ndwire.aio.connect(plain.address, token="ada-secret") as client:
            cancelled = asyncio.ensure_future(client.profile().__aenter__())
            await asyncio.sleep(0)
            cancelled.cancel()
            await asyncio.wait([cancelled])
            async with client.profile() as profile:
                _, line = await client.call("negative", SMALL), here()
            return profile, line

    profile, line = asyncio.run(main())
    assert steps(profile) == {("negative", line): 1}
    assert on(profile, line).round_trips == 1


def test_misuse_is_refused(ada, tmp_path):
    with ada.profile() as profile:
        for misuse in (
            ada.profile().__enter__,
            profile.table,
            lambda: profile.save(tmp_path / "t"),
        ):
            with pytest.raises(ndwire.InvalidArgument, match="profile"):
                misuse()
    with pytest.raises(ndwire.InvalidArgument, match="one block"):
        profile.__enter__()
    with pytest.raises(ndwire.InvalidArgument, match="limit"):
        profile.table(-1)


def test_only_one_of_two_threads_gets_the_profile(ada, monkeypatch):
    flush, second = ada._connection.flush, ada.profile()

    def overtaken(deadline):
        monkeypatch.undo()
        flush(deadline)
        second.__enter__()

    monkeypatch.setattr(ada._connection, "flush", overtaken)
    with pytest.raises(ndwire.InvalidArgument, match="one profile"), ada.profile():
        pass
    ada.call("negative", 1)
    second.__exit__(None)
    assert second.total.round_trips == 1


def test_the_protocol_keeps_tenants_apart_and_repeats_a_read(plain):
    ada, bob = plain.raw.stub, Raw(plain.address, "bob-secret").stub

    def read(stub, number, key=7, **more):
        return stub.ReadProfile(profile_pb2.ReadProfileRequest(id=key, number=number, **more))

    read(ada, 0)
    for stub, origin in ((ada, "a" * 10_000), (bob, "b")):
        options = run_pb2.RunOptions(profile=profile_pb2.ProfileTag(id=7, origin=origin))
        stub.Call(run_pb2.CallRequest(op="exp", inputs={"x": operand(SMALL)}, options=options))
    with fails("NOT_FOUND", "NO_SUCH_PROFILE"):
        read(bob, 1)
    first = read(ada, 1).activities
    assert [(x.origin, x.count) for x in first if x.name == "exp"] == [("a" * 300, 1)]
    assert read(ada, 1).activities == first
    assert not read(ada, 2).activities
    with fails("INVALID_ARGUMENT", "BAD_MESSAGE"):
        read(ada, 9)
    for key in range(16):
        read(bob, 0, key)
    with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
        read(bob, 0, 16)
    read(bob, 0, 0, close=True)
    read(bob, 0, 16)


@pytest.mark.parametrize("mode", ["eager", "auto"])
def test_compiled_code_is_one_row_and_compiling_is_apart(serve, mode):
    pytest.importorskip("llvmlite")
    server = serve(f"--jit={mode}")
    client, first, second = server.client, here(3), here(4)

    def turn(i, x):
        y = x * 0.5
        return y + 1

    x, step = client.put(LARGE), ndwire.program(turn)
    with client.profile() as profile:
        eventually(lambda: float(step(0, x).max()) and server.metrics()["jit_runs_total",])
        if mode == "eager":
            _ = ndwire.fori_loop(0, 10, turn, x)
    assert ("compiled(multiply, add)", first, second) in steps(profile)
    (row,) = [row for row in named(profile, "compile loops") if row.lines == (first, second)]
    assert (bool(row.compile_seconds), bool(row.background_seconds)) == (
        mode == "eager",
        mode == "auto",
    )
    if mode == "eager":
        assert steps(profile)["compiled loop(multiply, add)", first, second] == 1


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-profiles")
    options = {"env": fake_gpus(folder), "program": SCRIPTS / "lagging_gpu.py"}
    flags = token_flag(folder), "--devices=cuda:0", "--jit=off"
    with Server(folder, *flags, token="ada-secret", **options) as server:
        server.lag = folder / "lag-0"
        yield server
        assert "Traceback" not in server.log, server.log


def test_a_gpus_kernel_has_its_own_time(gpu):
    x = gpu.client.put(SMALL)
    gpu.lag.touch()
    with gpu.client.profile() as profile:
        y, first = xp.exp(x), here()
        _, second = xp.sin(y), here()
    gpu.lag.unlink()
    # Each launch returns at once.
    for line in (first, second):
        assert on(profile, line).compute_seconds >= 0.1
        assert on(profile, line).devices == ("cuda:0",)
    assert named(profile, "copy to the GPU")[0].transfer_seconds > 0


def test_a_fallback_from_a_gpu_is_shown(gpu):
    x = gpu.client.put(SMALL)
    with gpu.client.profile() as profile:
        y, before = x @ x, here()
        _, fell = ndwire.op("eig", y), here()
    assert [row.lines for row in profile.rows if row.fallbacks] == [(fell,)]
    assert (on(profile, before).devices, on(profile, fell).devices) == (("cuda:0",), ("cpu",))
    assert "fall back from cuda:0" in profile.table(100)


def test_time_given_to_another_tenant_is_queueing_and_their_work_is_not_shown(gpu):
    with endless_calls(gpu, "bob", 1):
        eventually(lambda: gpu.worker("cuda:0").active)
        with gpu.client.profile() as profile:
            gpu.client.call("spectral_norm", SMALL, power_iters=30)
    assert [row.count for row in named(profile, "spectral_norm")] == [1]
    total = profile.total
    assert total.queue_seconds > 0
    assert total.compute_seconds + total.queue_seconds < total.wait_seconds
