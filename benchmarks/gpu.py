"""The GPU benchmark: resident work through the server beside CuPy and PyTorch, and placement."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose

import formulas
import ndwire
import ndwire.array_api as remote
from ndwire.wire.tensors import Array
from serving import started
from timing import HEADING, Row, Target, floats, line, race

# Work that only moves memory is over in a round trip's time unless it is very large.
_SIDE, _LARGE_SIDE, _LARGE_GPU_BYTES = 8192, 16384, 60 << 30
_LEVEL, _FUSED = Target(0.95, ["CuPy"]), Target(3, ["CuPy"])


class Case(NamedTuple):
    work: str
    inputs: tuple[Array, ...]
    ours: Callable[..., Any]
    direct: Callable[..., Any]
    """It is first given CuPy or PyTorch."""
    is_fusible: bool = False
    target: Target = _LEVEL
    tolerance: float = 1e-4
    """As a share of the largest result."""


def _cases(side: int) -> Iterator[Case]:
    a, b, u = floats(side, side), floats(side, side, seed=1), floats(side, seed=2)
    size = f"{side}×{side} float32"
    yield Case(f"`matmul`, {size}", (a, b), remote.matmul, lambda xp, x, y: x @ y)
    # Alone, these two are views, which launch nothing.
    yield Case(
        f"`reshape` of a transposed {size}",
        (a,),
        lambda x: ndwire.op("reshape", x.T, shape=[-1]),
        lambda xp, x: x.T.reshape(-1),
    )
    yield Case(
        f"`expand_as` to {size}, then added",
        (u, a),
        lambda x, y: ndwire.op("expand_as", x, y) + y,
        lambda xp, x, y: xp.broadcast_to(x, y.shape) + y,
    )
    yield Case(
        f"`matrix_rank`, {side}×1024 float32",
        (a[:, :1024].copy(),),
        partial(ndwire.op, "matrix_rank"),
        lambda xp, x: xp.linalg.matrix_rank(x),
    )
    yield Case(
        f"`spectral_norm`, {size}, {formulas.POWER_ITERS} iterations",
        (a, u),
        lambda *inputs: ndwire.op("spectral_norm", *inputs, power_iters=formulas.POWER_ITERS).out,
        lambda *inputs: formulas.spectral_norm(*inputs)[0],
    )
    work = f"Seven elementwise ops, {size}"
    yield Case(work, (a, b), partial(formulas.seven_ops, remote), formulas.seven_ops, True, _FUSED)
    yield Case(
        f"A five-point stencil, {size}",
        (a, b),
        formulas.stencil,
        lambda xp, *inputs: formulas.stencil(*inputs),
        target=_FUSED,
    )
    yield Case(
        f"`matmul`, {_SIDE}×{_SIDE} bfloat16",
        tuple(x[:_SIDE, :_SIDE].astype(ml_dtypes.bfloat16) for x in (a, b)),
        remote.matmul,
        lambda xp, x, y: x @ y,
        target=Target(0.9, ["PyTorch"]),
        tolerance=1e-2,
    )
    for count, rows in ((300, 40), (20_000, 40), (1000, 200)):
        yield Case(
            f"`solve`, {count:,}×{rows}×{rows} float64",
            (floats(count, rows, rows) + rows * np.eye(rows), floats(count, rows, 1).astype(float)),
            remote.linalg.solve,
            lambda xp, x, y: xp.linalg.solve(x, y),
            target=Target(0.9, ["CuPy"]),
        )


def _on_host(x: Any) -> Any:
    if hasattr(x, "cpu"):
        x = x.float().cpu()
    return np.asarray(x.get() if hasattr(x, "get") else x).astype(np.float32, copy=False)


def _tensor(torch: Any, x: Array) -> Any:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).cuda()
    return torch.from_numpy(x).cuda()


def _close(got: Any, want: Any, tolerance: float = 1e-4) -> None:
    wanted = _on_host(want)
    assert_allclose(_on_host(got), wanted, atol=tolerance * np.abs(wanted).max())


def _completed(client: ndwire.Client) -> Array:
    return np.array([worker.completed for worker in client.info().workers])


def _resident(client: ndwire.Client, case: Case, cupy: Any, torch: Any) -> list[Row]:
    def timed(f: Callable[..., Any], inputs: list[Any], synchronize: Callable[[], None]) -> Any:
        result = f(*inputs)
        synchronize()
        return result

    peers, wait = {}, cupy.cuda.Device().synchronize
    if "CuPy" in case.target.peers:
        arrays = list(map(cupy.asarray, case.inputs))
        peers["CuPy"] = partial(timed, partial(case.direct, cupy), arrays, wait)
    elif not torch:
        return [Row(case.work, "not run", "It needs PyTorch with CUDA", "", "", None)]
    if case.is_fusible:
        kernel = cupy.fuse(lambda *inputs: case.direct(cupy, *inputs))
        peers["`cupy.fuse`"] = partial(timed, kernel, arrays, wait)
    if torch:
        tensors = [_tensor(torch, x) for x in case.inputs]
        peers["PyTorch"] = partial(
            timed, partial(case.direct, torch), tensors, torch.cuda.synchronize
        )
    held = [client.put(x, device="cuda:0") for x in case.inputs]
    ours = {case.work: (lambda: case.ours(*held).wait(), case.target)}
    before = _completed(client)
    rows = race(ours, peers, partial(_close, tolerance=case.tolerance), rounds=15, repeat=3)
    on_cpu, on_gpu = _completed(client) - before
    # Placement may give the CPU a few runs as trials, which leave the median to the GPU.
    assert 4 * on_cpu < on_gpu, f"{on_cpu} of {on_cpu + on_gpu} runs were on the CPU"
    return rows


def _placements(client: ndwire.Client) -> dict[str, Callable[[], list[Row]]]:
    measurements: dict[str, Callable[[], list[Row]]] = {}
    for op, count in (("matmul", 2), ("tanh", 1), ("matrix_rank", 1)):
        for side in (16, 128, 512, 2048):
            call = partial(client.call, op, *floats(count, side, side))
            work = f"Placement of `{op}`, local {side}×{side} float32"
            pinned = {f"on {name}": partial(call, device=name) for name in ("cpu", "cuda:0")}
            ours = {work: (call, Target(1 / 1.2))}
            measurements[work] = partial(race, ours, pinned, _close, rounds=7, repeat=5)
    client.tensors.put("weight", floats(4096, 4096))
    call = partial(client.call, "matmul", floats(256, 4096), client.tensors.get("weight"))
    work = "Placement of `matmul`, local 256×4096 by a named 4096×4096"
    pinned = {f"on {name}": partial(call, device=name) for name in ("cpu", "cuda:0")}
    ours = {work: (call, Target(1 / 1.2))}
    return measurements | {work: partial(race, ours, pinned, _close, rounds=7, repeat=5)}


def _report(work: str, measure: Callable[[], list[Row]]) -> bool:
    """Prints a measurement's rows, or its failure. Returns whether it succeeded."""
    try:
        print(*map(line, measure()), sep="\n", flush=True)
    except Exception:
        print(f"{work} failed:\n{traceback.format_exc()}", flush=True)
        return False
    return True


def _torch_with_cuda() -> Any:
    torch = find_spec("torch") and import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["resident", "placement"])
    only = parser.parse_args().only
    try:
        cupy = import_module("cupy")
        gpu = cupy.cuda.runtime.getDeviceProperties(0)
    except (ImportError, RuntimeError) as cause:
        sys.exit(f"There is no GPU that CuPy can use, so nothing was measured ({cause}).")
    torch = _torch_with_cuda()
    peer = f"PyTorch {torch.__version__}" if torch else "no PyTorch with CUDA"
    machine = f"{gpu['name'].decode()}, {os.cpu_count()} cores, CuPy {cupy.__version__}, {peer}"
    print(f"{machine}\n\n{HEADING}", flush=True)
    side = _LARGE_SIDE if gpu["totalGlobalMem"] >= _LARGE_GPU_BYTES else _SIDE
    with started("--devices=cpu,cuda:0") as (client, _):
        measurements: dict[str, Callable[[], list[Row]]] = {}
        if only != "placement":
            measurements |= {
                c.work: partial(_resident, client, c, cupy, torch) for c in _cases(side)
            }
        if only != "resident":
            measurements |= _placements(client)
        failed = [work for work, measure in measurements.items() if not _report(work, measure)]
    sys.exit(f"{len(failed)} of {len(measurements)} measurements failed" if failed else 0)


if __name__ == "__main__":
    main()
