"""Special functions, with SciPy's names. `scipy.special` finds them here by itself."""

from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire.array_api._dispatch import Axes, call, documented, unary

__all__ = ["erf", "expit", "gammaln", "log_softmax", "logsumexp", "softmax"]

erf = unary("erf")
expit = unary("expit")
gammaln = unary("gammaln")


@documented
def softmax(x: Any, /, axis: Axes = None) -> RemoteArray:
    return call("softmax", x, axis=axis)


@documented
def log_softmax(x: Any, /, axis: Axes = None) -> RemoteArray:
    return call("log_softmax", x, axis=axis)


@documented
def logsumexp(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> RemoteArray:
    return call("logsumexp", x, axis=axis, keepdims=keepdims)
