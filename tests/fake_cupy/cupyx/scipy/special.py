import scipy.special
from cupy import _kernel, ndarray

for _name in ("erf", "expit", "gammaln", "digamma", "ndtri"):
    globals()[_name] = _kernel(getattr(scipy.special, _name))


def polygamma(n, x):
    assert isinstance(n, ndarray)
    return _kernel(scipy.special.polygamma)(n, x)
