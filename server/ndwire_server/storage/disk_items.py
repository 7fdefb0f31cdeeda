"""Divides the bytes that count against a tenant among the things that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ndwire_server.storage.tables import Holder, Holding

OTHER = Holder(kind="other", name="")
"""Stands for work under way, and for removed jobs that are still being purged."""


class DiskItem(NamedTuple):
    holder: Holder
    size: int
    """Its bytes, with an equal part of those that it shares."""
    own_size: int
    """The bytes that nothing else holds."""


def apportion(holdings: Iterable[Holding], series: Mapping[int, int], used: int) -> list[DiskItem]:
    """Gives each holder its item, and `OTHER` what is left of `used`.

    `series` has one value for the keys of blobs that are prefixes of each other. A session counts
    only for bytes that nothing stored holds, since it would otherwise halve each tensor in use.
    """
    files = defaultdict[int, dict[Holder, int]](dict)
    for holder, key, size in holdings:
        lengths = files[series.get(key, key)]
        lengths[holder] = max(size, lengths.get(holder, 0))
    sizes, own_sizes = Counter[Holder](), Counter[Holder]()
    for lengths in files.values():
        start = 0
        for end in sorted(set(lengths.values())):
            holders = sorted(each for each, length in lengths.items() if length >= end)
            holders = [each for each in holders if each.kind != "session"] or holders
            part, rest = divmod(end - start, len(holders))
            for index, holder in enumerate(holders):
                sizes[holder] += part + (index < rest)
            if len(holders) == 1:
                own_sizes[holders[0]] += part
            start = end
    if (rest := used - sizes.total()) > 0:
        sizes[OTHER] = rest
    return [DiskItem(holder, size, own_sizes[holder]) for holder, size in sizes.items()]
