"""`make test-npbench`: NPBench's kernels give NumPy's results on the server, with no fallback."""

import argparse
import time
from pathlib import Path

import numpy as np

import ndwire
import ndwire.numpy
import npbench


def _check(kernel: npbench.Kernel) -> bool:
    local = kernel.arguments(np.copy)
    want = kernel.outcome(kernel.function(np)(*local), local)
    start = time.perf_counter()
    with ndwire.strict():
        remote = kernel.arguments(ndwire.numpy.array)
        got = kernel.outcome(kernel.function(ndwire.numpy)(*remote), remote)
        error = npbench.error(got, want)
    verdict = "right" if error <= npbench.TOLERANCE else "WRONG"
    print(f"{kernel.name:26}{verdict}, error {error:.0e}, {time.perf_counter() - start:.1f} s")
    return error <= npbench.TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of spcl/npbench")
    parser.add_argument("names", nargs="*", metavar="KERNEL", help="all of them if none is given")
    options = parser.parse_args()
    names = options.names or npbench.names(options.checkout)
    with ndwire.local():
        right = sum(_check(npbench.Kernel(options.checkout, name, "S")) for name in names)
    print(f"{right} of {len(names)} kernels are right.")
    raise SystemExit(right < len(names))


if __name__ == "__main__":
    main()
