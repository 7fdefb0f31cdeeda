"""`numpy.lib.scimath`, which is also `numpy.emath`."""

import numpy.lib.scimath as _scimath

from ndwire.numpy._dispatch import export as _export

_export(globals(), _scimath)
