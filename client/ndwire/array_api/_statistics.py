"""Reductions and running totals."""

from collections.abc import Callable
from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire.array_api._dispatch import Axes, call, documented

__all__ = [
    "all",
    "any",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


def _reduction(name: str) -> Callable[..., RemoteArray]:
    def function(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> RemoteArray:
        return call(name, x, axis=axis, keepdims=keepdims)

    return documented(function, name)


def _accumulation(name: str) -> Callable[..., RemoteArray]:
    def function(
        x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False
    ) -> RemoteArray:
        return call(name, x, axis=axis, dtype=dtype, keepdims=keepdims)

    return documented(function, name)


def _dispersion(name: str) -> Callable[..., RemoteArray]:
    def function(
        x: Any, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
    ) -> RemoteArray:
        return call(name, x, axis=axis, correction=correction, keepdims=keepdims)

    return documented(function, name)


def _cumulative(name: str) -> Callable[..., RemoteArray]:
    def function(
        x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> RemoteArray:
        return call(name, x, axis=axis, dtype=dtype, include_initial=include_initial)

    return documented(function, name)


all = _reduction("all")
any = _reduction("any")
count_nonzero = _reduction("count_nonzero")
max = _reduction("max")
mean = _reduction("mean")
min = _reduction("min")
prod = _accumulation("prod")
sum = _accumulation("sum")
std = _dispersion("std")
var = _dispersion("var")
cumulative_prod = _cumulative("cumulative_prod")
cumulative_sum = _cumulative("cumulative_sum")


@documented
def diff(
    x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> RemoteArray:
    return call("diff", x, prepend, append, axis=axis, n=n)
