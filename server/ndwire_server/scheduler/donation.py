"""Donation: finds the inputs whose memory a run may take over, since nothing else can see it.

Whatever can read a tensor refers to it, or to its buffer: an id, a view, a run that has yet to end,
a download or a cluster's record. So reference counts decide, as they do when memory is freed. Weak
references are no danger: the tensor cache makes its arrays read-only, and the scheduler drops the
device copies of an array that a plan owns.
"""

from collections.abc import Iterable
from sys import getrefcount
from typing import Any

import numpy as np

from ndwire.ops.spec import Spec
from ndwire.wire.buffers import is_loan
from ndwire_server.base.tensor import Tensor, Tensors


def donated(tensors: Tensors, candidates: Iterable[Spec]) -> frozenset[Spec]:
    """Selects the values whose memory can be written, and reached only through `tensors`.

    Only host memory counts. A GPU that fails hands its work to the CPU, and a cluster computes lost
    tensors again, so both may need an input a second time.
    """
    return frozenset(
        [
            value
            for value in candidates
            if value in tensors
            and _is_whole_buffer(tensors[value].array)
            and _most_references(tensors, value) == _ONE_REFERENCE
        ]
    )


def _is_whole_buffer(array: Any) -> bool:
    """Says whether an array is writable and row-major, and is all of one allocation.

    A part would keep the rest alive, where its copy lets that go.
    """
    if type(array) is not np.ndarray or not array.flags.carray:
        return False
    root = array
    while type(root.base) is np.ndarray:
        root = root.base
    is_allocation = root.flags.owndata or is_loan(root)
    return is_allocation and root.flags.writeable and root.nbytes == array.nbytes


def _most_references(tensors: Tensors, value: Spec) -> int:
    """The largest reference count of a tensor, its array, and the arrays that this views."""
    link: Any = tensors[value]
    most, link = getrefcount(link), link.array
    while type(link) is np.ndarray:
        most, link = max(most, getrefcount(link)), link.base
    return most


def _count_for_one_reference() -> int:
    # How many references the counting itself adds depends on the version of Python.
    value = Spec(np.dtype(bool), ())
    return _most_references({value: Tensor(np.empty((), bool))}, value)


_ONE_REFERENCE = _count_for_one_reference()
