"""Runs the examples of one NumPy docstring on both libraries, a statement at a time."""

import ast
import builtins
import contextlib
import contextvars
import doctest
import importlib
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

import ndwire
import ndwire.numpy

# Both libraries must see the same numbers, so whatever varies between runs is replaced.
REPEATABLE = {
    r"\b(default_rng|RandomState|SeedSequence|PCG64|MT19937)\(\)": r"\1(0)",
    r"\bnp\.empty(_like)?\(": r"np.zeros\1(",
    r"\bnp\.ndarray\(shape=": "np.zeros(shape=",
    r"tempfile\.mkstemp\(\)\[1\]": "'file'",
}
# Larger variables are compared only after the statements that name them.
SMALL_SIZE = 1000
# An example makes views of a billion elements, of which only shape and dtype are compared.
HUGE_SIZE = 10**8
ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


@dataclass
class Outcome:
    """What a statement did."""

    value: Any = None
    printed: str = ""
    error: Exception | None = None


class Interpreter:
    """One library's variables, folder, print options and global random state."""

    def __init__(self, root: Any, folder: Path) -> None:
        self.root, self.folder = root, folder
        self.context = contextvars.copy_context()
        self.random_state = numpy.random.RandomState(0).get_state()
        self.names = {"np": root, "__builtins__": vars(builtins) | {"__import__": self._import}}
        folder.mkdir()

    def _import(self, name: str, *arguments: Any) -> Any:
        """Gives this library for `numpy`, and refuses matplotlib, since nothing is drawn."""
        top, *path = name.split(".")
        if top in ("matplotlib", "mpl_toolkits"):
            raise ImportError(name)
        module = builtins.__import__(name, *arguments)
        if top != "numpy":
            return module
        module = self.root
        for part in path if arguments[2] else ():
            module = getattr(module, part, None) or importlib.import_module(name)
        return module

    def run(self, source: str) -> Outcome:
        """Executes a statement, and keeps its value if it is an expression."""
        outcome, printed = Outcome(), io.StringIO()
        numpy.random.set_state(self.random_state)
        with contextlib.chdir(self.folder), contextlib.redirect_stdout(printed):
            try:
                body = ast.parse(source).body
                mode = "eval" if len(body) == 1 and isinstance(body[0], ast.Expr) else "exec"
                code = compile(source, "<example>", mode)
                outcome.value = self.context.run(eval, code, self.names)
            except Exception as error:
                outcome.error = error
        self.random_state = numpy.random.get_state()
        outcome.printed = ADDRESS.sub("", printed.getvalue())
        return outcome


def array_difference(got: Any, want: Any) -> str | None:
    """Compares with a NumPy array or scalar, and says how `got` differs."""
    if not hasattr(got, "dtype") or ndwire.numpy.isscalar(got) != numpy.isscalar(want):
        return f"{got!r} is not {want!r}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} is not {want.dtype}{list(want.shape)}"
    if want.size > HUGE_SIZE:
        return None
    if want.dtype.kind in "biufc":
        local = numpy.asarray(got)
        if local.tobytes() != numpy.asarray(want).tobytes():
            if want.dtype.kind in "fc":
                tolerance = min(1000 * float(numpy.finfo(want.dtype).eps), 0.01)
                scale = numpy.abs(want, dtype=float)[numpy.isfinite(want)].max(initial=1)
                if numpy.allclose(local, want, tolerance, tolerance * scale, equal_nan=True):
                    return None
            return f"{local!r} is not {want!r}"
    return None if repr(got) == repr(want) else f"{got!r} is not printed as {want!r}"


def difference(got: Any, want: Any) -> str | None:
    """Says how a value differs from NumPy's, or returns None. Floats may differ by rounding."""
    if isinstance(want, numpy.ndarray | numpy.generic):
        return array_difference(got, want)
    if isinstance(want, numpy.poly1d):
        return difference(getattr(got, "coeffs", None), want.coeffs)
    if (callable(want) and callable(got)) or want is numpy.ogrid or want is numpy.mgrid:
        return None
    if type(got).__name__ != type(want).__name__:
        return f"{got!r} is not a {type(want).__name__}"
    if isinstance(want, dict):
        return difference(list(got.items()), list(want.items()))
    if isinstance(want, list | tuple):
        if len(got) != len(want):
            return f"{len(got)} items are not {len(want)}"
        return next(filter(None, map(difference, got, want)), None)
    if isinstance(want, float | complex):
        return array_difference(numpy.asarray(got), numpy.asarray(want))
    if isinstance(want, int | str | bytes | slice | numpy.dtype) and got != want:
        return f"{got!r} is not {want!r}"
    return None


def checked_difference(got: Any, want: Any) -> str | None:
    """Like `difference`, but a failure to read `got` is a difference too."""
    try:
        return difference(got, want)
    except Exception as error:
        return f"reading it raised {error!r}"


def outcome_difference(got: Outcome, want: Outcome) -> str | None:
    if want.error:
        same = isinstance(got.error, type(want.error))
        return None if same else f"raised {got.error!r}, not {want.error!r}"
    if got.error:
        return f"raised {got.error!r}"
    if got.printed != want.printed:
        return f"printed {got.printed!r}, not {want.printed!r}"
    return checked_difference(got.value, want.value)


def reconcile(source: str, ours: Interpreter, theirs: Interpreter) -> list[str]:
    """Compares the variables, and gives NumPy's value to each that differs.

    The statements that follow are thereby judged on their own.
    """
    problems = []
    named = set(re.findall(r"\w+", source))
    for name, want in theirs.names.items():
        large = isinstance(want, numpy.ndarray) and want.size > SMALL_SIZE
        if name.startswith("__") or want is theirs.names or (large and name not in named):
            continue
        if name not in ours.names:
            problem: str | None = "is not set"
        else:
            problem = checked_difference(ours.names[name], want)
        if problem:
            problems.append(f"{name}: {problem}")
            if type(want) is numpy.ndarray and want.dtype.kind in "biufc" and want.dtype.isnative:
                want = ndwire.numpy.array(want)
            ours.names[name] = want
    return problems


def run_examples(docstring: str) -> Iterator[tuple[str, str | None]]:
    """Yields each statement's first line, and how the libraries differ on it, if they do.

    A statement that fails on NumPy is left out, unless the docstring shows it failing.
    """
    with tempfile.TemporaryDirectory() as folder, ndwire.strict():
        theirs = Interpreter(numpy, Path(folder, "numpy"))
        ours = Interpreter(ndwire.numpy, Path(folder, "ndwire"))
        for example in doctest.DocTestParser().get_examples(docstring):
            source = example.source
            for pattern, replacement in REPEATABLE.items():
                source = re.sub(pattern, replacement, source)
            want, got = theirs.run(source), ours.run(source)
            problems = reconcile(source, ours, theirs)
            if not want.error or "Error" in example.want:
                statement = example.source.splitlines()[0].split("  #")[0].strip()
                yield statement, outcome_difference(got, want) or next(iter(problems), None)
