"""Runs the tests of ops and kernels on a real GPU, then the GPU benchmark, and writes one report.

It goes on past failures, and stops a part that runs out of time. It needs only the standard library
to start, and runs the checkout's code whether or not ndwire is installed.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent

# A part is interrupted after the first, so that it can print what it has, and killed after both.
_PART_SECONDS, _GRACE_SECONDS = 450, 20

# Compiling each kernel at its first use takes most of the time, and is done on the CPU.
_PYTEST = ["-m", "pytest", "--gpu", "-q", "--tb=short", "--numprocesses=auto", "--maxprocesses=8"]
_TABLE = "tests/ops/test_op_table.py"
_PRINTER = "tests/cuda/test_printer.py"
# The quick tests try only a few random graphs and dtypes, since each is compiled.
_GPU_SEEDS = "24"
_GRADIENTS = "gradient or derivative"
PARTS = {
    "values": [*_PYTEST, _TABLE, "-k", f"not ({_GRADIENTS})"],
    "gradients": [*_PYTEST, _TABLE, "-k", _GRADIENTS],
    "ranges": [*_PYTEST, "tests/ops", "-k", "test_ranges"],
    "kernels": [*_PYTEST, "tests/ops", f"--ignore={_TABLE}", "-k", "not test_ranges"],
    "generated": [*_PYTEST, _PRINTER, "tests/loops/test_random_graphs.py", "-k", "printer or gpu"],
    "resident": ["benchmarks/gpu.py", "--only=resident"],
    "placement": ["benchmarks/gpu.py", "--only=placement"],
}

_DESCRIBE = """
import platform, cupy, numpy
assert cupy.cuda.runtime.getDeviceCount()
name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
print(f"{name}, CuPy {cupy.__version__}, NumPy {numpy.__version__},", end=" ")
print(f"Python {platform.python_version()}")
"""


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def missing_packages() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    missing = [] if find_spec("cupy") else ["cupy"]
    for requirement in (
        project["project"]["dependencies"] + project["dependency-groups"]["op-tests"]
    ):
        name = re.split(r"[^\w.-]", requirement)[0]
        if not any(metadata.distributions(name=name)):
            missing.append(name)
    return missing


def run(arguments: list[str], seconds: float) -> Outcome:
    """Runs Python in a process group of its own, so that no server that it starts outlives it."""
    path = [str(ROOT / "client"), str(ROOT / "server"), os.environ.get("PYTHONPATH", "")]
    env = {"GPU_SEEDS": _GPU_SEEDS, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return Outcome(verdict, time.monotonic() - began, output.read().strip())


def report(machine: str, outcomes: dict[str, Outcome]) -> str:
    lines = ["# GPU check", "", machine, "", "| Part | Result | Seconds |", "|---|---|---|"]
    lines += [
        f"| {name} | {each.verdict} | {each.seconds:.0f} |" for name, each in outcomes.items()
    ]
    for name, each in outcomes.items():
        lines += ["", f"## {name}", "", "````", each.output, "````"]
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=_PART_SECONDS, help="for each part")
    parser.add_argument("--has-packages", action="store_true", help="only check for those")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if missing := missing_packages():
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}.")
    if options.has_packages:
        return
    machine = run(["-c", _DESCRIBE], 60)
    if machine.verdict != "passed":
        sys.exit(f"CuPy finds no GPU, so nothing was run.\n{machine.output}")
    outcomes: dict[str, Outcome] = {}
    for name in options.parts or PARTS:
        outcome = outcomes[name] = run(PARTS[name], options.seconds)
        # After every part, so that a run that is cut short leaves what it had.
        options.report.write_text(report(machine.output, outcomes), encoding="utf-8")
        print(f"{name}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
    print(f"The report is in {options.report}.")
    sys.exit(any(each.verdict != "passed" for each in outcomes.values()))


if __name__ == "__main__":
    main()
