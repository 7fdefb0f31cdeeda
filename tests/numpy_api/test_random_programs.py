"""Random programs of views, writes, copies and reads must do what they do in NumPy.

`PROGRAM_COUNT=5000` runs that many programs instead of a few.
"""

import os
import warnings

import numpy
import pytest

import ndwire
import ndwire.numpy
from support.numpy_programs import Author

LINES = 40


def execute(line, names):
    """Runs a line, and returns the exception that it raised, if any."""
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(line, names)
    except (ValueError, TypeError, AttributeError, IndexError) as failure:
        return failure
    return None


def arrays_in(names):
    return {name: array for name, array in names.items() if name.startswith("x")}


def layout(array):
    """Describes all that decides whether a later view or write is possible."""
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.dtype, array.shape, array.size and steps, array.flags.writeable


def compare(line, ours, theirs):
    """Runs a line on both libraries, and compares what needs no further read."""
    want, got = execute(line, theirs), execute(line, ours)
    assert isinstance(got, type(want)), (got, want)
    numpy.testing.assert_array_equal(ours.pop("seen", 0), theirs.pop("seen", 0))
    for name, array in arrays_in(theirs).items():
        assert type(ours[name]) is ndwire.numpy.ndarray, name
        assert layout(ours[name]) == layout(array), name


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAM_COUNT", "60"))))
def test_a_random_program_leaves_what_it_does_in_numpy(seed):
    ours, theirs = ({"np": np, "numpy": numpy, "kept": 0} for np in (ndwire.numpy, numpy))
    author = Author(seed)
    with ndwire.strict():
        for _ in range(LINES):
            line = author.line(arrays_in(theirs))
            # A failure's report then has the program.
            print(line)
            compare(line, ours, theirs)
        for name in ("kept", *arrays_in(theirs)):
            numpy.testing.assert_array_equal(numpy.asarray(ours[name]), theirs[name], name)
