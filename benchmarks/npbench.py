"""Loads the kernels of spcl/npbench from a checkout, with only their import of NumPy changed."""

import json
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

TOLERANCE = 1e-5
"""NPBench's own bound on the relative error."""

_IMPORT = "import numpy as np"


class Kernel:
    """One of NPBench's programs, with its arguments at one size, such as "S"."""

    def __init__(self, checkout: Path, name: str, size: str) -> None:
        self.name = name
        info = self._info = json.loads((checkout / f"bench_info/{name}.json").read_text())[
            "benchmark"
        ]
        self._stem = checkout / "npbench/benchmarks" / info["relative_path"] / info["module_name"]
        data = dict(info["parameters"][size])
        if init := info.get("init"):
            initialise = runpy.run_path(f"{self._stem}.py")[init["func_name"]]
            made = initialise(*[data[each] for each in init["input_args"]])
            outputs = init["output_args"]
            data |= zip(outputs, made if len(outputs) > 1 else [made], strict=True)
        self._arguments = [data[each] for each in info["input_args"]]

    def function(self, library: ModuleType) -> Callable[..., Any]:
        """Loads the NumPy version of the kernel, with that library as its `np`."""
        path = Path(f"{self._stem}_numpy.py")
        source = path.read_text().replace(_IMPORT, f"import {library.__name__} as np")
        names: dict[str, Any] = {"__name__": self.name}
        exec(compile(source, path, "exec"), names)
        return names[self._info["func_name"]]  # type: ignore[no-any-return]

    def port(self, framework: str) -> Callable[..., Any]:
        """Loads NPBench's rewriting of the kernel for another framework, such as "jax"."""
        return runpy.run_path(f"{self._stem}_{framework}.py")[self._info["func_name"]]  # type: ignore[no-any-return]

    def variants(self, prefix: str) -> list[str]:
        """Lists the ports whose names start with that."""
        paths = self._stem.parent.glob(f"{self._stem.name}_{prefix}*.py")
        return sorted(path.stem.removeprefix(f"{self._stem.name}_") for path in paths)

    def arguments(self, copy: Callable[[Any], Any]) -> list[Any]:
        """Makes fresh arguments, with `copy` applied to each array."""
        return [copy(x) if isinstance(x, np.ndarray) else x for x in self._arguments]

    def outcome(self, returned: Any, arguments: Sequence[Any]) -> list[Any]:
        """Lists what a call returned, and then its array arguments, which it may have changed."""
        results = returned if isinstance(returned, tuple) else [returned] * (returned is not None)
        pairs = zip(arguments, self._arguments, strict=True)
        return [*results, *(x for x, given in pairs if isinstance(given, np.ndarray))]


def names(checkout: Path) -> list[str]:
    """Lists the kernels."""
    if not (found := sorted(path.stem for path in checkout.glob("bench_info/*.json"))):
        raise SystemExit(f"{checkout} is no checkout of spcl/npbench: clone it, and set NPBENCH")
    return found


def error(got: Sequence[Any], want: Sequence[Any]) -> float:
    """Gives the worst relative error among results. A wrong dtype, shape or NaN is infinite."""
    worst = 0.0
    for x, y in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        finite = np.isfinite(y)
        if x.dtype != y.dtype or not np.array_equal(np.isfinite(x), finite):
            return np.inf
        if not np.array_equal(x[finite], y[finite]):
            if y.dtype.kind not in "fc":
                return np.inf
            worst = max(worst, float(abs(x[finite] - y[finite]).max() / abs(y[finite]).max()))
    return worst
