"""`numpy.lib`."""

import numpy.lib as _lib

from ndwire.numpy._dispatch import export as _export
from ndwire.numpy.lib import scimath as scimath
from ndwire.numpy.lib import stride_tricks as stride_tricks

_export(globals(), _lib)
