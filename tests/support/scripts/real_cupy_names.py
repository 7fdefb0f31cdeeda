"""Looks up a JSON list of names in the real CuPy, and prints the parameters of those that it has.

They are null if the name cannot be called, or if CuPy does not say what they are.
"""

import ctypes
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import cuda.pathfinder
import cupy
import cupy_backends


def stand_in_for_cublas():
    """Lets CuPy's bindings load without cuBLAS, which is half a gigabyte. Nothing calls it."""
    (bindings,) = Path(cupy_backends.__path__[0]).glob("cuda/libs/cublas.*.so")
    listed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", bindings], text=True)
    symbols = re.findall(r"(\w+)@(libcublas\S+)", listed)
    name = symbols[0][1]
    with tempfile.TemporaryDirectory() as folder:
        line = ["g++", "-shared", "-xc", "-", f"-Wl,-soname,{name},--default-symver", "-o", name]
        source = "".join(f"void {symbol}() {{}}\n" for symbol, _ in symbols)
        subprocess.run(line, input=source, text=True, cwd=folder, check=True)
        ctypes.CDLL(f"{folder}/{name}")
    load = cuda.pathfinder.load_nvidia_dynamic_lib
    cuda.pathfinder.load_nvidia_dynamic_lib = lambda lib: None if lib == "cublas" else load(lib)


def documented(value):
    """The parameters on a docstring's first line, where Cython puts them with their C types."""
    found = re.match(r"[\w.]+\((.*)\)( ->.*)?\n", (value.__doc__ or "") + "\n")
    if not found:
        return None
    parameters, kind = [], "POSITIONAL_OR_KEYWORD"
    for text in filter(None, re.sub(r"\\|\[[^]]*\]|\([^)]*\)", "", found[1]).split(", ")):
        name = re.split("[=:]", text)[0].split()[-1]
        if name == "/":
            parameters = [(each, "POSITIONAL_ONLY", required) for each, _, required in parameters]
        elif name.startswith("**"):
            parameters.append((name[2:], "VAR_KEYWORD", True))
        elif name.startswith("*"):
            parameters += [(name[1:], "VAR_POSITIONAL", True)] if name != "*" else []
            kind = "KEYWORD_ONLY"
        else:
            parameters.append((name, kind, "=" not in text))
    return parameters[1:] if hasattr(value, "__self__") and "(self" in found[0] else parameters


def parameters_of(value):
    if not callable(value):
        return None
    if isinstance(value, cupy.ufunc) and not documented(value):
        # Those of cupyx do not say, but all ufuncs are called through the same code.
        value = {1: cupy.negative, 2: cupy.add}[value.nin]
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return documented(value)
    return [(p.name, p.kind.name, p.default is p.empty) for p in parameters]


stand_in_for_cublas()
real = {}
for name in json.load(sys.stdin):
    try:
        real[name] = parameters_of(pkgutil.resolve_name(name))
    except (AttributeError, ImportError) as cause:
        print(f"{name}: {cause}", file=sys.stderr)
print(json.dumps(real))
