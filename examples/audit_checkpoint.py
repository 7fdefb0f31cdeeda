"""Prints the rank and spectral norm of each weight matrix in a checkpoint, computed by a server.

    python examples/audit_checkpoint.py sentence-transformers/all-MiniLM-L6-v2
    python examples/audit_checkpoint.py model.safetensors --rtol 0.004 --address 127.0.0.1:50051

A model name needs `pip install huggingface-hub`. The exit status is 1 if a matrix could not be
audited.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from safetensors import SafetensorError, safe_open

# This also teaches NumPy bfloat16, which safetensors relies on.
import ndwire

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
READABLE = ("F16", "BF16", "F32", "F64")

# The norm has settled once twice as many iterations move it by less than this.
SETTLED = 2e-6
# A top value that barely stands out turns u long before it lifts the norm, so u must be still too.
# Values within 0.1% of each other may turn it for ever, so that rule ends after a time.
STILL, STILL_UNTIL = 1e-3, 4096
FIRST_ITERATIONS, MOST_ITERATIONS = 128, 32768


class Matrix(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: list[int]


def download(model: str) -> Path:
    """The folder of a Hugging Face model's safetensors files."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ValueError("no such file, and a model name needs huggingface-hub installed") from None
    try:
        return Path(snapshot_download(model, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as cause:
        why = str(cause).strip().partition("\n")[0]
        raise ValueError(f"no such file, and no such model could be fetched: {why}") from None


def shards(source: str) -> list[Path]:
    """The files behind a file, a shard index, a folder or a model name."""
    path = Path(source)
    is_file_name = path.suffix.lower() in (".safetensors", ".json")
    if not path.exists() and not is_file_name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        path = download(source)
    if path.is_dir():
        path = next((path / name for name in (INDEX, SINGLE) if (path / name).exists()), path)
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors")
        if not files:
            raise ValueError("it has no .safetensors files")
        return files
    if path.suffix.lower() != ".json":
        return [path]
    match json.loads(path.read_bytes()):
        case {"weight_map": dict(names)}:
            return [path.parent / str(name) for name in dict.fromkeys(names.values())]
    raise ValueError("it has no weight_map, so it is not the index of a sharded checkpoint")


def list_matrices(files: list[Path]) -> list[Matrix]:
    """The 2-D float tensors, in natural order. Only the files' headers are read."""
    matrices, skipped = [], 0
    for file in files:
        try:
            with safe_open(file, "numpy") as checkpoint:
                for name in list(checkpoint.keys()):
                    header = checkpoint.get_slice(name)
                    dtype, shape = header.get_dtype(), header.get_shape()
                    if len(shape) == 2 and dtype.startswith(("F", "BF")):
                        matrices.append(Matrix(file, name, dtype, shape))
                    else:
                        skipped += len(shape) >= 2
        except SafetensorError as cause:
            raise ValueError(f"{file.name} is damaged or is not safetensors: {cause}") from None
    if not matrices:
        raise ValueError("it holds no 2-D float tensors")
    if skipped:
        print(f"Tensors left out, for more than 2 axes or no floats: {skipped}", file=sys.stderr)
    return sorted(matrices, key=lambda m: re.sub(r"\d+", lambda n: n[0].zfill(9), m.name))


def read(matrix: Matrix) -> NDArray[Any]:
    if matrix.dtype not in READABLE:
        raise ValueError(f"{matrix.dtype} is not supported")
    with safe_open(matrix.file, "numpy") as checkpoint:
        weight: NDArray[Any] = checkpoint.get_tensor(matrix.name)
    return weight


def settled_norm(client: ndwire.Client, weight: NDArray[Any]) -> float:
    """Power iteration, in rounds that each go on from the last one's u."""
    if not weight.any():
        # spectral_norm divides by the norm, so it refuses a zero one.
        return 0.0
    u, norm, iterations = None, 0.0, FIRST_ITERATIONS
    while iterations <= MOST_ITERATIONS:
        result = client.call(
            "spectral_norm", weight, u, power_iters=iterations, eps=0, outputs=["u", "sigma"]
        )
        turning = u is None or np.linalg.norm(result.u - u) > STILL
        u, before, norm = result.u, norm, float(result.sigma)
        if abs(norm - before) <= SETTLED * norm and (not turning or iterations >= STILL_UNTIL):
            return norm
        iterations *= 2
    raise ValueError(f"the norm did not settle; it had reached {norm:.6g}")


def audit(client: ndwire.Client, matrices: list[Matrix], rtol: float | None) -> int:
    """Prints a row for each matrix, and returns how many could not be audited."""
    names = [m.name if m.name.isprintable() else repr(m.name) for m in matrices]
    width = max(map(len, ["matrix", *names]))
    print(f"{'matrix':<{width}}  {'shape':>12}  {'rank':>6}  {'spectral norm':>13}")
    failures = 0
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as progress:
        for name, matrix in zip(
            names, progress.track(matrices, description="Auditing"), strict=True
        ):
            result = ""
            try:
                weight = read(matrix)
                result = f"{int(client.call('matrix_rank', weight, rtol=rtol)):>6}  "
                result += f"{settled_norm(client, weight):>13.6g}"
            except (ValueError, ndwire.ResourceExhausted) as cause:
                failures += 1
                result += f"failed: {cause}"
            print(f"{name:<{width}}  {'x'.join(map(str, matrix.shape)):>12}  {result}", flush=True)
    if rtol is None and any(matrix.dtype in ("F16", "BF16") for matrix in matrices):
        console.print(
            "Half-precision rounding noise counts as rank. To see past it, pass --rtol 0.004 for "
            "bfloat16 or --rtol 0.0005 for float16.",
            highlight=False,
        )
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", help="a .safetensors file, shard index, folder or model name")
    parser.add_argument(
        "--rtol", type=float, help="count the singular values above this share of the largest"
    )
    parser.add_argument(
        "--address",
        default=os.environ.get("NDWIRE_ADDRESS"),
        help="a running server; by default NDWIRE_ADDRESS, or else a private one is started",
    )
    options = parser.parse_args()
    if options.rtol is not None and not options.rtol >= 0:
        parser.error(f"--rtol must be 0 or more, not {options.rtol}")
    try:
        matrices = list_matrices(shards(options.checkpoint))
    except (OSError, ValueError) as cause:
        sys.exit(f"cannot read {options.checkpoint!r}: {cause}")
    try:
        with ndwire.connect(options.address) if options.address else ndwire.local() as client:
            failures = audit(client, matrices, options.rtol)
    except ndwire.Error as cause:
        sys.exit(str(cause))
    if failures:
        sys.exit(f"{failures} of {len(matrices)} matrices could not be audited")


if __name__ == "__main__":
    main()
