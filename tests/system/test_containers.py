"""The compose file, `up.py` and the health check, as far as they go without a Docker engine."""

import inspect
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
import yaml

import ndwire
from ndwire.cli.serve import serve as serve_command
from support.programs import output
from support.servers import ROOT, command

pytestmark = pytest.mark.system

PROFILES = {
    "cpu": {"server"},
    "gpu": {"server-gpu"},
    "cluster": {"server-cluster", "scheduler", "worker"},
}
ALWAYS = {"prometheus", "grafana"}
RECORDER = """#!/bin/sh
echo "$COMPOSE_PROFILES $*" >> "$0.log"
case " $* " in *" $FAILING "*) exit 3;; esac
"""


class Checkout:
    """A copy of docker/, with a PATH on which Docker only records its arguments."""

    def __init__(self, root):
        self.folder, self.bin = root / "docker", root / "bin"
        operators = shutil.ignore_patterns("secrets", ".env", "compose.override.yaml")
        shutil.copytree(ROOT / "docker", self.folder, ignore=operators)
        self.tokens = self.folder / "secrets/server/tokens"
        self.password = self.folder / "secrets/grafana_password"
        self.bin.mkdir()
        self.fake("docker")

    def fake(self, name):
        (self.bin / name).write_text(RECORDER)
        (self.bin / name).chmod(0o755)

    def up(self, *arguments, failing="nothing", umask=0o022):
        line = [sys.executable, "-S", self.folder / "up.py", *arguments]
        env = {"PATH": str(self.bin), "FAILING": failing}
        return subprocess.run(
            line, capture_output=True, text=True, env=env, umask=umask, timeout=60
        )

    def calls(self, name="docker"):
        return [line.split() for line in (self.bin / f"{name}.log").read_text().splitlines()]

    def config(self, profiles, **variables):
        env = {**os.environ, "COMPOSE_PROFILES": ",".join(profiles), **variables}
        config = yaml.safe_load(output("docker-compose", "config", cwd=self.folder, env=env))
        # Compose 1 prints the services of every profile.
        config["services"] = {
            name: service
            for name, service in config["services"].items()
            if set(service.get("profiles", profiles)) & set(profiles)
        }
        return config


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("checkout"))
    assert checkout.up().returncode == 0
    return checkout


@pytest.fixture(scope="module")
def whole(started):
    return started.config(PROFILES)


def published(service):
    """Each port's address, by its number. Compose 1 prints text, and later ones a mapping."""
    pairs = (
        port.split(":")[:2] if isinstance(port, str) else (port["host_ip"], port["published"])
        for port in service.get("ports", ())
    )
    return {int(number): address for address, number in pairs}


def mounts(service):
    return dict(
        each.split(":")[1::-1] if isinstance(each, str) else (each["target"], each["source"])
        for each in service.get("volumes", ())
    )


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_has_one_guarded_server(started, profile):
    services = started.config([profile])["services"]
    assert set(services) == PROFILES[profile] | ALWAYS
    (server,) = (each for each in services.values() if 50051 in published(each))
    tokens = Path(server["environment"]["NDWIRE_TOKENS"])
    assert Path(mounts(server)[str(tokens.parent)], tokens.name) == started.tokens
    assert mounts(server)["/var/lib/ndwire"] == "data"
    assert "NDWIRE_INSECURE" not in server["environment"]
    drain = inspect.signature(serve_command).parameters["drain_timeout"].default
    assert int(server["stop_grace_period"].removesuffix("s")) > int(drain.removesuffix("s"))
    scraping = yaml.safe_load((started.folder / "prometheus/prometheus.yml").read_text())
    (job,) = scraping["scrape_configs"]
    (alias,) = server["networks"]["default"]["aliases"]
    assert job["static_configs"] == [{"targets": [f"{alias}:9464"]}]


def test_ports_are_on_loopback_until_asked(started, whole):
    def addresses(config):
        return {pair for each in config["services"].values() for pair in published(each).items()}

    near = {(port, "127.0.0.1") for port in (3000, 9090, 9464)}
    assert addresses(whole) == near | {(50051, "127.0.0.1"), (50052, "127.0.0.1")}
    shared = started.config(PROFILES, NDWIRE_PUBLISH="0.0.0.0")
    assert addresses(shared) == near | {(50051, "0.0.0.0"), (50052, "0.0.0.0")}


def test_only_the_server_shares_a_network_with_dask(whole):
    services = whole["services"]
    assert whole["networks"]["cluster"]["internal"]
    joined = {name for name, each in services.items() if "cluster" in each.get("networks", ())}
    assert joined == PROFILES["cluster"]
    for name in ("scheduler", "worker"):
        assert set(services[name]["networks"]) == {"cluster"}
        assert not published(services[name])


def test_what_is_mounted_exists_and_no_password_is_built_in(started, whole):
    sources = {source for each in whole["services"].values() for source in mounts(each).values()}
    assert all(Path(source).is_dir() for source in sources - set(whole["volumes"]))
    assert whole["secrets"]["grafana_password"]["file"] == str(started.password)
    environment = whole["services"]["grafana"]["environment"]
    assert {name: value for name, value in environment.items() if "PASSWORD" in name} == {
        "GF_SECURITY_ADMIN_PASSWORD__FILE": "/run/secrets/grafana_password"
    }


@pytest.mark.parametrize("profile", PROFILES)
def test_up_builds_then_replaces_the_other_profiles(checkout, profile):
    assert checkout.up(profile).returncode == 0
    _, build, remove, up = checkout.calls()
    assert build[0] == up[0] == profile
    assert set(build[build.index("build") + 1 :]) == PROFILES[profile]
    others = set().union(*PROFILES.values()) - PROFILES[profile]
    assert set(remove[remove.index("--force") + 1 :]) == others
    assert set(up[up.index("--detach") + 1 :]) == PROFILES[profile] | ALWAYS


def test_a_failed_build_stops_nothing(checkout):
    result = checkout.up(failing="build")
    assert result.returncode == 1
    assert "failed with status 3" in result.stderr
    assert "build" in checkout.calls()[-1]


def test_down_stops_every_profile_and_keeps_the_volumes(checkout):
    assert checkout.up("--down").returncode == 0
    assert checkout.calls()[-1] == [
        "cpu,gpu,cluster",
        "compose",
        "--project-name",
        "ndwire",
        "down",
    ]


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_secrets_are_private_and_made_once(checkout, started, umask):
    result = checkout.up(umask=umask)
    paths = checkout.password.parent, checkout.tokens.parent, checkout.tokens, checkout.password
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o755, 0o644, 0o644]
    tokens, password = checkout.tokens.read_text(), checkout.password.read_text()
    assert tokens != started.tokens.read_text()
    assert password != started.password.read_text()
    for path, secret in ((checkout.tokens, tokens.split(":")[1]), (checkout.password, password)):
        assert len(secret) >= 32
        assert str(path) in result.stdout
        assert secret not in result.stdout + result.stderr
    assert checkout.up().returncode == 0
    assert (checkout.tokens.read_text(), checkout.password.read_text()) == (tokens, password)


def test_an_empty_password_is_replaced(checkout):
    checkout.password.parent.mkdir()
    checkout.password.write_text("\n")
    checkout.up()
    assert len(checkout.password.read_text()) >= 32


def test_a_server_takes_the_token_as_an_admins(started, serve):
    server = serve(f"--tokens={started.tokens}")
    env = {
        "NDWIRE_ADDRESS": server.address,
        "NDWIRE_TOKEN": started.tokens.read_text().split(":")[1],
    }
    result = command("admin", "usage", env=env)
    assert result.returncode == 0, result.stderr
    with pytest.raises(ndwire.Unauthenticated):
        server.client.info()


def test_up_falls_back_on_the_old_compose(checkout):
    checkout.fake("docker-compose")
    assert checkout.up(failing="version").returncode == 0
    assert "up" in checkout.calls("docker-compose")[-1]


def test_up_says_when_docker_is_missing(checkout):
    (checkout.bin / "docker").unlink()
    result = checkout.up()
    assert result.returncode == 1
    assert result.stderr.startswith("This needs Docker")
    assert not checkout.password.parent.exists()


@pytest.mark.parametrize("uses_tls", [False, True])
def test_the_health_check_follows_the_server(serve, tmp_path, uses_tls):
    env = {}
    if uses_tls:
        pem = tmp_path / "server.pem"
        trustme.CA().issue_cert("ndwire.invalid").private_key_and_cert_chain_pem.write_to_path(pem)
        env = {"NDWIRE_HTTP_TLS": "1", "NDWIRE_TLS_CERT": str(pem), "NDWIRE_TLS_KEY": str(pem)}
    server = serve(env=env)
    env["NDWIRE_HTTP"] = f"0.0.0.0:{server.http.rpartition(':')[2]}"

    def check():
        line = [sys.executable, ROOT / "docker/healthcheck.py"]
        return subprocess.run(line, capture_output=True, text=True, env=env, timeout=60)

    assert check().returncode == 0
    server.process.kill()
    server.process.wait()
    failed = check()
    assert failed.returncode == 1
    assert "does not answer" in failed.stderr
