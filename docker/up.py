"""Starts ndwire, Prometheus and Grafana with Docker Compose, making their secrets if need be."""

import argparse
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SECRETS = FOLDER / "secrets"
TOKENS = SECRETS / "server/tokens"
PASSWORD = SECRETS / "grafana_password"
SERVICES = {
    "cpu": ["server"],
    "gpu": ["server-gpu"],
    "cluster": ["server-cluster", "scheduler", "worker"],
}


def find_compose() -> list[str]:
    if shutil.which("docker"):
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
        if plugin.returncode == 0:
            return ["docker", "compose"]
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    sys.exit(
        "This needs Docker with Compose, and neither `docker compose` nor `docker-compose` was "
        "found. Install them, or run a server without containers by `make serve`."
    )


def make_secrets() -> None:
    """The containers' users are not the owner, so only the outer folder keeps others out."""
    for folder, mode in ((SECRETS, 0o700), (TOKENS.parent, 0o755)):
        folder.mkdir(mode, exist_ok=True)
        folder.chmod(mode)
    for path, text in (
        (TOKENS, f"admin:{secrets.token_hex(32)}:admin\n"),
        (PASSWORD, secrets.token_hex(16)),
    ):
        # Grafana takes an empty password to mean its well-known default.
        if not path.exists() or not path.read_bytes().strip():
            path.write_text(text)
        path.chmod(0o644)


def run(compose: list[str], profiles: Iterable[str], *arguments: str) -> None:
    # With no --file, Compose also reads the operator's compose.override.yaml.
    command = [*compose, "--project-name", "ndwire", *arguments]
    env = {**os.environ, "COMPOSE_PROFILES": ",".join(profiles)}
    if status := subprocess.run(command, cwd=FOLDER, env=env).returncode:
        sys.exit(f"`{' '.join(command)}` failed with status {status}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", default="cpu", choices=SERVICES)
    parser.add_argument("--down", action="store_true", help="stop them, and keep their data")
    options = parser.parse_args()
    compose = find_compose()
    if options.down:
        run(compose, SERVICES, "down")
        return
    try:
        make_secrets()
    except OSError as cause:
        sys.exit(f"The secrets cannot be made: {cause}")
    print(f"The server's tokens are in {TOKENS}")
    print(f"The password of Grafana's user `admin` is in {PASSWORD}", flush=True)
    profile = options.profile
    # First, so that a build that fails leaves the running server alone.
    run(compose, [profile], "build", *SERVICES[profile])
    # Another profile's server would hold the ports and the data directory.
    others = [name for each in SERVICES if each != profile for name in SERVICES[each]]
    run(compose, SERVICES, "rm", "--stop", "--force", *others)
    run(compose, [profile], "up", "--detach", *SERVICES[profile], "prometheus", "grafana")
    print("ndwire is on port 50051, its dashboard on 9464, Grafana on 3000, Prometheus on 9090.")


if __name__ == "__main__":
    main()
