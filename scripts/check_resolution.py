"""Has uv resolve each documented combination of extras and groups, without installing anything.

uv does not read pip's settings, so a wheel that only this machine has cannot hide a conflict.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LINUX = "x86_64-manylinux_2_28"


class Install(NamedTuple):
    what: str
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    platforms: tuple[str, ...] = (LINUX,)
    is_pinned: bool = True
    has_ndwire: bool = True


_EVERYWHERE = (LINUX, "aarch64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc")
INSTALLS = [
    Install("pip install .", platforms=_EVERYWHERE, is_pinned=False),
    Install("pip install '.[cluster]'", ("cluster",), platforms=_EVERYWHERE, is_pinned=False),
    Install("pip install '.[jit]'", ("jit",), platforms=_EVERYWHERE, is_pinned=False),
    Install(
        "pip install '.[jit,onnx,storage,tracing]'",
        ("jit", "onnx", "storage", "tracing"),
        platforms=_EVERYWHERE,
        is_pinned=False,
    ),
    Install("pip install '.[cuda12]'", ("cuda12",), is_pinned=False),
    Install("pip install '.[cuda13]'", ("cuda13",), is_pinned=False),
    Install(
        "make test", ("jit", "onnx", "storage", "tracing"), groups=("test",), platforms=_EVERYWHERE
    ),
    Install(
        "make test-all, test-system, test-conformance, lint and bench, in one environment",
        ("jit", "onnx", "storage", "tracing"),
        groups=("test", "torch", "system", "conformance", "lint", "bench"),
    ),
    Install("make check-gpu", ("cuda12",), ("op-tests",)),
    Install("make check-gpu CUDA=cuda13", ("cuda13",), ("op-tests", "torch")),
    Install("make test-cuda", groups=("nvrtc",)),
    Install("make test-clients", groups=("clients",), is_pinned=False, has_ndwire=False),
    Install("make protos", groups=("protos",), is_pinned=False),
    Install("the CPU image", ("cluster", "jit", "onnx", "storage", "tracing")),
    Install("the CUDA image", ("cluster", "jit", "onnx", "storage", "tracing", "cuda12")),
]


def resolves(install: Install, platform: str, python: str) -> bool:
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-build"]
    # Otherwise it would try to download the Python that it resolves for.
    command += [f"--python={sys.executable}", "--no-python-downloads"]
    command += ["pyproject.toml"] * install.has_ndwire
    command += [f"--python-platform={platform}", f"--python-version={python}"]
    command += [f"--extra={name}" for name in install.extras]
    command += [f"--group={name}" for name in install.groups]
    command += ["--constraints=constraints.txt"] * install.is_pinned
    # ONNX Runtime, which the tests compare with, has no wheel for an older macOS.
    env = os.environ | ({"MACOSX_DEPLOYMENT_TARGET": "14.0"} if "test" in install.groups else {})
    if failed := subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL).returncode:
        print(f"does not resolve: {install.what}, on {platform} with Python {python}")
    return not failed


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    defined = {*project["project"]["optional-dependencies"], *project["dependency-groups"]}
    if unchecked := defined - {name for each in INSTALLS for name in each.extras + each.groups}:
        sys.exit(f"add {', '.join(sorted(unchecked))} to INSTALLS in {__file__}")
    # The pins differ between these two.
    verdicts = [
        resolves(install, platform, python)
        for install in INSTALLS
        for platform in install.platforms
        for python in ("3.11", "3.13")
    ]
    print(f"{sum(verdicts)} of {len(verdicts)} installs resolve")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
