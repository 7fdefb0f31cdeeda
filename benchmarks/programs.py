"""NPBench's programs with only their import changed, beside NumPy, JAX and Numba."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import ndwire
import ndwire.numpy
import npbench
from serving import started
from timing import SETTLE_SECONDS, Row, Target, compare, duration

HEADLINE = (
    *("arc_distance", "compute", "fdtd_2d", "floyd_warshall", "gemver", "hdiff", "heat_3d"),
    *("jacobi_2d", "mlp", "softmax"),
)
# These have no Python loop over an array's rows, windows or elements.
WHOLE_ARRAYS = (
    *("atax", "azimint_hist", "azimint_naive", "bicg", "cavity_flow", "channel_flow", "cholesky2"),
    *("contour_integral", "covariance2", "doitgen", "gemm", "gesummv", "jacobi_1d", "k2mm", "k3mm"),
    *("mandelbrot1", "mandelbrot2", "mvt", "nbody", "stockham_fft"),
)
# After its first run, a kernel gets rounds until it has had this many, or taken this long.
_ROUNDS, _SECONDS = 7, 5


class _Contender:
    """One library's version of a kernel. Making its arguments is not timed."""

    def __init__(
        self,
        kernel: npbench.Kernel,
        function: Callable[..., Any],
        copy: Callable[[Any], Any] = np.copy,
        wait: str = "",
    ) -> None:
        self._kernel, self._function, self._copy, self._wait = kernel, function, copy, wait
        self.times: list[float] = []

    def _finish(self, arrays: Sequence[Any]) -> None:
        for x in arrays:
            if self._wait and hasattr(x, self._wait):
                getattr(x, self._wait)()

    def run(self) -> list[Any]:
        self._finish(arguments := self._kernel.arguments(self._copy))
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        self._finish(outcome := self._kernel.outcome(self._function(*arguments), arguments))
        self.times.append(time.perf_counter() - start)
        return outcome


def _ports(kernel: npbench.Kernel) -> dict[str, _Contender]:
    """Loads NPBench's own rewritings for JAX and Numba, which has a serial and a parallel one."""
    jax = import_module("jax")
    jax.config.update("jax_enable_x64", True)
    ports = {"JAX": _Contender(kernel, kernel.port("jax"), jax.numpy.array, "block_until_ready")}
    for variant in kernel.variants("numba_n"):
        ports[f"Numba {variant}"] = _Contender(kernel, kernel.port(variant))
    return ports


def _measure(checkout: Path, name: str, size: str, has_ports: bool) -> tuple[Row, dict[str, float]]:
    """Gives a kernel's row, and the speed over NumPy's of ndwire, its first run, and each port."""
    kernel = npbench.Kernel(checkout, name, size)
    local = _Contender(kernel, kernel.function(np))
    ours = _Contender(kernel, kernel.function(ndwire.numpy), ndwire.numpy.array, "wait")
    ports = _ports(kernel) if has_ports else {}
    want = local.run()
    with ndwire.strict():
        assert npbench.error(ours.run(), want) <= npbench.TOLERANCE, name
        for port in ports.values():
            port.run()
        began = time.monotonic()
        for turn in range(_ROUNDS):
            for each in (local, *ports.values()):
                each.run()
            outcome = ours.run()
            if turn + 1 == _ROUNDS or time.monotonic() - began > _SECONDS * (1 + len(ports)):
                assert npbench.error(outcome, want) <= npbench.TOLERANCE, name
                break
            del outcome
    seconds, peers = statistics.median(ours.times[1:]), dict[str, float]()
    for label, each in {"NumPy": local, **ports}.items():
        library = label.split()[0]
        peers[library] = min(statistics.median(each.times[1:]), peers.get(library, np.inf))
    row = compare(
        f"`{name}`, size {size}", seconds, peers, Target(0.9 if has_ports else None, ["NumPy"])
    )
    times = {"ndwire": seconds, "its first run": ours.times[0], **peers}
    row = row._replace(ours=f"{row.ours}, at first {duration(ours.times[0])}", speedup=None)
    return row, {label: peers["NumPy"] / each for label, each in times.items() if label != "NumPy"}


def _suite(
    work: str,
    choose: Callable[[list[str]], Sequence[str]],
    size: str,
    target: float | None,
    has_ports: bool = False,
) -> Iterator[Row]:
    checkout = Path(os.environ.get("NPBENCH", "../npbench"))
    if not checkout.is_dir():
        yield Row(
            work,
            "not run",
            f"Set NPBENCH to a clone of spcl/npbench: {checkout} is none",
            "",
            "",
            None,
        )
        return
    speeds = []
    for name in choose(npbench.names(checkout)):
        # A server of its own, so that a first run gains nothing from another kernel's.
        with started():
            row, found = _measure(checkout, name, size, has_ports)
        speeds.append(found)
        yield row
    means = {
        label: statistics.geometric_mean(each[label] for each in speeds) for label in speeds[0]
    }
    ours = means.pop("ndwire")
    others = "; ".join(f"{label}, {mean:.3g}×" for label, mean in means.items())
    yield Row(
        f"Geometric mean of {work}",
        "",
        f"NumPy; {others}",
        f"{ours:.3g}× as fast",
        f"at least {target}×" if target else "",
        ours >= target if target else None,
        ours if target else None,
        "NumPy",
    )


def headline() -> Iterator[Row]:
    yield from _suite("NPBench's ten array kernels", lambda _: HEADLINE, "M", 3, has_ports=True)


def whole_arrays() -> Iterator[Row]:
    yield from _suite("NPBench's 20 other whole-array kernels", lambda _: WHOLE_ARRAYS, "M", 1.1)


def python_loops() -> Iterator[Row]:
    def rest(names: list[str]) -> list[str]:
        return [name for name in names if name not in (*HEADLINE, *WHOLE_ARRAYS)]

    yield from _suite("NPBench's 24 kernels that loop in Python", rest, "S", None)
