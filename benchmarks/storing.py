"""Named tensors: appending to a large one, and putting bytes that the server has or lacks."""

from collections.abc import Callable, Iterator
from functools import partial

from numpy.testing import assert_array_equal

import ndwire
from serving import started
from timing import Row, Target, compare, floats, medians

LARGE, SMALL, WIDTH = 500_000, 5_000, 384


def _appending(client: ndwire.Client) -> Iterator[Row]:
    tensors, row = client.tensors, floats(1, WIDTH, seed=1)
    for name, count in (("large", LARGE), ("small", SMALL)):
        tensors.put(name, floats(count, WIDTH))

    def append_and_read(name: str) -> None:
        tensors.append(name, row)
        assert_array_equal(tensors.get(name)[-1:].numpy(), row)

    for work, action in (
        ("Appending a row", partial(tensors.append, rows=row)),
        ("Appending a row, and reading it back", append_and_read),
    ):
        large, small = medians([partial(action, "large"), partial(action, "small")], 7, 20)
        peers = {f"{SMALL:,} rows": small}
        yield compare(f"{work}, with {LARGE:,}×{WIDTH} stored", large, peers, Target(0.5))
    tensors.delete("large")


def _putting(client: ndwire.Client) -> Iterator[Row]:
    tensors, same, changing = client.tensors, floats(4096, 4096), floats(4096, 4096, seed=1)
    tensors.put("same", same)

    def put_changed(index: int) -> None:
        changing[index] += 1
        tensors.put("changing", changing)

    def upload() -> None:
        tensors.put("uploaded", client.put(changing))
        tensors.delete("uploaded")

    ours: dict[str, Callable[[], object]] = {
        "that the server has": partial(tensors.put, "same", same),
        "of new bytes": partial(put_changed, 0),
        "of which only the last row is new": partial(put_changed, -1),
    }
    *times, peer = medians([*ours.values(), upload], 7, 2)
    for work, seconds in zip(ours, times, strict=True):
        peers = {"uploading without a search": peer}
        yield compare(f"`tensors.put` of 64 MiB {work}", seconds, peers, Target(None))


def storing() -> Iterator[Row]:
    with started() as (client, _):
        yield from _appending(client)
        yield from _putting(client)
