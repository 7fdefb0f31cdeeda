"""Runs CUDA C++ on the host: g++ compiles it behind `_include/host.h`, which plays the threads.

It shows that a kernel's indices and arithmetic are right. It cannot show a race, inline PTX, the
last bits of CUDA's maths functions, or the flushing of subnormals. With FAKE_CUPY_SOURCES, each
source is also written to that folder, so that the real NVRTC can be given it.
"""

import ctypes
import hashlib
import json
import math
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import cupy
from cupy import cuda
from cupy._counts import note

_INCLUDE = Path(__file__).with_name("_include")
_CACHE = Path(__file__).parents[4] / ".kernel_cache"
_COMPILE = ["g++", "-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
_COMPILE += ["-fno-exceptions", "-fno-rtti", "-shared", "-fPIC", "-pipe", "-nodefaultlibs"]
_SHIM = "".join([*_COMPILE, *(path.read_text() for path in sorted(_INCLUDE.glob("*.h")))])

_GRID, _BLOCK, _THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_PARAMETER_BYTES, _SHARED_BYTES = 4096, 48 << 10


class CompileException(Exception):
    pass


class CUDADriverError(RuntimeError):
    pass


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _record(code, options, names, through):
    if folder := os.environ.get("FAKE_CUPY_SOURCES"):
        text = json.dumps({"code": code, "options": options, "names": names, "through": through})
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write(text)
        Path(file.name).replace(Path(folder, f"{_digest(text)}.json"))


@cache
def _build(code, name, options):
    code = re.sub(
        r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w\s]+?)\s+(\w+)\[\];",
        r"\1* \2 = (\1*)host::dynamic_shared;",
        code,
    )
    waits = bool(re.search(r"__sync|_sync\b", code))
    source = f'#define HOST_FIBERS {waits:d}\n#include "host.h"\n#line 1\n{code}\n'
    source += f"HOST_EXPORT({name})\n"
    macros = [option for option in options if option.startswith("-D")]
    library = _CACHE / f"{_digest(f'{_SHIM}{macros}{source}')}.so"
    if not library.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            built = Path(folder, "kernel.so")
            line = [*_COMPILE, *macros, f"-I{_INCLUDE}", "-xc++", "-", "-o", built, "-lm", "-lgcc"]
            done = subprocess.run(line, input=source, capture_output=True, text=True)
            if done.returncode:
                raise CompileException(done.stderr)
            built.replace(library)
    # It keeps the GIL, since the header's state is global.
    return ctypes.PyDLL(str(library))


def _argument(value):
    if value is None:
        return bytes(8)
    if isinstance(value, cupy.ndarray):
        return np.uint64(cupy._unwrap(value, []).ctypes.data).tobytes()
    if isinstance(value, cuda.MemoryPointer):
        return np.uint64(value.ptr).tobytes()
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"Unsupported type {type(value)}")
    if np.size(value) != 1:
        raise TypeError("Only numpy.ndarrays of size one can be passed by value")
    return np.asarray(value).tobytes()


def _dimensions(sizes, limits):
    if not isinstance(sizes, tuple):
        raise TypeError(f"expected tuple, got {type(sizes).__name__}")
    sizes = [max(1, size) for size in (*sizes, 1, 1)[:3]]
    if any(size > limit for size, limit in zip(sizes, limits, strict=True)):
        raise CUDADriverError("CUDA_ERROR_INVALID_VALUE: invalid argument")
    return (ctypes.c_uint * 3)(*sizes)


class Function:
    def __init__(self, module, funcname):
        self._name = funcname
        self._library = _build(module._code, funcname, module._options)
        sizes = (ctypes.c_int * _PARAMETER_BYTES)()
        self._sizes = sizes[: self._library.host_parameters(sizes)]
        if sum(self._sizes) > _PARAMETER_BYTES:
            raise CompileException("Formal parameter space overflowed")

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        grid, block = _dimensions(grid, _GRID), _dimensions(block, _BLOCK)
        if math.prod(block) > _THREADS or shared_mem > _SHARED_BYTES:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        values = [_argument(each) for each in args]
        sizes = [len(each) for each in values]
        # CUDA would read whatever lay there.
        assert sizes == self._sizes, f"{self._name} takes {self._sizes} bytes, and got {sizes}"
        assert stream in (None, cuda.current.stream), "the fake launches on the current stream"
        cuda.launch()
        note("launches", self._name)
        stuck = self._library.host_launch(grid, block, (ctypes.c_char_p * len(values))(*values))
        assert not stuck, f"some threads of {self._name} wait for others that never come"


class Module:
    """What `cupy.cuda.compiler.compile_using_nvrtc` made, once it is loaded."""

    def load(self, cubin):
        self._code, options = json.loads(cubin)
        self._options = tuple(options)

    def get_function(self, name):
        return Function(self, name)


def _compile(code, options, names, through):
    if not isinstance(options, tuple):
        raise TypeError(f"expected tuple, got {type(options).__name__}")
    assert through != "RawModule" or not any("ftz=false" in each for each in options), (
        "RawKernel and RawModule append -ftz=true, which wins, even over __fadd_rn and casts. To "
        "keep subnormals, give cuda.Module().load() what cuda.compiler.compile_using_nvrtc makes."
    )
    _record(code, options, list(names or ()), through)
    if cuda.told_to("fusion"):
        raise CompileException("the kernel did not compile")
    return json.dumps([code, options]).encode()


def compile_using_nvrtc(source, options=(), arch=None, filename="kern.cu"):
    return _compile(source, options, None, "compile_using_nvrtc"), None


class RawModule:
    def __init__(self, *, code=None, options=(), backend="nvrtc", name_expressions=None):
        self._source = code, options, name_expressions
        self._module = None

    def compile(self):
        if not self._module:
            module = Module()
            module.load(_compile(*self._source, "RawModule"))
            self._module = module

    def get_function(self, name):
        self.compile()
        kernel = RawKernel(self._source[0], name, self._source[1])
        kernel._function = self._module.get_function(name)
        return kernel


class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc"):
        self.code, self.name, self.options = code, name, options
        self._function = None

    def compile(self):
        if not self._function:
            module = RawModule(code=self.code, options=self.options)
            self._function = module.get_function(self.name)._function

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        self.compile()
        self._function(grid, block, args, shared_mem, stream)
