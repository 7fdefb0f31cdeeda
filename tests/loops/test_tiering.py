"""When the compiler works, and what bounds it."""

import numpy
import pytest
from numpy.testing import assert_array_equal

import ndwire
import ndwire.numpy as np
from support.servers import SCRIPTS, eventually


def count(server, name):
    return server.metrics()[f"jit_{name}_total",]


def smooth(a):
    a[1:-1] = (a[:-2] + a[1:-1] + a[2:]) / 3


def test_only_work_that_recurs_is_compiled_and_its_bits_stay(serve):
    server = serve("--jit=auto")
    with ndwire.connect(server.address):
        for size in range(3, 40):
            smooth(a := np.arange(float(size)))
            a.wait()
        assert count(server, "plans") == 0
        local = numpy.random.default_rng(0).random(300_000)
        remote = np.array(local)

        def is_compiled():
            smooth(local)
            smooth(remote)
            remote.wait()
            return count(server, "runs") > 1

        eventually(is_compiled)
        assert_array_equal(remote.numpy(), local)


def test_small_work_keeps_the_bits_of_numpys_sums(serve):
    def step(a, x):
        pull, total = a @ x, x.sum()
        return (3.9 * x * (1 - x) + 1e-3 * pull + 1e-5 * total) % 1

    server, a = serve("--jit=auto"), numpy.random.default_rng(0).random((40, 40))
    with ndwire.connect(server.address):
        held, states = np.array(a), [a[0], np.array(a[0])]

        def is_compiled():
            for _ in range(200):
                states[:] = step(a, states[0]), step(held, states[1])
            assert_array_equal(states[1].numpy(), states[0])
            return count(server, "runs") > 3

        eventually(is_compiled)


def test_a_running_loop_goes_over_to_compiled_code(serve):
    server = serve("--jit=auto")
    with ndwire.connect(server.address):
        # Python would take minutes.
        assert (
            ndwire.fori_loop(0, 3 * 10**7, lambda i, t: t + i % 3, np.zeros((), int)) == 3 * 10**7
        )
    assert count(server, "runs")


def test_compiled_code_that_needs_more_memory_than_is_free_is_not_used(serve):
    def work(x):
        # In a region, a value cannot take the place of a smaller one.
        total = 0
        for step in range(6):
            y = x[(6 - step) * 64 :] * 2
            total += (y[1:] * y[:-1]).max()
        return total

    for limit, runs in (("100MiB", 1), ("30MiB", 0)):
        server = serve("--jit=eager", f"--memory-limit={limit}")
        with ndwire.connect(server.address):
            assert work(np.array(numpy.ones(1 << 20))) == 24
        assert count(server, "runs") == runs


def test_without_the_extra_everything_still_runs(serve):
    program = SCRIPTS / "without_llvmlite.py"
    server = serve("--jit=auto", program=program)
    with ndwire.connect(server.address):
        smooth(a := np.ones(20_000_000))
        assert a.sum() == a.size
    assert "its `jit` extra" in server.log
    assert count(server, "plans") == 0
    with pytest.raises(AssertionError, match="its `jit` extra"):
        serve("--jit=eager", program=program)


def test_new_work_takes_the_room_of_code_that_was_used_longest_ago(serve):
    server = serve("--jit=eager", program=SCRIPTS / "little_code.py")
    x = server.client.put(numpy.full(100_000, 0.5))

    def compilations(name):
        before = count(server, "plans")
        got = ndwire.op(name, x * x).numpy()
        assert_array_equal(got, getattr(numpy, name)(numpy.full(100_000, 0.25)))
        return count(server, "plans") - before

    assert compilations("exp") == 1
    others = ["sin", "cos", "tan", "log", "sqrt", "floor", "tanh"]
    assert [(compilations(name), compilations("exp")) for name in others] == [(1, 0)] * 7
    assert compilations("sin") == 1
    assert count(server, "runs") == 16
