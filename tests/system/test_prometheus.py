"""The dashboard and the alerts under docker/, against a real Prometheus and a loaded server."""

import json
import math
import re
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import trustme
import yaml

import ndwire
from support.programs import find, output
from support.servers import ROOT, Server, eventually, fails, fake_gpus

pytestmark = pytest.mark.system

PROMETHEUS, GRAFANA = ROOT / "docker/prometheus", ROOT / "docker/grafana"
CONFIG = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
(GROUP,) = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
DASHBOARD = json.loads((GRAFANA / "dashboards/ndwire.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
SELECTOR = re.compile(r"\b(?:ndwire_\w+|up\b)(?:\{[^}]*\})?")


class Prometheus:
    def __init__(self, address):
        self._url = f"http://{address}/api/v1/"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path, **parameters):
        url = f"{self._url}{path}?{urllib.parse.urlencode(parameters)}"
        with self._opener.open(url, timeout=30) as response:
            return json.load(response)["data"]

    def values(self, query):
        """Without NaN and infinity, which a panel cannot draw."""
        numbers = (float(each["value"][1]) for each in self.get("query", query=query)["result"])
        return list(filter(math.isfinite, numbers))

    def await_scrape(self):
        began = time.time()

        def is_scraped():
            with suppress(OSError):
                return self.values(f"timestamp(ndwire_build_info) > {began}")

        eventually(is_scraped, 60)


@contextmanager
def scraping(server, folder):
    """With the real configuration, but for the target's address and the pace."""
    (job,) = CONFIG["scrape_configs"]
    target = {"targets": [server.http.removeprefix("http://")]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [str(PROMETHEUS / name) for name in CONFIG["rule_files"]],
        "scrape_configs": [job | {"static_configs": [target]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"
    with subprocess.Popen([find("prometheus"), f"--web.listen-address={address}", *flags]) as child:
        try:
            yield Prometheus(address)
        finally:
            child.kill()


def load(server):
    """Some of everything that a panel shows, failures too."""
    client, matrix = server.client, np.eye(64)
    for device in ("cpu", "cuda:0"):
        client.call("matmul", matrix, matrix, device=device)
    client.call("eigvals", matrix, device="cuda:0")
    server.raw.run([("add", ["x", "x"], ["y"])], {"x": matrix}, outputs=["y"])
    held = client.put(matrix)
    (held @ held).numpy()
    client.tensors.put("w", matrix)
    client.jobs.submit("matrix_rank", [matrix] * 8).wait()
    client.jobs.submit("cholesky", [-matrix]).wait()
    client.functions.publish("double", lambda x: x + x, (matrix[0],), batched=True)(matrix)
    nodes = [("add", ["x", "x"], [f"y{i}"]) for i in range(1025)]
    with fails("RESOURCE_EXHAUSTED", "GRAPH_LIMIT"):
        server.raw.run(nodes, {"x": matrix}, outputs=["y0"])
    with pytest.raises(ndwire.Unavailable):
        client.call("matmul", matrix, matrix, device="cuda:1")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """A server with TLS and two GPUs, of which the second fails."""
    folder = tmp_path_factory.mktemp("loaded")
    authority, ca, pem = trustme.CA(), folder / "ca", folder / "pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = "--devices=auto", "--max-nodes=1024", f"--tls-cert={pem}", f"--tls-key={pem}"
    (folder / "files").mkdir()
    flags += (f"--mount=files={folder / 'files'}",)
    with Server(folder, *flags, env=fake_gpus(folder, 2), ca=ca) as server:
        (folder / "poison-1").touch()
        load(server)
        yield server


@pytest.fixture(scope="module")
def prometheus(loaded, tmp_path_factory):
    with scraping(loaded, tmp_path_factory.mktemp("prometheus")) as prometheus:
        # A rate needs a sample on each side of some work.
        prometheus.await_scrape()
        load(loaded)
        prometheus.await_scrape()
        yield prometheus


def expanded(query):
    return query.replace("$__rate_interval", "5m").replace("$instance", ".*")


@pytest.mark.parametrize("title", PANELS)
def test_each_query_of_a_panel_returns_data(prometheus, title):
    assert PANELS[title]["targets"]
    for target in PANELS[title]["targets"]:
        query = expanded(target["expr"])
        assert prometheus.values(query), query
        labels = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        for series in prometheus.get("query", query=query)["result"]:
            assert labels == set(series["metric"]), "the legend must tell the series apart"


@pytest.mark.parametrize(
    "title",
    [
        *("Latency", "Errors by status", "CPU fallbacks", "GPU compute by op", "Items finished"),
        *("Degraded", "Failed items by reason", "Function calls", "Function compute", "Batch size"),
    ],
)
def test_the_load_shows(prometheus, title):
    assert max(prometheus.values(expanded(PANELS[title]["targets"][0]["expr"]))) > 0


def test_each_metric_is_on_a_panel(loaded):
    names = set(re.findall(r"^# TYPE (ndwire_(?!process_)\w+)", loaded.get("/metrics")[1], re.M))
    queries = " ".join(each["expr"] for panel in PANELS.values() for each in panel["targets"])
    assert names - set(re.findall(r"(ndwire_\w+?)(?:_bucket|_sum|_count)?\{", queries)) == set()


@pytest.mark.parametrize("name", ALERTS)
def test_what_an_alert_reads_exists(prometheus, name):
    selectors = SELECTOR.findall(ALERTS[name])
    assert selectors
    for selector in selectors:
        # A misspelt alternative would hide behind the others.
        choice = re.search(r'=~"(.*\|.*)"', selector)
        parts = [selector.replace(choice[1], one) for one in choice[1].split("|")] if choice else []
        for each in (selector, *parts):
            assert prometheus.values(each), each


def test_a_failed_gpu_raises_its_alert(prometheus):
    def raised():
        labels = (alert["labels"] for alert in prometheus.get("alerts")["alerts"])
        return {(each["alertname"], each.get("device")) for each in labels}

    eventually(lambda: ("NdwireWorkerDown", "cuda:1") in raised())
    assert not raised() & {("NdwireWorkerDown", "cuda:0"), ("NdwireDown", None)}


def test_the_metrics_are_clean(loaded):
    status, text = loaded.get("/metrics")
    assert status == 200
    assert "ndwire_request_duration_seconds_bucket" in text
    output("promtool", "check", "metrics", input=text)


def test_the_configuration_is_valid():
    report = output("promtool", "check", "config", PROMETHEUS / "prometheus.yml")
    assert f"{len(ALERTS)} rules found" in report


def test_each_alert_fires_when_it_should_and_only_then():
    output("promtool", "test", "rules", PROMETHEUS / "alerts_test.yml")
    tests = yaml.safe_load((PROMETHEUS / "alerts_test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    covered = {(case["alertname"], bool(case["exp_alerts"])) for case in cases}
    assert covered == {(name, fires) for name in ALERTS for fires in (False, True)}


def test_the_manual_lists_each_alert():
    manual = (ROOT / "docs/containers.md").read_text()
    assert set(re.findall(r"^\| `(Ndwire\w+)`", manual, re.MULTILINE)) == set(ALERTS)


def test_the_dashboard_reads_the_provisioned_source():
    provisioned = (GRAFANA / "provisioning/datasources/prometheus.yml").read_text()
    (source,) = yaml.safe_load(provisioned)["datasources"]
    variables = {each["name"]: each for each in DASHBOARD["templating"]["list"]}
    assert variables["datasource"]["current"]["value"] == source["uid"]
    assert {panel["datasource"]["uid"] for panel in PANELS.values()} == {"${datasource}"}
    assert source["jsonData"]["timeInterval"] == CONFIG["global"]["scrape_interval"]


def test_each_panel_has_a_title_and_a_place_of_its_own():
    assert len(PANELS) == sum("targets" in panel for panel in DASHBOARD["panels"])
    cells = [
        (place["x"] + x, place["y"] + y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["w"])
        for y in range(place["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]
