"""Runs the array API standard's test suite against a new server. Its arguments go to pytest.

The first is a clone of the suite. It fails if any test does that `docs/array-api.md` does not list.
"""

import os
import subprocess
import sys
from pathlib import Path

import ndwire

KNOWN_FAILURES = Path(__file__).resolve().with_name("conformance_failures.txt")


def main() -> None:
    suite, *arguments = sys.argv[1:]
    if not Path(suite, "array-api", "src").is_dir():
        sys.exit(
            f"{suite} is not a clone of array-api-tests with its submodule: "
            "see docs/array-api.md, or give another with SUITE=FOLDER"
        )
    command = [sys.executable, "-m", "pytest", "array_api_tests", "-q", "--disable-deadline"]
    command += ["--max-examples=20", f"--xfails-file={KNOWN_FAILURES}", *arguments]
    with ndwire.local(devices="cpu") as client:
        env = {"NDWIRE_ADDRESS": client.address, "ARRAY_API_TESTS_MODULE": "ndwire.array_api"}
        sys.exit(subprocess.run(command, cwd=suite, env=os.environ | env).returncode)


if __name__ == "__main__":
    main()
