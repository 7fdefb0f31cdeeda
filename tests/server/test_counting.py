from itertools import pairwise

import numpy as np
import pytest

from ndwire_server.base.distribution import Distribution
from ndwire_server.base.meter import BUCKETS, Meter
from ndwire_server.functions.activity import MAX_FUNCTIONS, Activity


def distribution_of(durations):
    made = Distribution()
    for seconds in durations:
        made.add(seconds)
    return made


@pytest.mark.parametrize("count", [1, 2, 7, 100, 5000])
def test_percentiles_are_near_the_true_ones_and_among_what_was_seen(count):
    durations = np.exp(np.random.default_rng(count).uniform(np.log(1e-4), np.log(3600), count))
    joined = distribution_of(durations[::2])
    joined.update(distribution_of(durations[1::2]))
    for percent in (1, 50, 95, 99, 100):
        found = joined.percentile(percent)
        true = np.percentile(durations, percent, method="inverted_cdf")
        assert found == pytest.approx(true, rel=0.041)
        assert durations.min() <= found <= durations.max()


def test_what_is_new_is_not_coloured_by_what_came_before():
    earlier, later = distribution_of([5.29, 0.001]), distribution_of([5.29, 0.001, 5.3, 0, 0])
    assert [each[1:] for each in sorted(later.since(earlier))] == [(2, 0), (1, pytest.approx(5.3))]
    assert Distribution().percentile(50) is None


def test_the_released_bounds_are_kept():
    released = {5e-4, 1e-3, 2e-3, 3e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 15, 60, 300}
    assert released <= set(BUCKETS)
    assert all(1 < high / low < 1.7 for low, high in pairwise(BUCKETS))


def test_an_items_made_up_reason_is_no_label():
    meter = Meter()
    meter.finished_items(1, ["BAD_VALUE", "my own", "", "BAD_VALUE"])
    assert meter.read().errors == {("item", "BAD_VALUE"): 2, ("item", "UNKNOWN"): 2}


def test_the_function_that_is_longest_unused_makes_room():
    activity = Activity()
    for name in [*range(MAX_FUNCTIONS), 0, MAX_FUNCTIONS]:
        activity.called(("ada", name), 0.1, 1, has_failed=False)
    kept = {row["name"] for row in activity.costliest(lambda *_: True, 2 * MAX_FUNCTIONS)}
    assert kept == set(range(MAX_FUNCTIONS + 1)) - {1}
    assert activity.totals()["calls"] == MAX_FUNCTIONS + 2
