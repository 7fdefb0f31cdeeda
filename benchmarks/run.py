"""`make bench`: ndwire beside its peers, on loopback."""

import argparse
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from timing import HEADING, Row, line

AGAINST_PEERS = {
    "one-host": "wire.one_host",
    "tcp": "wire.tcp",
    "tls": "wire.tls",
    "nginx": "wire.nginx",
    "crowd": "crowd.crowd",
    "ranks": "single_ops.ranks",
    "kernels": "single_ops.kernels",
    "npbench": "programs.headline",
    "npbench-arrays": "programs.whole_arrays",
    "iterations": "iterations.iterations",
    "text": "text.text",
    "models": "models.models",
    "serving": "models.serving",
    "local-data": "single_ops.local_data",
}
BENCHMARKS = AGAINST_PEERS | {
    "npbench-loops": "programs.python_loops",
    "delay": "remote_arrays.delay",
    "loops": "remote_arrays.loops",
    "metrics": "costs.metrics",
    "tracing": "tracing_cost.tracing",
    "memory": "costs.memory",
    "jobs": "jobs.jobs",
    "files": "files.files",
    "storing": "storing.storing",
    "fairness": "fairness.fairness",
    "cluster": "cluster.speed",
}
ON_REQUEST = {"cluster-costs": "cluster.costs"}
_LIBRARIES = (
    "numpy",
    "grpcio",
    "torch",
    "pyarrow",
    "distributed",
    "llvmlite",
    "jax",
    "numba",
    "onnxruntime",
)


def _run(function: str) -> list[Row]:
    module, _, name = function.partition(".")
    rows = []
    for row in getattr(import_module(module), name)():
        print(line(row), flush=True)
        rows.append(row)
    return rows


def main() -> None:
    known = BENCHMARKS | ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(known)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios to peers")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(known)}")
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    machine = f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}"
    print(f"{machine}, {libraries}\n\n{HEADING}", flush=True)
    charted: list[Row] = []
    for name in options.names or BENCHMARKS:
        # Each has a new process, free of the last one's threads and memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(_run, known[name]).result()
        charted += rows if name in AGAINST_PEERS else []
    if options.chart:
        import_module("chart").draw(charted, options.chart)


if __name__ == "__main__":
    main()
