"""Work on resident arrays, beside the same in the client's own process."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import formulas
import ndwire
import ndwire.array_api as xp
from ndwire.wire.tensors import Array
from serving import started
from timing import Row, Target, duel, floats, race

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TORCH = torch.from_numpy


def computed(arrays: Sequence[ndwire.RemoteArray]) -> Sequence[ndwire.RemoteArray]:
    return [array.wait() for array in arrays]


def each(check: Callable[..., object], **options: float) -> Callable[[Any, Any], None]:
    def check_all(got: Sequence[Any], want: Sequence[Any]) -> None:
        for ours, theirs in zip(got, want, strict=True):
            check(ours.numpy(), np.asarray(theirs), **options)

    return check_all


def _ranks(
    client: ndwire.Client, work: str, stacks: list[Array], target: float | None
) -> list[Row]:
    held, tensors = list(map(client.put, stacks)), list(map(_TORCH, stacks))
    return race(
        {work: (lambda: computed([ndwire.op("matrix_rank", x) for x in held]), Target(target))},
        {
            "NumPy": lambda: list(map(np.linalg.matrix_rank, stacks)),
            "PyTorch": lambda: list(map(torch.linalg.matrix_rank, tensors)),
        },
        each(assert_array_equal),
        rounds=9,
    )


def ranks() -> Iterator[Row]:
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors")).values()
    matrices = [tensor for tensor in tensors if tensor.ndim == 2 and tensor.dtype.kind == "f"]
    small = floats(20_000, 8, 8, seed=1)
    deficient = small.copy()
    deficient[::10, -1] = deficient[::10, 0]
    with started() as (client, _):
        work = f"`matrix_rank` of all-MiniLM-L6-v2's {len(matrices)} matrices"
        yield from _ranks(client, work, matrices, 2.5)
        work = "`matrix_rank` of 20,000 8×8 float32 matrices"
        yield from _ranks(client, work, [small], 2)
        yield from _ranks(client, f"{work}, a tenth deficient", [deficient], None)


def _spectral_norm(client: ndwire.Client) -> list[Row]:
    arrays = floats(4096, 4096), floats(4096, seed=1)
    held = list(map(client.put, arrays))

    def ours() -> Any:
        results = ndwire.op("spectral_norm", *held, power_iters=formulas.POWER_ITERS)
        # One kernel computes all four.
        results.out.wait()
        return results

    return race(
        {"`spectral_norm`, 4096×4096 float32, 5 iterations": (ours, Target(1.5))},
        {
            "NumPy": partial(formulas.spectral_norm, np, *arrays),
            "PyTorch": partial(formulas.spectral_norm, torch, *map(_TORCH, arrays)),
        },
        each(assert_allclose, rtol=1e-4, atol=1e-6),
        rounds=21,
    )


def _matmul(client: ndwire.Client) -> list[Row]:
    a, b = floats(2, 2048, 2048)
    x, y = client.put(a), client.put(b)
    return race(
        {"`matmul`, 2048×2048 float32": (lambda: computed([x @ y]), Target(0.95, ["NumPy"]))},
        {"NumPy": lambda: [a @ b], "PyTorch": lambda: [_TORCH(a) @ _TORCH(b)]},
        each(assert_allclose, atol=1e-2),
        rounds=41,
    )


def _gradient(client: ndwire.Client) -> list[Row]:
    arrays = floats(4096, 8, 256), floats(256, 256, seed=1), floats(4096, 8, 256, seed=2)
    x, y, g = map(client.put, arrays)
    gradient = ndwire.grad(lambda x, y: ((x @ y) * g).sum(), argnums=(0, 1))
    leaves = [_TORCH(array).requires_grad_() for array in arrays[:2]]
    product = leaves[0] @ leaves[1]
    work = "Gradient of `[4096,8,256] @ [256,256]`"
    return race(
        {work: (lambda: computed(gradient(x, y)), Target(1.5, ["NumPy"]))},
        {
            "NumPy": partial(formulas.matmul_gradient, *arrays),
            "NumPy with the batch folded": partial(formulas.folded_gradient, *arrays),
            "PyTorch": partial(torch.autograd.grad, product, leaves, _TORCH(arrays[2]), True),
        },
        each(assert_allclose, rtol=1e-3, atol=1e-2),
        rounds=9,
    )


def _elementwise(client: ndwire.Client) -> list[Row]:
    arrays = floats(2, 16 << 20)
    held = list(map(client.put, arrays))
    work = "Seven elementwise ops over 16M floats"
    return race(
        {work: (lambda: computed([formulas.seven_ops(xp, *held)]), Target(4, ["NumPy"]))},
        {
            "NumPy": lambda: [formulas.seven_ops(np, *arrays)],
            "PyTorch": lambda: [formulas.seven_ops(torch, *_TORCH(arrays))],
        },
        each(assert_allclose, rtol=1e-5, atol=1e-5),
        rounds=15,
    )


def kernels() -> Iterator[Row]:
    with started() as (client, _):
        for benchmark in (_spectral_norm, _matmul, _gradient, _elementwise):
            yield from benchmark(client)


def local_data() -> Iterator[Row]:
    """The wire is included here, and NumPy has none."""
    with started() as (client, _):
        halves, large, small = floats(2, 512, 512).astype(np.float16), floats(16 << 20), floats(16)
        for work, op, inputs, repeat in (
            ("`matmul` of local 512×512 float16 arrays", "matmul", halves, 1),
            ("`matmul` of local 2048×2048 float32 arrays", "matmul", floats(2, 2048, 2048), 1),
            ("Negating 64 MiB of local data", "negative", [large], 1),
            ("Negating 16 local floats", "negative", [small], 100),
        ):
            yield duel(
                work,
                partial(client.call, op, *inputs),
                partial(getattr(np, op), *inputs),
                "NumPy",
                partial(assert_allclose, rtol=2e-3, atol=1e-2),
                rounds=9,
                repeat=repeat,
                target=None,
            )
