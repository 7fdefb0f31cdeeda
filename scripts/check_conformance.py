"""Runs the array API standard's test suite against a new server.

`ndwire.array_api` may fail only the tests that `docs/array-api.md` lists. `ndwire.numpy` must pass
every test that NumPy itself passes, other than those.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ndwire

KNOWN_FAILURES = Path(__file__).resolve().with_name("conformance_failures.txt")


def run_suite(suite: Path, module: str, address: str, arguments: list[str]) -> int:
    """Runs pytest on one namespace, and returns its exit status."""
    command = [sys.executable, "-m", "pytest", "array_api_tests", "-q", "--disable-deadline"]
    env = os.environ | {"NDWIRE_ADDRESS": address, "ARRAY_API_TESTS_MODULE": module}
    return subprocess.run([*command, *arguments], cwd=suite, env=env).returncode


def passed_tests(suite: Path, module: str, address: str, arguments: list[str]) -> set[str]:
    """Runs the suite on fixed examples, and returns the tests that passed."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = ["--max-examples=20", "--derandomize", "--tb=no", "-rN", "--disable-warnings"]
        options += ["--json-report", f"--json-report-file={report}"]
        status = run_suite(suite, module, address, [*options, *arguments])
        if status not in (0, 1):
            sys.exit(f"the suite did not run to its end on {module}")
        tests = json.loads(report.read_text(encoding="utf-8"))["tests"]
    return {test["nodeid"] for test in tests if test["outcome"] == "passed"}


def compare_with_numpy(suite: Path, address: str, arguments: list[str]) -> int:
    """Prints the tests that pass on NumPy alone, and returns 1 if one is not a known failure."""
    reference = passed_tests(suite, "numpy", address, arguments)
    ours = passed_tests(suite, "ndwire.numpy", address, arguments)
    for test in sorted(reference - ours):
        print(f"only NumPy passes {test}")
    print(f"NumPy passes {len(reference)} tests, and ndwire.numpy passes {len(ours)}")
    known = set(KNOWN_FAILURES.read_text(encoding="utf-8").splitlines())
    return int(not reference - ours <= known)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("suite", type=Path, help="a clone of array-api-tests")
    parser.add_argument("--namespace", choices=["array_api", "numpy"], default="array_api")
    options, arguments = parser.parse_known_args()
    if not (options.suite / "array-api" / "src").is_dir():
        sys.exit(
            f"{options.suite} is not a clone of array-api-tests with its submodule: "
            "see docs/array-api.md, or give another with SUITE=FOLDER"
        )
    with ndwire.local(devices="cpu") as client:
        if options.namespace == "numpy":
            sys.exit(compare_with_numpy(options.suite, client.address, arguments))
        arguments = ["--max-examples=20", f"--xfails-file={KNOWN_FAILURES}", *arguments]
        sys.exit(run_suite(options.suite, "ndwire.array_api", client.address, arguments))


if __name__ == "__main__":
    main()
