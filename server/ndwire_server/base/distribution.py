"""Durations, kept in a bounded form from which percentiles can still be read."""

from collections import defaultdict
from math import floor, log

_BUCKETS_PER_E = 1 / log(1.04)
_SHORTEST = 1e-6


class Distribution:
    """Counts durations in buckets that are each 4% wider than the last.

    A bucket stands for the mean of what fell in it. A percentile is thus within 4% of the true
    one, and never lies outside the durations that were seen.
    """

    def __init__(self) -> None:
        self._counts: dict[int, int] = defaultdict(int)
        self._sums: dict[int, float] = defaultdict(float)

    def add(self, seconds: float) -> None:
        bucket = floor(log(seconds + _SHORTEST) * _BUCKETS_PER_E)
        self._counts[bucket] += 1
        self._sums[bucket] += seconds

    def update(self, other: "Distribution") -> None:
        """Adds all of another's durations."""
        for bucket, count in other._counts.items():
            self._counts[bucket] += count
            self._sums[bucket] += other._sums[bucket]

    def since(self, earlier: "Distribution") -> list[tuple[int, int, float]]:
        """Lists what has been added since a copy was made: each bucket, its count and its sum."""
        return [
            (bucket, count, self._sums[bucket] - earlier._sums.get(bucket, 0))
            for bucket, total in self._counts.items()
            if (count := total - earlier._counts.get(bucket, 0))
        ]

    def percentile(self, percent: int) -> float | None:
        """Finds the least duration that this many in a hundred did not exceed."""
        rank, below = percent * sum(self._counts.values()), 0
        for bucket, count in sorted(self._counts.items()):
            if 100 * (below := below + count) >= rank:
                return self._sums[bucket] / count
        return None
