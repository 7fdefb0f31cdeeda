"""A program that was written against a release keeps working."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.servers import ROOT

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]

HERE = Path(__file__).parent

# The release's tests that use the SDK and the server as a program would.
SUITES = [
    "tests/jobs/test_job_command.py",
    "tests/jobs/test_jobs.py",
    "tests/jobs/test_tensors.py",
    "tests/ops/test_op_table.py",
    "tests/ops/test_vectors.py",
    "tests/remote",
    "tests/sdk",
]
LEFT_OUT = [
    # The worker behind a server is no part of the protocol.
    "fake-gpu",
    # They are long, and test the kernels' mathematics and not the protocol.
    "finite_differences",
    "test_a_stack_gives_what_its_items_give_one_by_one",
    # They are long, and about what one SDK does with signals, whatever its server.
    "at_any_moment",
    # It expects the command to refuse fp8, which today's reads.
    "float8.safetensors",
    # It expects the catalogue to have no op that is newer.
    "test_every_op_has_a_row",
    # It expects a program to refuse a set, which today's takes.
    "test_a_traced_value_cannot_be_read_or_kept",
    # It sets its interrupt in a private function, by that function's name.
    "test_ctrl_c_loses_no_answer_that_was_for_another_thread",
]


def run(arguments, source, cwd=None, **variables):
    """Runs Python with the ndwire that is under `source`, and returns what it printed."""
    folders = [source / "client", source / "server", (cwd or source) / "tests", HERE]
    path = os.pathsep.join(map(str, folders))
    env = {**os.environ, "PYTHONPATH": path, **{name: str(v) for name, v in variables.items()}}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]
    return done.stdout


def surface(source):
    printed = json.loads(run([HERE / "surface.py"], source))
    assert Path(printed["source"]).is_relative_to(source)
    return printed["entries"]


def breaks(old, new):
    """A line for each way in which the surface `new` fails a program that was written for `old`."""
    found = [f"{entry} is gone" for entry in old if entry not in new]
    for entry in old.keys() & new.keys():
        lost = set(old[entry]["offers"]) - set(new[entry]["offers"])
        needed = set(new[entry]["requires"]) - set(old[entry]["requires"])
        found += [f"{entry} has lost: {each}" for each in lost]
        found += [f"{entry} now requires: {each}" for each in needed]
    return sorted(found)


def proto_breaks(old, new):
    buf = Path(sys.executable).with_name("buf")
    done = subprocess.run([buf, "breaking", new, "--against", old], capture_output=True, text=True)
    assert done.returncode == 0 or done.stdout, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def released_surface(release):
    return surface(release)


def test_no_name_argument_flag_op_or_metric_is_gone(released_surface):
    assert breaks(released_surface, surface(ROOT)) == []


def test_the_version_is_not_a_releases(release):
    """A cluster's server would otherwise take that release's workers for its own."""
    script = ["-c", "import ndwire; print(ndwire.__version__)"]
    assert run(script, release) != run(script, ROOT)


def test_no_rpc_message_or_field_is_gone(release):
    assert proto_breaks(release, ROOT) == ""


def test_each_kind_of_break_is_noticed(release, released_surface, tmp_path):
    broken = shutil.copytree(release, tmp_path / "broken")
    for path, before, after in [
        ("client/ndwire/__init__.py", '    "stop_gradient",\n', ""),
        ("client/ndwire/_durable/tensors.py", 'prefix: str = ""', "prefix: str"),
        ("client/ndwire/_admin.py", "delete: bool", "remove: bool"),
        ("client/ndwire/cli/serve.py", '"--http-tls"', '"--https"'),
        ("client/ndwire/ops/__init__.py", "*spectral_norm.OPS,", ""),
        ("server/ndwire_server/monitoring/metrics.py", '"sessions"', '"open_sessions"'),
        ("protos/ndwire/v1/catalogue.proto", "  bool cpu_only = 7;\n", ""),
    ]:
        text = (broken / path).read_text()
        assert before in text
        (broken / path).write_text(text.replace(before, after))
    assert {
        "ndwire has lost: name stop_gradient",
        "client.tensors.list now requires: argument prefix",
        "client.admin.end_job has lost: argument delete",
        "command ndwire serve has lost: --http-tls alone",
        "op spectral_norm is gone",
        "metric ndwire_sessions is gone",
    } <= set(breaks(released_surface, surface(broken)))
    assert "cpu_only" in proto_breaks(release, broken)


def test_the_releases_tests_pass_with_either_side_from_today(release, tmp_path):
    def check(released):
        sdk, server = (release, ROOT) if released == "sdk" else (ROOT, release)
        arguments = ["-m", "pytest", "-q", "-p", "other_server", *SUITES]
        arguments += ["-k", " and ".join(f"not {name}" for name in LEFT_OUT)]
        arguments += [f"--basetemp={tmp_path / released}"]
        run(arguments, sdk, cwd=release, SDK_ROOT=sdk, SERVER_ROOT=server)

    # Each takes minutes, and as two tests they could be given to one process in turn.
    with ThreadPoolExecutor() as threads:
        list(threads.map(check, ["sdk", "server"]))
