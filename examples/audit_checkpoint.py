"""Prints the rank and spectral norm of each weight matrix in a checkpoint, computed by a server.

    python examples/audit_checkpoint.py sentence-transformers/all-MiniLM-L6-v2
    python examples/audit_checkpoint.py model.safetensors --rtol 0.004 --address 127.0.0.1:50051

A model name needs `pip install huggingface-hub`. The exit status is 1 if a matrix could not be
audited.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import ndwire
from ndwire._formats.diagnosis import FORMATS, UNSUPPORTED
from ndwire._formats.entry import Entry

# The `ndwire` command's own reader. It is not public API, so use safetensors in your own programs.
from ndwire.cli.checkpoints import find_files
from ndwire.cli.inputs import read_entry

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# The norm has settled once twice as many iterations move it by less than this.
SETTLED = 2e-6
# A top value that barely stands out turns u long before it lifts the norm, so u must be still too.
# Values within 0.1% of each other may turn it for ever, so that rule ends after a time.
STILL, STILL_UNTIL = 1e-3, 4096
FIRST_ITERATIONS, MOST_ITERATIONS = 128, 32768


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


def list_matrices(source: str) -> list[Entry]:
    """The 2-D float tensors of a file, a shard index, a folder or a model, in natural order."""
    path = Path(source)
    is_file_name = path.suffix.lower() in (*FORMATS, *UNSUPPORTED)
    if not path.exists() and not is_file_name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        path = download(source)
    if (path / SINGLE).exists() and not (path / INDEX).exists():
        path /= SINGLE
    tensors = [entry for file in find_files(path) for entry in file.tensors()]
    # One whose dtype cannot be read gets a row that says so.
    matrices = [
        t for t in tensors if len(t.shape or ()) == 2 and (t.dtype is None or t.dtype.kind in "fV")
    ]
    if not matrices:
        raise ValueError("it holds no 2-D float tensors")
    if skipped := sum(len(t.shape or ()) >= 2 for t in tensors) - len(matrices):
        print(f"Tensors left out, for more than 2 axes or no floats: {skipped}", file=sys.stderr)
    return sorted(matrices, key=lambda m: re.sub(r"\d+", lambda n: n[0].zfill(9), label(m)))


def label(matrix: Entry) -> str:
    name = matrix.path.name if matrix.name is None else matrix.name
    return name if name.isprintable() else repr(name)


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


def audit(client: ndwire.Client, matrices: list[Entry], rtol: float | None) -> int:
    """Prints a row for each matrix, and returns how many could not be audited."""
    names = list(map(label, matrices))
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
                weight = read_entry(matrix)
                result = f"{int(client.call('matrix_rank', weight, rtol=rtol)):>6}  "
                result += f"{settled_norm(client, weight):>13.6g}"
            except (ValueError, ndwire.ResourceExhausted) as cause:
                failures += 1
                result += f"failed: {cause}"
            shape = "x".join(map(str, matrix.shape or ()))
            print(f"{name:<{width}}  {shape:>12}  {result}", flush=True)
    if rtol is None and any(m.dtype is not None and m.dtype.itemsize == 2 for m in matrices):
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
        matrices = list_matrices(options.checkpoint)
    except ndwire.Error as cause:
        sys.exit(str(cause))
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
