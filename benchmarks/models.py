"""Published models: for one caller beside PyTorch and ONNX Runtime, and for a crowd."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.testing import assert_allclose

import ndwire
from crowd import CLIENTS, compare_rates, gathered, median_rates
from peers import Floats, child, onnx_servicer
from serving import TOKEN, started
from timing import Row, Target, floats, race, take_turn

_TORCH, _RUNTIME = "PyTorch", "ONNX Runtime"
_INDEX_ROWS, _WIDTH, _K = 500_000, 384, 10
_ROUNDS, _SECONDS = 4, 3.0
# The server compiles a model's loops in the background, once it has run a few times.
_WARM_SECONDS = 4.0


def _sentences(count: int, tokens: int) -> tuple[Any, Any]:
    """Random ids, and a mask that hides up to a quarter of each row."""
    random = np.random.default_rng(0)
    lengths = random.integers(tokens * 3 // 4, tokens + 1, (count, 1))
    ids = random.integers(1000, 30000, (count, tokens), dtype=np.int64)
    return ids, (np.arange(tokens) < lengths).astype(np.int64)


def _race(
    work: str,
    ours: Callable[..., Any],
    peers: dict[str, Callable[..., Any]],
    inputs: tuple[Any, ...],
    target: Target,
    repeat: int,
) -> list[Row]:
    end = time.monotonic() + _WARM_SECONDS
    while time.monotonic() < end:
        ours(*inputs)

    def check(result: Any, wanted: Any) -> None:
        assert_allclose(result, wanted, atol=1e-4 * np.abs(wanted).max())

    contenders = {name: partial(peer, *inputs) for name, peer in peers.items()}
    return race(
        {work: (partial(ours, *inputs), target)}, contenders, check, rounds=7, repeat=repeat
    )


def models() -> Iterator[Row]:
    # Each of a crowd's clients imports this module, and has no use for PyTorch.
    pretrained = import_module("pretrained")
    with started() as (client, _):
        module, path = pretrained.minilm()
        client.functions.publish("embed", path, batched=True)
        ours = client.functions.get("embed")
        peers: dict[str, Callable[..., Any]] = {
            _TORCH: partial(pretrained.infer, module),
            _RUNTIME: onnx_servicer.session(path),
        }
        work = "MiniLM, 1×16 tokens"
        yield from _race(work, ours, peers, _sentences(1, 16), Target(1.3, [_TORCH]), 30)
        yield from _race("MiniLM, 8×128 tokens", ours, peers, _sentences(8, 128), Target(0.95), 3)

        module, path = pretrained.resnet()
        client.functions.publish("classify", path, batched=True)
        ours = client.functions.get("classify")
        peers = {
            _TORCH: partial(pretrained.infer, module),
            f"{_TORCH} with channels last": partial(
                pretrained.infer, pretrained.with_channels_last(module), channels_last=True
            ),
        }
        target = Target(1, list(peers))
        peers[_RUNTIME] = onnx_servicer.session(path)
        yield from _race(
            "ResNet-50, eight images", ours, peers, (floats(8, 3, 224, 224),), target, 2
        )


@contextmanager
def _embedding(
    address: str, port: int, ids: Any, mask: Any, wanted: Floats
) -> Iterator[list[Callable[[], None]]]:
    def checked(embed: Callable[..., Any]) -> None:
        assert np.abs(embed(ids, mask) - wanted).max() < 1e-4

    with ndwire.connect(address, token=TOKEN) as client, onnx_servicer.dial(port) as peers:
        ours = partial(checked, client.functions.get("embed"))
        yield [ours, *(partial(checked, each) for each in peers)]


def _embedding_crowd(client: ndwire.Client) -> Row:
    pretrained = import_module("pretrained")
    module, path = pretrained.minilm()
    client.functions.publish("embed", path, batched=True)
    ids, mask = _sentences(CLIENTS, 16)
    rows = zip(*(x[:, None] for x in (ids, mask, pretrained.infer(module, ids, mask))), strict=True)
    names = [f"{_RUNTIME} behind a plain servicer, {way}" for way in onnx_servicer.THREADS]
    with (
        child(onnx_servicer.__name__) as port,
        gathered([partial(_embedding, client.address, port, *row) for row in rows]) as rate,
    ):
        rate(0, _WARM_SECONDS)
        contenders = [partial(rate, index, _SECONDS) for index in range(1 + len(names))]
        ours, *theirs = median_rates(contenders, _ROUNDS)
    work = f"{CLIENTS} clients, each embedding one sentence of 16 tokens"
    return compare_rates(work, ours, dict(zip(names, theirs, strict=True)), 1.5)


def _nearest(index: Floats, query: Floats) -> tuple[Any, Any]:
    scores = index @ query
    best = np.argpartition(scores, -_K)[-_K:]
    best = best[np.argsort(-scores[best])]
    return scores[best], best


@contextmanager
def _searching(
    address: str, query: Floats, wanted: tuple[Any, Any]
) -> Iterator[list[Callable[[], None]]]:
    def checked() -> None:
        scores, indices = search(query[None])
        assert np.array_equal(indices[0], wanted[1])
        assert np.abs(scores[0] - wanted[0]).max() < 1e-3

    with ndwire.connect(address, token=TOKEN) as client:
        search = client.functions.get("search")
        yield [checked]


def _searching_crowd(client: ndwire.Client) -> Row:
    index, queries = floats(_INDEX_ROWS, _WIDTH), floats(CLIENTS, _WIDTH, seed=1)
    client.tensors.put("index", index)
    remote = client.tensors.get("index")
    client.functions.publish(
        "search",
        lambda query: ndwire.op("top_k", remote @ query, k=_K),
        example=(queries[0],),
        batched=True,
    )

    def local_rate() -> float:
        return 1 / float(np.median(take_turn(partial(_nearest, index, queries[0]), 20, 0.2)))

    members = [partial(_searching, client.address, x, _nearest(index, x)) for x in queries]
    with gathered(members) as rate:
        ours, theirs = median_rates([partial(rate, 0, _SECONDS), local_rate], _ROUNDS)
    work = f"{CLIENTS} clients, each asking for the top {_K} of {_INDEX_ROWS:,}×{_WIDTH}"
    return compare_rates(work, ours, {"NumPy, one query at a time": theirs}, 4)


def serving() -> Iterator[Row]:
    with started() as (client, _):
        yield _embedding_crowd(client)
        yield _searching_crowd(client)
