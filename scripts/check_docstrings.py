"""Runs the examples in NumPy's docstrings on NumPy and on `ndwire.numpy`, and compares them.

It fails if a statement differs that `docstring_exceptions.txt` does not list, or if one that is
listed agrees.
"""

import argparse
import fnmatch
import sys
import warnings
from pathlib import Path

import ndwire
from docstring_examples import run_examples
from numpy_coverage import Place, public_names

EXCEPTIONS = Path(__file__).resolve().with_name("docstring_exceptions.txt")
# These are NumPy's own functions, whose examples run its test suite or read the clock.
SKIPPED = ("test", "testing.measure", "testing.rundocs")


def listed_exceptions() -> set[str]:
    """Returns the `name: statement` lines. Each paragraph must begin with its reason."""
    listed = set()
    for paragraph in EXCEPTIONS.read_text(encoding="utf-8").split("\n\n"):
        if not paragraph.startswith("# "):
            sys.exit(f"{EXCEPTIONS.name} gives no reason for:\n{paragraph}")
        listed |= {line for line in paragraph.splitlines() if not line.startswith("#")}
    return listed


def offered_docstrings(patterns: list[str]) -> dict[str, str]:
    """Returns NumPy's docstring of each name that we implement. An alias's is given only once."""
    names: dict[str, str] = {}
    for entry in public_names():
        chosen = any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in patterns)
        if chosen and entry.name not in SKIPPED and entry.place in (Place.SERVER, Place.CLIENT):
            docstring = entry.original.__doc__
            if isinstance(docstring, str) and ">>>" in docstring:
                names.setdefault(docstring, entry.name)
    return {name: docstring for docstring, name in names.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="such as median, 'linalg.*' or ndarray.sort; by default, all"
    )
    patterns = parser.parse_args().names
    warnings.simplefilter("ignore")
    listed = listed_exceptions()
    differing: dict[str, str] = {}
    statements = 0
    with ndwire.local(devices="cpu"):
        docstrings = offered_docstrings(patterns or ["*"])
        for name, docstring in docstrings.items():
            for statement, problem in run_examples(docstring):
                statements += 1
                if problem:
                    differing.setdefault(f"{name}: {statement}", problem)
    if not docstrings:
        sys.exit("none of those names is offered and has examples")
    if patterns:
        listed = {line for line in listed if line.split(":")[0] in docstrings}
    for line, problem in differing.items():
        if line not in listed:
            print(f"{line}\n    {' '.join(problem.split())[:300]}")
    for line in sorted(listed - differing.keys()):
        print(f"{line}\n    is listed as an exception, but does not differ")
    print(
        f"{statements} statements of {len(docstrings)} docstrings: {len(differing)} differ, "
        f"and {len(listed & differing.keys())} of those are listed"
    )
    sys.exit(int(listed != differing.keys()))


if __name__ == "__main__":
    main()
