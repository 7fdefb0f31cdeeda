"""Names for a job's tensors, of which no two in a folder are the same."""

from collections.abc import Iterable, Sequence

import numpy as np

from ndwire.wire.tensors import Array

_RESERVED = ("", "__metadata__")


def _hashes(names: Iterable[str]) -> Array:
    return np.fromiter(map(hash, names), np.int64)


class Names:
    """The names that are taken. It holds 8 bytes for each, which is its hash.

    Two names with one hash cost the later a suffix that it did not need, and never a repeat.
    """

    def __init__(self) -> None:
        self._runs = [np.sort(_hashes(_RESERVED))]
        """Sorted hashes. Each run is less than half as long as the one before."""

    def add(self, names: Iterable[str]) -> None:
        run = _hashes(names)
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
        if len(run):
            run.sort()
            self._runs.append(run)

    def _taken(self, names: Sequence[str]) -> set[str]:
        hashes, found = _hashes(names), np.zeros(len(names), bool)
        for run in self._runs:
            found |= run.take(run.searchsorted(hashes), mode="clip") == hashes
        return {names[place] for place in np.flatnonzero(found).tolist()}

    def choose(
        self, first: int, keys: Sequence[str], paths: Sequence[Sequence[str]]
    ) -> list[list[str]]:
        """Names the outputs of consecutive items, each by its item's key and its own path.

        If one of an item's names is taken, its key gets `#` and its index.
        """
        chosen = [[key + path for path in own] for key, own in zip(keys, paths, strict=True)]
        taken = self._taken([name for names in chosen for name in names])
        for position, (key, names) in enumerate(zip(keys, chosen, strict=True)):
            while not taken.isdisjoint(names):
                key = f"{key}#{first + position}"
                names[:] = [key + path for path in paths[position]]
                taken |= self._taken(names)
            taken.update(names)
        self.add(name for names in chosen for name in names)
        return chosen
