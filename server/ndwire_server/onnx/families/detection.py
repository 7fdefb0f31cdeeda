"""Non-maximum suppression."""

import math
from typing import Literal

from ndwire.ops.dtypes import INT64
from ndwire.ops.spec import invalid
from ndwire.ops.term import Term
from ndwire_server.onnx.families.control_flow import repeat
from ndwire_server.onnx.rules import Node, rule


@rule("NonMaxSuppression")
def _non_max_suppression(
    node: Node,
    boxes: Term,
    scores: Term,
    most_per_class: Term | None = None,
    iou_threshold: Term | None = None,
    score_threshold: Term | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Term:
    images, _, count = scores.shape
    if boxes.shape != (images, count, 4):
        raise invalid(f"the boxes {boxes} do not match the scores {scores}")
    turns = min(node.number(most_per_class) if most_per_class else 0, count)
    if turns < 1:
        return node.emit("zeros", shape=(0, 3), dtype=INT64)
    first, second = (boxes.with_axis(1).cut(3, i, i + 2) for i in (0, 2))
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = first.op("minimum", second), first.op("maximum", second)
    overlap_limit = iou_threshold.reshape(()) if iou_threshold else 0
    index = node.emit("arange", stop=count)

    def area(low: Term, high: Term) -> Term:
        return (high - low).op("maximum", 0).op("prod", axis=-1)

    def turn(counter: Term, carry: list[Term]) -> tuple[list[Term], list[Term]]:
        """Picks the best box that is left of each class, and drops those that overlap it."""
        (is_left,) = carry
        best = is_left.choose(scores, -math.inf).op("argmax", axis=2, keepdims=True)
        own_low, own_high = (
            x.op("take_along_axis", best.with_axis(3), axis=2) for x in (low, high)
        )
        common = area(low.op("maximum", own_low), high.op("minimum", own_high))
        overlap = common / (area(low, high) + area(own_low, own_high) - common)
        is_dropped = (overlap > overlap_limit).op("logical_or", index.equal(best))
        picked = is_left.op("any", axis=2).choose(best.op("squeeze", axis=2), -1)
        return [is_left & is_dropped.op("logical_not")], [picked]

    is_candidate = scores > (score_threshold.reshape(()) if score_threshold else -math.inf)
    _, (picks,) = repeat(node.emit, turn, [is_candidate], turns)
    picks = picks.move(0, -1)
    places = (picks >= 0).op("nonzero")
    image, kind, turn_index = (places.cut(0, i, i + 1).flatten() for i in range(3))
    flat = node.emit("ravel_index", image, kind, turn_index, shape=picks.shape)
    return image.op("stack", kind, picks.op("take", flat), axis=1)
