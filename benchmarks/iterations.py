"""Loops of small work: in Python beside the first release, and on the server beside NumPy."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import ndwire
import ndwire.numpy
from peers import release
from serving import started
from timing import Elsewhere, Row, Target, duel, race

RELEASE = "b6d4631"
_ROOT = Path(__file__).resolve().parents[1]


def _changing_index(client: ndwire.Client) -> list[Row]:
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=_ROOT, capture_output=True, check=True
    )
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        paths = os.pathsep.join(str(Path(folder, side)) for side in ("client", "server"))
        with subprocess.Popen(
            [sys.executable, release.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": paths},
        ) as peer:

            def take_turn(repeat: int, pause: float) -> list[float]:
                assert peer.stdin
                assert peer.stdout
                print(file=peer.stdin, flush=True)
                return [float(peer.stdout.readline())]

            work, target = f"`x[i + 1] = x[i] * 0.5 + 1`, {release.STEPS:,} times", Target(6)
            return race(
                {
                    work: (partial(release.recurrence, ndwire.numpy.array), target),
                    f"{work}, on a `RemoteArray`": (
                        partial(release.recurrence, client.put),
                        target,
                    ),
                },
                {f"release {RELEASE}": Elsewhere(release.recurrence(np.array), take_turn)},
                assert_array_equal,
                rounds=7,
            )


def _harvest(xp: Any, y: Any) -> Any:
    """Gives the growth of populations that are logistic, and preyed on."""
    return 1.5 * y * (1 - y) - 0.2 * y / (0.1 + y)


def _pendulums(xp: Any, y: Any) -> Any:
    """Gives the motion of a ring of damped pendulums, whose angles and speeds are y's halves."""
    angle, speed = y[:32], y[32:]
    return xp.concatenate([speed, 0.5 * (xp.roll(angle, 1) - angle) - xp.sin(angle) - 0.1 * speed])


def _runge_kutta(slope: Callable[[Any], Any], y: Any, h: float = 0.001) -> Any:
    k1 = slope(y)
    k2 = slope(y + 0.5 * h * k1)
    k3 = slope(y + 0.5 * h * k2)
    k4 = slope(y + h * k3)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def _fixed_steps(slope: Callable[[Any, Any], Any], remark: str, target: float | None) -> Row:
    start, steps = np.random.default_rng(0).random(64), 2000
    held = ndwire.numpy.array(start)

    def local() -> Any:
        y, of_y = start, partial(slope, np)
        for _ in range(steps):
            y = _runge_kutta(of_y, y)
        return y

    def ours() -> Any:
        of_y = partial(slope, ndwire.numpy)
        return ndwire.fori_loop(0, steps, lambda i, y: _runge_kutta(of_y, y), held).numpy()

    work = f"{steps:,} RK4 steps on 64 floats, as a `fori_loop`{remark}"
    return duel(work, ours, local, "NumPy", assert_array_equal, rounds=15, repeat=3, target=target)


def _conjugate_gradient() -> Row:
    rng = np.random.default_rng(0)
    factor, b = rng.normal(size=(200, 200)), rng.normal(size=200)
    a = factor @ factor.T + np.eye(200)
    held_a, held_b = map(ndwire.numpy.array, (a, b))

    def goes_on(state: Any) -> Any:
        return state[3] > 1e-20

    def step(a: Any, state: Any) -> Any:
        x, r, p, squares = state
        image = a @ p
        length = squares / (p @ image)
        r = r - length * image
        new = r @ r
        return x + length * p, r, r + new / squares * p, new

    def local() -> Any:
        state = b * 0, b, b, b @ b
        while goes_on(state):
            state = step(a, state)
        return state[0]

    def ours() -> Any:
        first = held_b * 0, held_b, held_b, held_b @ held_b
        return ndwire.while_loop(goes_on, partial(step, held_a), first)[0].numpy()

    work = "Conjugate gradient, 200×200, as a `while_loop`"
    return duel(
        work,
        ours,
        local,
        "NumPy",
        partial(assert_allclose, atol=1e-8),
        rounds=15,
        repeat=5,
        target=0.7,
    )


def iterations() -> Iterator[Row]:
    with started() as (client, _):
        yield from _changing_index(client)
        yield _fixed_steps(_harvest, "", 20)
        yield _fixed_steps(_pendulums, ", with `sin` and `roll`", None)
        yield _conjugate_gradient()
