"""Writes the pages that come from the code, into the folder that is named."""

import sys
from pathlib import Path

from api_reference import api_reference
from ndwire.errors import REASONS
from ndwire.ops import CATALOGUE, FAMILIES
from ndwire.ops.reference import reference
from numpy_coverage import coverage_page

NOTICE = "<!-- Written by `make docs` from {}. Edit that, not this. -->\n\n"

OPS_INTRO = """\
# Ops

`ndwire ops NAME` prints one entry of this page, and the `ListOps` RPC returns them all.

## Rules for every op

- A tensor is an immutable row-major value with 0 to 32 axes. 0-d and empty tensors are legal.
- The dtypes are bool, int8 to int64, uint8 to uint64, float16, bfloat16, float32, float64,
  complex64 and complex128.
- Mixed dtypes promote as in NumPy 2, and bfloat16 with float16 gives float32. A Python scalar is
  weak, so a float32 tensor times `2.0` is float32. A 0-d tensor is not.
- float16 and bfloat16 are multiplied, summed and factored in float32, and then rounded once.
- An unset attribute differs from zero, and from an empty list.
- Only float and complex inputs have gradients, which take their input's shape and dtype. Complex
  gradients follow PyTorch's convention. `g` is the cotangent of the first output.
- A function that is constant between jumps, such as `floor`, has the gradient 0.
- Where an op makes floats of integers and says no more, it gives NumPy's dtype: the smallest float
  that holds them.
- An input such as `x0, x1, ...` takes any number of tensors, by position or under those names.
- Each error listed is `INVALID_ARGUMENT`.

`matmul`, `reshape`, `expand_as`, `matrix_rank` and `spectral_norm` come from
PaddlePaddle's operator set, and their entries say where they differ
from its kernels of 2016 to 2021. The other ops follow the Python array API standard where it has
them, and NumPy where it is silent. [The array API](array-api.md) lists the differences.
"""

ERRORS_INTRO = """\
# Errors

A failure has a gRPC status code, a message that says what to change, and a stable reason. The
reason travels in `google.rpc.ErrorInfo` under the domain `ndwire`, and is `.reason` on the SDK's
exceptions. Match on reasons, as messages may be reworded. `.request_id` finds the failure in the
[server's log](operations.md#logs), and `.retry_after` is an overloaded server's hint, in seconds.

Every exception derives from `ndwire.Error`. `InvalidArgument` is also a `ValueError`, and
`SessionLost` is a `NotFound`. A failure of the network has no reason: it is `Unavailable` for a
server that cannot be reached, `DeadlineExceeded` for a timeout, or `Cancelled` for a closed client.

| Reason | Status | Exception | Meaning |
|---|---|---|---|
"""


def ops_page() -> str:
    rows = "".join(
        f"| {family} | {', '.join(f'[{op.name}](#{op.name})' for op in ops)} |\n"
        for family, ops in FAMILIES.items()
    )
    parts = [OPS_INTRO, f"| Family | Ops |\n|---|---|\n{rows}", *map(reference, CATALOGUE.values())]
    return NOTICE.format("client/ndwire/ops") + "\n".join(parts)


def errors_page() -> str:
    rows = "".join(
        f"| `{reason}` | `{kind.code}` | `{kind.__name__}` | {meaning} |\n"
        for reason, (kind, meaning) in REASONS.items()
    )
    return NOTICE.format("client/ndwire/errors.py") + ERRORS_INTRO + rows


def api_page() -> str:
    return NOTICE.format("the docstrings in client/ndwire") + api_reference()


def numpy_page() -> str:
    return NOTICE.format("client/ndwire/numpy") + coverage_page()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "ops.md").write_text(ops_page(), encoding="utf-8")
    (folder / "errors.md").write_text(errors_page(), encoding="utf-8")
    (folder / "api.md").write_text(api_page(), encoding="utf-8")
    (folder / "numpy-coverage.md").write_text(numpy_page(), encoding="utf-8")
