"""Finds the line of the program that an op comes from."""

import os
import sys
from opcode import opmap
from pathlib import Path
from types import CodeType, FrameType

# By the address of each instruction that has called us: its label, or "" if it is our own.
_LABELS: dict[int, str] = {}
# Their code, which is kept so that no address is used again.
_LABELLED: list[CodeType] = []
_MAX_LABELS = 1 << 15
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def caller(own_frames: int = 1) -> str:
    """Returns the innermost line of code outside ndwire, as `file.py:12`, for error messages.

    `own_frames` is how many frames are known to be ndwire's, and need not be examined. Each
    instruction of a line has a string object of its own, by which a tape tells them apart.
    """
    try:
        frame = sys._getframe(own_frames + 1)
    except ValueError:
        frame = sys._getframe(own_frames)
    while True:
        label = _LABELS.get(id(frame.f_code) + frame.f_lasti)
        if label or (label is None and (label := _new_label(frame))):
            return label
        if not (back := frame.f_back):
            return _line(frame)
        frame = back


def _new_label(frame: FrameType) -> str:
    if len(_LABELLED) >= _MAX_LABELS:
        _LABELS.clear()
        _LABELLED.clear()
    code = frame.f_code
    _LABELLED.append(code)
    start = id(code) + _instruction(code.co_code, frame.f_lasti)
    label = _LABELS.setdefault(start, "" if _is_ours(frame) else _line(frame))
    _LABELS[id(code) + frame.f_lasti] = label
    return label


def _instruction(code: bytes, offset: int) -> int:
    """Finds where an instruction starts. A frame's offset shifts once Python has specialised it."""
    while offset > 0 and code[offset] == opmap["CACHE"]:
        offset -= 2
    # Python 3.11 makes a call with either of two instructions.
    return offset - 4 if offset >= 4 and code[offset - 4] == opmap.get("PRECALL") else offset


def _line(frame: FrameType) -> str:
    name = os.fsencode(Path(frame.f_code.co_filename).name).decode(errors="replace")
    return f"{name}:{frame.f_lineno}"


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "")[:7] == "ndwire.")


def source_files() -> dict[str, set[str]]:
    """Returns the paths of the files that each name in the labels may stand for."""
    paths: dict[str, set[str]] = {}
    for path in {code.co_filename for code in _LABELLED.copy()}:
        if not path.startswith(_PACKAGE):
            paths.setdefault(Path(path).name, set()).add(path)
    return paths


def users_frame(frame: FrameType) -> FrameType:
    while _is_ours(frame) and frame.f_back:
        frame = frame.f_back
    return frame
