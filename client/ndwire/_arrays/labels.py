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
# The path of the file that each name in a label stands for.
_PATHS: dict[str, str] = {}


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
    code = frame.f_code
    # Before Python 3.13, the prompt numbers each statement's lines from 1.
    if code.co_filename == "<stdin>" and code.co_name.isidentifier():
        return f"<stdin {code.co_name}>:{frame.f_lineno}"
    return f"{_file_name(code.co_filename)}:{frame.f_lineno}"


def _file_name(path: str) -> str:
    """Names a file by the shortest end of its path that no other file has taken."""
    if len(_PATHS) >= _MAX_LABELS:
        _PATHS.clear()
    parts = Path(os.fsencode(path).decode(errors="replace")).parts
    ends = (Path(*parts[-count:]).as_posix() for count in range(1, len(parts) + 1))
    free = (end for end in ends if _PATHS.setdefault(end, path) == path)
    return next(free, "") or f"./{'/'.join(parts)}"


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "")[:7] == "ndwire.")


def source_path(name: str) -> str:
    """Returns the path of the file that a name in a label stands for, or "" if it is unknown."""
    return _PATHS.get(name, "")


def users_frame(frame: FrameType) -> FrameType:
    while _is_ours(frame) and frame.f_back:
        frame = frame.f_back
    return frame
