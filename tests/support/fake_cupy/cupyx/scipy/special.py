import scipy.special
from cupy import _kernel

for _name in ("erf", "expit", "gammaln", "digamma", "ndtri", "zeta", "i0", "i1"):
    globals()[_name] = _kernel(getattr(scipy.special, _name))
