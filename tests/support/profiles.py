"""Finds lines and rows in profiles, and checks their traces."""

import json
import sys
from collections import defaultdict
from pathlib import Path


def here(offset=0):
    """The caller's line, or one near it, as a profile names it."""
    frame = sys._getframe(1)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno + offset}"


def named(profile, name):
    return [row for row in profile.rows if row.names == (name,)]


def on(profile, *lines):
    (row,) = [row for row in profile.by_line if row.lines == lines]
    return row


def steps(profile):
    """How often each step ran, by its name and lines."""
    return {(*row.names, *row.lines): row.count for row in profile.rows if row.compute_seconds}


def saved(profile, folder):
    """Saves a trace, checks it by the format's rules, and returns its slices with their tracks."""
    profile.save(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {(x["pid"], x.get("tid")): x["args"]["name"] for x in events if x["ph"] == "M"}
    slices, stacks = [x for x in events if x["ph"] != "M"], defaultdict(list)
    for each in slices:
        assert each["ph"] == "X"
        assert min(each["ts"], each["dur"]) >= 0
        each["side"], each["track"] = names[each["pid"], None], names[each["pid"], each["tid"]]
        # Perfetto truncates these, which must lose nothing.
        start, length = each["ts"] * 1000, each["dur"] * 1000
        assert (start, length) == (int(start), int(length))
        end, stack = start + length, stacks[each["pid"], each["tid"]]
        while stack and stack[-1] <= start:
            stack.pop()
        assert not stack or end <= stack[-1], "slices of one thread must nest"
        stack.append(end)
    return slices
