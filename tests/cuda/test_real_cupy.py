"""What the real CuPy and NVIDIA's compiler can confirm without a GPU. `make test-cuda` runs it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ndwire_server.compiler.loops.cuda.printer import NAME as FUSED
from support.servers import ROOT, SCRIPTS, fake_gpus

pytestmark = [pytest.mark.nvrtc, pytest.mark.timeout(600)]

ARCHITECTURES = ["80", "90"]
# CUDA's own functions, which are built from fused products and sums.
MATHS = re.compile(r"(exp|log|sin|cos|tan|erf|pow|cbrt|hypot|fmod|float_(rem|quo))\w*\(")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
# The fake's own workings, which its modules share with each other.
WORKINGS = {
    *("current", "told_to", "launch", "require_pinned", "note", "cost_of", "signature_of"),
    *("copy_later", "run_until", "done_count", "hold", "spend_on", "check_library_memory"),
}


def with_real_cupy(script, *arguments, text=""):
    line = [ROOT / ".venv-nvrtc/bin/python", SCRIPTS / script, *arguments]
    # A cached kernel would not be compiled.
    env = os.environ | {"CUPY_CACHE_IN_MEMORY": "1", "CUDA_CACHE_DISABLE": "1"}
    return subprocess.check_output(line, input=text, text=True, env=env)


def compile_all(files, architectures=ARCHITECTURES):
    output = with_real_cupy("real_cupy_compile.py", ",".join(architectures), *files)
    return [json.loads(line) for line in output.splitlines()]


def hand_written_kernels():
    """Their names, each of which is a string given to `Kernel` or to `map_elements`."""
    files = (ROOT / "server/ndwire_server/backends/cuda").glob("*.py")
    pattern = r'(?:Kernel\(|map_elements\(\s*xp,)\s*"(\w+)"'
    return {name for file in files for name in re.findall(pattern, file.read_text())}


def differences(fake, real):
    """Yields each way of calling the fake's function that CuPy's would refuse or misread."""
    kinds = {kind for _, kind, _ in real}
    positions = [name for name, kind, _ in real if kind in POSITIONAL]
    keywords = [name for name, kind, _ in real if kind in NAMED]
    given = set()
    for index, (name, kind, required) in enumerate(fake):
        if kind.startswith("VAR_") and kind not in kinds:
            yield f"it passes on any {name}"
        if kind in NAMED and name != "self" and name not in keywords and "VAR_KEYWORD" not in kinds:
            yield f"CuPy has no keyword {name}"
        if kind in POSITIONAL and index >= len(positions) and "VAR_POSITIONAL" not in kinds:
            yield f"CuPy takes no {name} by position"
        elif kind in POSITIONAL and name in positions and positions.index(name) != index:
            yield f"CuPy takes {name} in another position"
        if required:
            given |= set(positions[index : index + 1] if kind in POSITIONAL else [name])
    for name, kind, required in real:
        if required and not kind.startswith("VAR_") and name not in given:
            yield f"CuPy needs {name}"


@pytest.fixture(scope="module")
def fake_names(tmp_path_factory):
    line = [sys.executable, SCRIPTS / "fake_cupy_names.py"]
    env = os.environ | fake_gpus(tmp_path_factory.mktemp("names"))
    names = json.loads(subprocess.check_output(line, env=env))
    return {name: each for name, each in names.items() if WORKINGS.isdisjoint(name.split("."))}


@pytest.fixture(scope="module")
def real_names(fake_names):
    asked = json.dumps([*fake_names, "cupy.not_a_name"])
    return json.loads(with_real_cupy("real_cupy_names.py", text=asked))


def test_cupy_has_each_name_of_the_fake(fake_names, real_names):
    assert {"cupy.add.at", "cupy.cuda.Event.record", "cupyx.scipy.special.erf"} <= set(fake_names)
    assert set(real_names) == set(fake_names)


def test_cupy_takes_each_argument_that_the_fake_takes(fake_names, real_names):
    found = {}
    for name, fake in fake_names.items():
        # Python itself chooses the arguments of an operator.
        if fake and name in real_names and not name.endswith("__"):
            real = real_names[name]
            found[name] = ["CuPy does not say"] if real is None else list(differences(fake, real))
    assert "cupy.ndarray.sum" in found
    assert {name: each for name, each in found.items() if each} == {}


def test_a_keyword_that_only_numpy_has_would_be_noticed(fake_names, real_names):
    for name in ("cupy.add", "cupy.ndarray.sum", "cupy.cumsum"):
        wider = [*fake_names[name], ("where", "KEYWORD_ONLY", False)]
        assert list(differences(wider, real_names[name])) == ["CuPy has no keyword where"]


def test_source_that_only_the_host_compiles_would_be_noticed(tmp_path):
    code = 'extern "C" __global__ void k(float* x) { *x = __builtin_ia32_rdtsc(); }'
    for through in ("RawModule", "compile_using_nvrtc"):
        source = {"code": code, "options": [], "names": [], "through": through}
        (tmp_path / through).write_text(json.dumps(source))
    errors = [each["error"] for each in compile_all(tmp_path.iterdir())]
    assert ["is undefined" in error for error in errors] == [True] * 4, errors


@pytest.fixture(scope="module")
def compiled():
    files = sorted(Path(os.environ["FAKE_CUPY_SOURCES"]).glob("*.json"))
    assert files, "the tests gave the fake CuPy no source"
    # Generated loops are hundreds and much alike, so the architectures share them out.
    loops = [each for each in files if f" {FUSED}(" in each.read_text()]
    others, count = sorted({*files} - {*loops}), len(ARCHITECTURES)
    results = compile_all(others)
    for index, architecture in enumerate(ARCHITECTURES):
        results += compile_all(loops[index::count], [architecture])
    assert len(results) == len(loops) + len(others) * count
    return [each | json.loads(Path(each["file"]).read_text()) for each in results]


def test_each_source_compiles(compiled):
    assert not "\n".join(f"{each['file']}: {each['error']}" for each in compiled if each["error"])


def test_each_kernel_can_be_found_by_its_name(compiled):
    for each in compiled:
        assert each["names"] or ".entry _Z" not in each["ptx"], f'{each["file"]} lacks extern "C"'


def test_no_kernel_was_left_out(compiled):
    seen = {name for each in compiled for name in re.findall(r"\.entry (\w+)", each["ptx"])}
    assert "widen" in hand_written_kernels()
    assert {*hand_written_kernels(), FUSED} - seen == set()


def test_fused_loops_round_each_product_and_each_sum(compiled):
    """An instruction that names no rounding may be joined with another by the assembler."""
    plain = [
        each
        for each in compiled
        if f".entry {FUSED}(" in each["ptx"]
        and not MATHS.search(each["code"].split("__global__")[1])
    ]
    assert any(re.search(r"mul\.rn\S*\.f32.*add\.rn\S*\.f32", each["ptx"], re.S) for each in plain)
    for each in plain:
        loose = r"\bfma\.\S+|\b(?:add|sub|mul)(?:\.ftz)?\.f(?:32|64)|\S+\.(?:approx|full)\S*"
        assert not re.findall(loose, each["ptx"]), each["file"]
