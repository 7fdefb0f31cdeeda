"""Numbers and nested lists, as JSON or Python spells them."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

import numpy as np

from ndwire.errors import quote

_WORDS = {
    "true": True,
    "false": False,
    "none": None,
    "null": None,
    "nan": math.nan,
    "inf": math.inf,
    "infinity": math.inf,
}


class _Words(ast.NodeTransformer):
    """Replaces names such as `true` and `nan` with their constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node


def parse_literal(text: str) -> Any:
    """Parses a constant, such as a number or a list, as JSON or Python. It runs no code.

    Any other text raises `ValueError`.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        # In brackets, `1,5` is two values, not a tuple: it may have been meant as 1.5.
        match ast.literal_eval(_Words().visit(ast.parse(f"[{text}]", mode="eval"))):
            case list([value]) if value is not ...:
                return value
    raise ValueError(
        "write a number with a point and no commas, as 1234.5, and a list with both brackets and "
        "commas, as [1, 2]"
    )


def to_input(value: Any) -> Any:
    """Checks a parsed number or list, and converts it to an op's input.

    The strings "nan", "inf" and "-inf", which `to_json` writes, become floats again.
    """
    numbers: list[Any] = []

    def restore(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return [restore(each) for each in part]
        if isinstance(part, dict):
            raise ValueError(
                f"it holds an object with the keys {quote([*part][:4])}, not a number or a list"
            )
        numbers.append(float(part) if part in ("nan", "inf", "-inf") else part)
        return numbers[-1]

    restored = restore(value)
    if not isinstance(restored, list):
        return restored
    for number in numbers:
        if not isinstance(number, int | float | complex):
            raise ValueError(f"it holds {quote(number)}, which is no number; write NaN for a gap")
    # NumPy would round integers to float64 if only some of them fit in int64.
    if set(map(type, numbers)) == {int} and max(numbers) >= 2**63:
        if min(numbers) < 0 or max(numbers) >= 2**64:
            raise ValueError("its integers fit neither int64 nor uint64; write one as a float")
        return np.array(restored, np.uint64)
    return restored


def read_attribute(text: str) -> Any:
    """Parses an attribute's value. Text that is no literal, such as a dtype, stays a string."""
    try:
        return parse_literal(text)
    except ValueError:
        return text
