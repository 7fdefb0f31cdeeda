"""Every method of the SDK gives the same result, and leaves the same state, when it is retried."""

import asyncio
import gc
import inspect
import secrets
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

import ndwire
from ndwire_server.storage.sqlite.verification import verify
from support.proxies import LossyProxy
from support.servers import Server, eventually, fails

SMALL, LARGE = np.ones(1), np.arange(140_000.0)
ENDLESS = {"attrs": {"power_iters": 10**12}, "outputs": "sigma"}


class Awaited:
    """An object of `ndwire.aio`, with blocking methods."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __call__(self, *args, **kwargs):
        result = self._target(*args, **kwargs)
        if inspect.isasyncgen(result):
            result = self._gather(result)
        if inspect.iscoroutine(result):
            with closing(asyncio.new_event_loop()) as loop:
                result = loop.run_until_complete(result)
        return self._wrap(result)

    async def _gather(self, results):
        return [each async for each in results]

    def _wrap(self, value):
        is_aio = "aio" in type(value).__module__ or inspect.ismethod(value)
        return Awaited(value) if is_aio else value


def results(job):
    return [(item.index, item.key, item.value, item.error) for item in job.results()]


def finished(client, x=SMALL):
    return client.jobs.submit("negative", [x, 2 * x], name="done").wait(progress=False).id


def endless(client):
    return client.jobs.submit("spectral_norm", [np.eye(2)], **ENDLESS).id


def twice(remove):
    """What is gone must still be reported as missing."""
    remove()
    with pytest.raises(ndwire.NotFound) as caught:
        remove()
    return caught.value.reason


def put_tensors(client, direct, x):
    given = {"local": x, "remote": client.put(x) + 1, "number": 2.5}
    return [client.tensors.put(name, value).shape for name, value in given.items()]


def append_rows(client, direct, x):
    direct.tensors.put("w", x)
    return [client.tensors.append("w", x + step).shape for step in range(2)]


def get_tensor(client, direct, x):
    direct.tensors.put("w", x)
    return client.tensors.get("w").numpy()


def list_tensors(client, direct, x):
    direct.tensors.put("w", x)
    return [(each.name, each.shape) for each in client.tensors.list()]


def delete_tensor(client, direct, x):
    for name in ("w", "w2"):
        direct.tensors.put(name, x)
    return twice(lambda: client.tensors.delete("w"))


def submit(client, direct, x):
    items = [x, SMALL, "bad", client.put(x)]
    jobs = [
        client.jobs.submit("add", items, shared={"x2": x}),
        client.jobs.submit(lambda a, k: a * k + x, items, attrs={"k": 2}, request_id="r"),
    ]
    return [job.info.items for job in jobs]


def retry_job(client, direct, x):
    """A retry that is itself retried makes one job."""
    items = {"good": SMALL, "bad": x.astype(bool), "unsent": "text"}
    first = direct.jobs.submit("negative", items).wait(progress=False)
    return repr(results(client.jobs.get(first.id).retry()))


def use_files(client, direct, x):
    files, key = client.files, f"data/{x.size}.npy"
    found = [each.name for each in files.mounts()], [each.key for each in files.list("data")]
    return found, files.open(key)[-2:].numpy()


def submit_files(client, direct, x):
    files = ndwire.Files("data", block_rows=50_000)
    return [client.jobs.submit(f, files).info.items for f in ("sum", lambda a: a[0] + x[-1])]


def end_session(client, direct, x):
    with ndwire.connect(direct.address) as other:
        session = session_of(other.put(x))
        return twice(lambda: client.admin.end_session(session))


def end_job(client, direct, x):
    kept, deleted = endless(direct), finished(direct)
    client.admin.end_job(kept)
    return twice(lambda: client.admin.end_job(deleted, delete=True))


def free_disk(client, direct, x):
    direct.tensors.put("doomed", x)
    found = [each.name for each in client.admin.disk("anonymous").items].count("doomed")
    return found, twice(lambda: client.admin.delete("anonymous", "tensor", "doomed"))


def share_tensor(client, direct, x):
    direct.tensors.put("w", x)
    client.tensors.share("w", "*")
    return [each.shared_with for each in direct.tensors.list()]


def use_function(client, direct, x):
    """A publish that is retried makes one version."""
    name, functions = f"f{secrets.token_hex(4)}", client.functions
    functions.publish(name, lambda a: a * x, example=(x,))
    functions.share(name, "*")
    found = [each.version for each in functions.list()], functions.get(name)(x)
    return found, twice(lambda: functions.delete(name))


def backup(client, direct, x):
    direct.tensors.put("w", x)
    with tempfile.TemporaryDirectory() as folder:
        return client.admin.backup(folder).damaged, verify(Path(folder)).faults


def usage(client, direct, x):
    job = direct.jobs.get(endless(direct))
    found = [each.id == job.id for name in client.admin.usage(days=1) for each in name.jobs]
    job.cancel()
    return found


# Each takes the client under test, one that loses nothing, and an input.
WITH_INPUTS = {
    "call": lambda c, d, x: [c.call("add", x, x + 1) for _ in range(3)],
    "vjp": lambda c, d, x: c.vjp("multiply", x, x + 1, cotangent=x),
    "put": lambda c, d, x: (c.put(x, device="cpu") * 2).numpy(),
    "get": lambda c, d, x: c.get(c.put(x) + 1, c.put(SMALL)),
    "tensors.put": put_tensors,
    "tensors.append": append_rows,
    "tensors.get": get_tensor,
    "functions": use_function,
    "jobs.submit": submit,
    "job.retry": retry_job,
    "files": use_files,
    "job.results": lambda c, d, x: results(c.jobs.get(finished(d, x))),
}


def profiled(c, d, x):
    with (c._target._blocking if isinstance(c, Awaited) else c).profile() as profile:
        c.call("negative", x)
    return profile.notes, {row.names for row in profile.rows if row.compute_seconds}


SCENARIOS = WITH_INPUTS | {
    "profile": profiled,
    "info": lambda c, d, x: c.info().version,
    "close": lambda c, d, x: c.get(c.put(x)),
    "tensors.list": list_tensors,
    "tensors.share": share_tensor,
    "tensors.delete": delete_tensor,
    "jobs.submit of files": submit_files,
    "jobs.get": lambda c, d, x: c.jobs.get(finished(d)).name,
    "jobs.list": lambda c, d, x: [finished(d)] == [job.id for job in c.jobs.list()],
    "job.state": lambda c, d, x: c.jobs.get(finished(d)).state,
    "job.refresh": lambda c, d, x: c.jobs.get(finished(d)).refresh().succeeded,
    "job.wait": lambda c, d, x: c.jobs.submit("negative", [x]).wait(progress=False).state,
    "job.cancel": lambda c, d, x: c.jobs.get(endless(d)).cancel().state,
    "job.delete": lambda c, d, x: twice(c.jobs.get(finished(d)).delete),
    "admin.usage": usage,
    "admin.delete": free_disk,
    "admin.end_session": end_session,
    "admin.jobs": lambda c, d, x: [finished(d)] == [job.id for job in c.admin.jobs()],
    "admin.end_job": end_job,
    "admin.backup": backup,
}
EXCUSED = dict.fromkeys(["address", "stats", "job.id", "job.info", "job.name"], "it makes no RPC")
EXCUSED["admin.disk"] = "the scenario of admin.delete has it"
EXCUSED |= dict.fromkeys(["tensors", "jobs", "admin"], "its methods have scenarios")
CONNECT = {
    "blocking": ndwire.connect,
    "asyncio": lambda address: Awaited(ndwire.aio.connect(address)),
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for x in (SMALL, LARGE):
        np.save(data / f"{x.size}.npy", x)
    with Server(tmp_path_factory.mktemp("retries"), f"--mount=data={data}") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def proxy(own):
    with LossyProxy(own) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("ndwire._transport.retry._FIRST_PAUSE", 0)


@pytest.fixture(autouse=True)
def _no_collector():
    """A failed try must not leave a cycle that holds the caller's arrays."""
    gc.disable()
    yield
    gc.enable()


def session_of(array):
    return array._value.session.stream.session_id


def tensors_held(direct):
    return {each.id: each.tensors for name in direct.admin.usage() for each in name.sessions}


def outcome(scenario, client, direct, x):
    """The result, and the tensors and jobs that it left, which are then removed."""
    with closing(client):
        result = SCENARIOS[scenario](client, direct, x)
        session = session_of(probe := client.put(0))
        probe.numpy()
        eventually(lambda: tensors_held(direct)[session] == 1, 5)
    eventually(lambda: session not in tensors_held(direct), 5)
    tensors = {each.name: direct.tensors.get(each.name).numpy() for each in direct.tensors.list()}
    jobs = [(job.name, repr(results(job)), job.state) for job in direct.jobs.list()]
    values = [item.value for job in direct.jobs.list() for item in job.results()]
    for name in tensors:
        direct.tensors.delete(name)
    for job in direct.jobs.list():
        job.delete()
    return result, {name: (x.shape, x.dtype, x) for name, x in tensors.items()}, jobs, values


def assert_unchanged(own, proxy, scenario, kind, x, **options):
    outcomes = []
    for loses in (None, "request", "reply"):
        proxy.lose(loses, **options)
        outcomes.append(outcome(scenario, CONNECT[kind](proxy.address), own.client, x))
        assert bool(proxy.losses.total()) == bool(loses)
        np.testing.assert_equal(outcomes[-1], outcomes[0], f"with a lost {loses}")
        assert repr(outcomes[-1]) == repr(outcomes[0])


@pytest.mark.parametrize(
    ("scenario", "kind", "x"),
    [
        pytest.param(scenario, kind, x, id=f"{scenario}-{kind}-{x.size}")
        for x, scenarios in ((SMALL, SCENARIOS), (LARGE, WITH_INPUTS))
        for scenario in scenarios
        for kind in CONNECT
        if kind == "blocking" or not scenario.startswith("admin")
    ],
)
def test_a_retry_changes_nothing(own, proxy, scenario, kind, x):
    assert_unchanged(own, proxy, scenario, kind, x)


@pytest.mark.parametrize(
    ("scenario", "rpc", "x"),
    [
        ("tensors.put", "SaveTensor", SMALL),
        ("tensors.put", "SaveTensor", LARGE),
        ("tensors.get", "GetTensor", SMALL),
        ("jobs.submit", "SubmitJob", SMALL),
        ("jobs.submit", "SubmitJob", LARGE),
        ("job.wait", "WaitJob", SMALL),
        ("job.results", "ListJobResults", LARGE),
    ],
)
def test_an_outage_that_outlasts_an_rpcs_own_retries(own, proxy, scenario, rpc, x, monkeypatch):
    monkeypatch.setattr("ndwire._transport.transport.RECONNECT_SECONDS", 0)
    assert_unchanged(own, proxy, scenario, "blocking", x, times=2, only=[rpc])


@pytest.mark.parametrize("connect", [ndwire.connect, ndwire.aio.connect])
def test_every_public_method_has_a_scenario_or_an_excuse(own, connect):
    job = own.client.jobs.submit("negative", [])
    job.delete()
    client = connect(own.address)
    owners = {"": client, "job.": job if connect is ndwire.connect else ndwire.aio.Job(job, None)}
    for name in ("tensors", "jobs", "admin"):
        with suppress(AttributeError):
            owners[f"{name}."] = getattr(client, name)
    public = {prefix + name for prefix, x in owners.items() for name in dir(x) if name[0] != "_"}
    assert public - SCENARIOS.keys() - EXCUSED.keys() == set()


def test_a_large_result_whose_reply_was_lost_is_freed_with_its_lease(serve):
    server = serve("--lease=1s")
    with LossyProxy(server) as proxy, ndwire.connect(proxy.address) as client:
        proxy.lose("reply", only=["Call"])
        assert client.call("full", 1.0, shape=[1 << 20]).sum() == 1 << 20
        assert proxy.losses["Call"] == 1
        eventually(lambda: not (client.info().sessions or server.worker().memory_used_bytes))


def test_a_handle_id_among_those_that_others_pick_is_refused(own):
    header = own.raw.header(own.raw.open(), "int8", [0])
    header.header.handle_id = 2**63
    with fails("INVALID_ARGUMENT", "BAD_MESSAGE", "handle_id"):
        own.raw.stub.Upload(iter([header]))
