"""Compiles the sources that the fake CuPy recorded with the real CuPy, and prints what came of it.

Its arguments are the architectures, as in `80,90`, and the files. Only two things are replaced,
since they need a GPU: asking for its architecture, and loading the result.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from cupy._core import core
from cupy.cuda import compiler, function
from cupy_backends.cuda.libs import nvrtc


class Unloaded(function.Module):
    def load(self, cubin):
        pass


class Program(compiler._NVRTCProgram):
    def compile(self, *args, **options):
        compiled = super().compile(*args, **options)
        Program.ptx = nvrtc.getPTX(self.ptr).decode()
        return compiled


def build(code, options, names, through):
    if through == "RawModule":
        core.compile_with_cache(
            code, tuple(options), prepend_cupy_headers=False, name_expressions=tuple(names) or None
        )
    else:
        compiler.compile_using_nvrtc(code, tuple(options))
    return Program.ptx


compiler._NVRTCProgram = Program
compiler.function = SimpleNamespace(Module=Unloaded)
architectures, *files = sys.argv[1:]
for architecture in architectures.split(","):
    compiler._get_arch = lambda architecture=architecture: architecture
    compiler._get_arch_for_options_for_nvrtc = lambda arch=None, architecture=architecture: (
        f"-arch=sm_{architecture}",
        "cubin",
    )
    for file in files:
        result = {"file": file, "architecture": architecture, "ptx": "", "error": ""}
        try:
            result["ptx"] = build(**json.loads(Path(file).read_text()))
        except compiler.CompileException as cause:
            result["error"] = str(cause)
        print(json.dumps(result))
