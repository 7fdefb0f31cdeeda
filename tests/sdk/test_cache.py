"""The cache that the client and the server share."""

import weakref
from concurrent.futures import ThreadPoolExecutor

from ndwire._cache import SizedCache


def test_the_least_recently_used_make_room_by_size():
    cache = SizedCache(10)
    assert [cache.put(key, key.upper(), 3) for key in "abc"] == [[], [], []]
    assert cache.get("a") == "A"
    assert cache.put("d", "D", 6) == ["B", "C"]
    assert cache.get("a") == "A"
    assert cache.put("e", "E", 2) == ["D"]
    assert [cache.get(key) for key in "abcde"] == ["A", None, None, None, "E"]


def test_a_replaced_item_counts_once_and_the_newest_is_kept_whatever_its_size():
    cache = SizedCache(10)
    cache.put("a", 1, 8)
    assert cache.get("a") == 1
    assert (cache.put("a", 2, 7), cache.get("a"), cache.size) == ([], 2, 7)
    assert (cache.put("huge", 3, 99), cache.get("huge")) == ([2], 3)
    assert (cache.put("b", 4, 1), cache.size) == ([3], 1)


def test_what_has_left_is_not_kept_alive():
    cache = SizedCache(1)
    for remove in (lambda: cache.put("b", 0, 1), lambda: cache.discard("a"), cache.clear):
        cache.put("a", set(), 1)
        item = weakref.ref(cache.get("a"))
        remove()
        assert item() is None


def test_threads_keep_the_sizes_right():
    cache = SizedCache(50)

    def churn(stride):
        for key in range(0, 3000 * stride, stride):
            assert cache.get(key % 41) in (None, key % 41)
            cache.put(key % 41, key % 41, 5)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(1, 5)))
    assert cache.size == 5 * len(cache) <= 50 + 5 * 3
