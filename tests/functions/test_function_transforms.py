"""Published functions on remote arrays, under transforms, and in jobs."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as rnp
from ndwire import InvalidArgument
from support.tenants import ENDLESS, as_tenant, token_flag

RNG = np.random.default_rng(1)
W = RNG.standard_normal((200, 300)) / 20
ROWS = RNG.standard_normal((5, 200))


def layer(x):
    return xp.tanh(x @ W * 2.0)


def reference(x):
    return np.tanh(x @ W * 2)


def slope(x):
    """The gradient of the sum of `reference`."""
    return 2 * (1 - reference(x) ** 2) @ W.T


@pytest.fixture(scope="module")
def single(client):
    return client.functions.publish("sdk.layer", layer, (ROWS[0],))


@pytest.fixture(scope="module")
def batched(client):
    return client.functions.publish("sdk.layers", layer, (ROWS[0],), batched=True)


def test_remote_in_gives_remote_out_of_the_same_type(client, single, batched):
    x = client.put(ROWS)
    for f, argument, want in [
        (single, x[1], ROWS[1]),
        (batched, x, ROWS),
        (batched, x[:2], ROWS[:2]),
    ]:
        for given in (argument, rnp.asarray(argument)):
            result = f(given)
            assert type(result) is type(given)
            assert_allclose(result.numpy(), reference(want))
    with pytest.raises(InvalidArgument, match=r"the input 'x' must be float64\[200\], not float32"):
        single(x[0].astype(np.float32))


def test_a_repeat_asks_at_most_for_the_newest_version(client, batched):
    x, following = client.put(ROWS), client.functions.get("sdk.layers")
    trips = []
    for f in (batched, following):
        f(x).wait()
        before = client.stats().round_trips
        f(x)
        trips.append(client.stats().round_trips - before)
    assert trips == [0, 1]


def test_remote_calls_follow_later_publishes(client):
    x = client.put(np.arange(3.0))
    client.functions.publish("sdk.scale", lambda x: x * 2, (x,))
    f = client.functions.get("sdk.scale")
    assert f(x).tolist() == [0, 2, 4]
    client.functions.publish("sdk.scale", lambda x: x * 3, (x,))
    assert f(x).tolist() == [0, 3, 6]
    client.functions.publish("sdk.scale", lambda y, by: y * by, (x, 1.0))
    assert f(x, 4).tolist() == [0, 4, 8]
    assert ndwire.program(lambda x, by: f(x, by))(x, 5.0).tolist() == [0, 5, 10]


def test_transforms(client, single, batched):
    x = client.put(ROWS)
    assert_allclose(ndwire.grad(lambda x: single(x).sum())(x[0]).numpy(), slope(ROWS[0]))
    assert_allclose(ndwire.grad(lambda x: batched(x).sum())(x).numpy(), slope(ROWS))
    assert_allclose(ndwire.vmap(single)(x).numpy(), reference(ROWS))
    assert_allclose(ndwire.vmap(batched)(x[:, None]).numpy(), reference(ROWS)[:, None])
    assert_allclose(ndwire.vmap(ndwire.grad(lambda x: single(x).sum()))(x).numpy(), slope(ROWS))
    tangent = ndwire.jvp(single, (x[0],), (x[1],))[1]
    assert_allclose(float(tangent.sum()), slope(ROWS[0]) @ ROWS[1])
    total = ndwire.fori_loop(0, 5, lambda i, total: total + single(x[i]), single(x[0]) * 0)
    assert_allclose(total.numpy(), reference(ROWS).sum(0))


def test_a_program_is_traced_once(client, batched):
    traces = []

    @ndwire.program
    def shifted(x):
        traces.append(x.shape)
        return batched(x) + 1

    direct = ndwire.program(batched)
    for rows in (ROWS, 2 * ROWS, 3 * ROWS):
        assert_allclose(shifted(client.put(rows)).numpy(), reference(rows) + 1)
        assert_allclose(direct(client.put(rows)).numpy(), reference(rows))
    assert len(traces) == 1


def test_a_jobs_items_are_rows_or_calls_and_a_bad_one_fails_alone(client, batched):
    items = [ROWS[0], ROWS[:2], ROWS[1].tolist(), {"x": ROWS}, ROWS[0, :7], {"y": 1}, "text"]
    results = list(client.jobs.submit("sdk.layers", items).results())
    for result, given in zip(results, [ROWS[0], ROWS[:2], ROWS[1], ROWS], strict=False):
        assert_allclose(result.value, reference(given), strict=True)
    assert ["'x'" in str(result.error) for result in results[4:]] == [True] * 3
    with pytest.raises(InvalidArgument, match=r"unknown op 'sdk\.none'.* published function"):
        client.jobs.submit("sdk.none", items)


def test_a_job_takes_shared_inputs_and_outputs(client):
    f = client.functions.publish(
        "sdk.both", lambda w, x: {"dot": w @ x, "sum": w + x}, (ROWS[0], ROWS[0])
    )
    client.tensors.put("sdk/w", ROWS[0])
    job = client.jobs.submit(f, ROWS, shared={"w": "sdk/w"})
    assert_allclose([result.value.sum for result in job.results()], ROWS + ROWS[0])
    job = client.jobs.submit(f, ROWS, shared={"w": ROWS[0].tolist()}, outputs="dot")
    assert_allclose([result.value for result in job.results()], ROWS @ ROWS[0])
    with pytest.raises(InvalidArgument, match="unknown output 'none'"):
        client.jobs.submit(f, ROWS, outputs="none")


def test_a_shared_function_and_a_job_that_outlives_it(serve, tmp_path):
    flag = token_flag(tmp_path)
    server = serve(flag)
    rows = RNG.standard_normal((12, 200))
    items = [*rows[:6], *(rows[6:][:count] for count in range(1, 7))]
    with as_tenant(server, "ada") as ada, as_tenant(server, "bob") as bob:
        ada.functions.publish("layer", layer, (rows[0],), batched=True)
        for to, shared_with in [("bob", ("bob",)), ("*", ("*",)), (["bob", "cy"], ("bob", "cy"))]:
            ada.functions.share("layer", to)
            assert ada.functions.get("layer").info.shared_with == shared_with
            theirs = bob.functions.get("ada/layer")
        assert_allclose(theirs(bob.put(ROWS[:1])).numpy(), reference(ROWS[:1]))
        ada.functions.share("layer", [])
        with pytest.raises(ndwire.NotFound):
            theirs(ROWS)

        # These take every core, so the job runs only after the restart.
        ahead = [
            ada.jobs.submit("spectral_norm", [W], attrs=ENDLESS, priority=1).id
            for _ in range(2 * os.cpu_count())
        ]
        before = ada.stats()
        job = ada.jobs.submit(ada.functions.get("layer"), items, request_id="once")
        after = ada.stats()
        assert after.bytes_sent - before.bytes_sent < W.nbytes / 4
        assert after.bytes_received - before.bytes_received < W.nbytes / 4
        assert ada.jobs.submit("layer", items, request_id="once").id == job.id
        ada.functions.delete("layer")
        assert job.refresh().succeeded == 0
    server.process.kill()
    server.process.wait()
    with as_tenant(serve(flag, data=server.data), "ada") as ada:
        for other in ahead:
            ada.jobs.get(other).cancel()
        for result, item in zip(ada.jobs.get(job.id).results(), items, strict=True):
            assert_allclose(result.value, reference(item))
