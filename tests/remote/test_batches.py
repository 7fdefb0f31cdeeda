"""How a program's ops are cut into batches, and how many graphs that takes."""

import math
import threading

import numpy
import pytest
from numpy.testing import assert_array_equal

import ndwire.numpy as np
from ndwire._arrays.session import Session
from ndwire._arrays.stream import CommandStream

FLUSH_IDLE = Session._flush_idle


class Sent(list):
    """The commands that have been queued."""

    @property
    def definitions(self):
        return [each.define for each in self if each.HasField("define")]

    @property
    def runs(self):
        return [each.run for each in self if each.HasField("run")]


@pytest.fixture
def sent(remote, monkeypatch):
    commands, add = Sent(), CommandStream.add

    def spy(stream, command):
        commands.append(command)
        add(stream, command)

    monkeypatch.setattr(CommandStream, "add", spy)
    # No pause ends a batch, however slow the machine is.
    monkeypatch.setattr(Session, "_flush_idle", lambda session: False)
    return commands


@pytest.fixture(params=["RemoteArray", "ndarray"])
def put(request, remote):
    return remote.put if request.param == "RemoteArray" else np.array


def recurrence(x):
    for i in range(len(x) - 1):
        x[i + 1] = x[i] * 0.5 + 1
    return x


def stencil(a, b, turns):
    for _ in range(turns):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) + 0.2 * a[2:, 1:-1]
        a[1:-1, 1:-1] = 0.3 * (b[1:-1, 1:-1] + b[:-2, 1:-1] + b[2:, 1:-1])
    return a


def grids(put, size=6):
    return [put(numpy.linspace(0, top, size * size).reshape(size, size)) for top in (1, 2)]


def test_a_loop_over_indices_is_defined_once(sent, put):
    assert_array_equal(recurrence(put(numpy.zeros(1200))), recurrence(numpy.zeros(1200)))
    # One graph is for the turns that fill a batch, and one for those that are left over.
    assert (len(sent.definitions), len(sent.runs)) == (2, 5)
    assert not any(run.scalars for run in sent.runs)
    sent.clear()
    assert_array_equal(recurrence(put(numpy.ones(1200))), recurrence(numpy.ones(1200)))
    assert not sent.definitions


def test_a_server_without_windows_is_sent_slices(sent, remote):
    x = remote.put(numpy.zeros(5))
    x._value.session.stream.feature_level = 0
    assert_array_equal(recurrence(x), recurrence(numpy.zeros(5)))
    ops = {node.op for each in sent.definitions for node in each.graph.nodes}
    assert ops == {"slice", "reshape", "multiply", "add", "slice_put"}
    assert not any(run.packed_scalars for run in sent.runs)


def test_a_batch_ends_between_turns_and_keeps_no_temporary(sent, put):
    assert_array_equal(stencil(*grids(put), 200), stencil(*grids(numpy.array), 200))
    assert len(sent.runs) > 3
    assert len(sent.definitions) == 2
    assert max(len(run.output_ids) for run in sent.runs) == 2
    # Five offsets and two factors, however many turns there are.
    assert {len(run.packed_scalars) // 8 for run in sent.runs} == {7}


def test_heavy_steps_are_sent_sooner_but_a_short_run_of_them_stays_whole(sent):
    a, b = grids(np.array, 400)
    stencil(a, b, 40).wait()
    assert len(sent.runs) > 2
    assert len(sent.definitions) <= 2
    sent.clear()
    for _ in range(10):
        a = a * 0.5 + b
    a.wait()
    assert len(sent.runs) == 1


def test_the_batches_of_nested_loops_recur(sent):
    def nested(x, turns):
        for _ in range(turns):
            x = -x
            for _ in range(701):
                x = x * 0.5 + 1
        return x

    assert_array_equal(nested(np.zeros(2), 9), nested(numpy.zeros(2), 9))
    assert len(sent.definitions) <= 5 < len(sent.runs)


def test_a_loop_that_is_over_does_not_decide_where_the_next_is_cut(sent):
    a, b = grids(np.array)
    for _ in range(3):
        a += 1
    stencil(a, b, 300).wait()
    assert len(sent.definitions) == 3
    assert max(len(run.output_ids) for run in sent.runs) == 2


def test_a_pause_within_a_turn_does_not_shift_the_later_batches(sent):
    def pause(y, is_now):
        for _ in range(2 * is_now):
            FLUSH_IDLE(y._value.session)
        return y

    x = np.zeros(2)
    for i in range(2000):
        x = pause(x * 0.5, i == 1100) + 1
    assert x.tolist() == [2, 2]
    full = [each for each in sent.definitions if len(each.graph.nodes) >= 1024]
    assert {each.graph.nodes[-1].op for each in full} == {"add"}
    assert sent.runs[1].hash == sent.runs[-2].hash


def test_a_loop_of_one_instruction_is_cut_too(sent, put):
    x = put(numpy.zeros(2))
    for _ in range(3500):
        x = x + 1.0
    assert x.tolist() == [3500, 3500]
    assert (len(sent.definitions), len(sent.runs)) == (2, 4)


@pytest.mark.parametrize(
    "pairs",
    [
        [(2.0, 2.0), (3.0, 3.0), (2.0, 3.0), (4.0, 4.0), (5.0, 1.0)],
        [(1.0, 1.0), (0.0, -0.0), (-0.0, 0.0), (math.nan, math.nan)],
        [(1j, 1j), (2j, 3j), (1j, 1j)],
    ],
)
def test_numbers_that_were_equal_by_chance_come_apart_once(sent, put, pairs):
    x = put(numpy.ones(1))
    for first, second in pairs:
        y, z = x * first, x * second
        got = numpy.concatenate([y.numpy(), z.numpy()])
        assert got.tobytes() == (numpy.ones(2) * [first, second]).tobytes()
    assert len(sent.definitions) == 2


def test_numbers_that_keep_coming_apart_take_few_graphs(sent, put):
    x = put(numpy.zeros(1))
    for spike in range(20):
        y = x
        for i in range(20):
            y = y + float(i == spike)
        assert y.item() == 1
    assert len(sent.definitions) <= 4


def test_a_part_keeps_no_old_version_of_its_array(sent, put):
    x, parts = put(numpy.arange(8.0)) + 0, []
    for i in range(7):
        parts.append(x[i])
        x[i + 1] = -1.0 * i
    assert [float(part) for part in parts] == [0, 0, -1, -2, -3, -4, -5]
    assert len(sent.runs[0].output_ids) == len(parts) + 1


def test_an_array_that_is_given_a_row_keeps_no_more_alive(sent):
    a, row = np.array(numpy.eye(8)), np.zeros(8)
    row[:] = a[2]
    assert_array_equal(row, numpy.eye(8)[2])
    assert sent.definitions[-1].graph.nodes[-1].op == "copy"


def test_the_parts_of_a_small_result_share_a_round_trip(remote):
    first, second, third = remote.put(numpy.arange(3.0)) + 1
    assert [float(first), float(second), float(third)] == [1, 2, 3]
    assert first._value.session.round_trips == 1


def test_a_repeated_op_still_checks_its_numbers(remote):
    x = np.ones(2, np.uint8)
    for number in (1, 127, 128, 254):
        assert (x + number).tolist() == [number + 1] * 2
        assert (x < number).tolist() == [number > 1] * 2
    for number in (256, 257, -1, -2, 2**64, 2**65):
        assert (x < number).tolist() == [number > 1] * 2
        with pytest.raises(OverflowError):
            x + number


def test_no_step_is_lost_while_another_thread_sends_the_tape(remote):
    latest, is_done = [remote.put(numpy.zeros(1))], threading.Event()

    def read():
        while not is_done.is_set():
            latest[0].wait()

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for i in range(3000):
            latest[0] = latest[0] + i
    finally:
        is_done.set()
        reader.join()
    assert latest[0].item() == sum(range(3000))
