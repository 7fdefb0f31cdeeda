"""Repeating, shifting, adding and removing elements."""

import pytest

from support.numpy_cases import cases, check


@cases("""
np.repeat(a, 2), a.repeat(3, 1), np.repeat(v, k), np.repeat(a, [1, 0, 2], 0), np.repeat(3, 4)
np.repeat(v, 0), np.repeat(e, 2, 0), np.repeat(e, k[:0], 0), np.repeat(v, k[0]), np.repeat(a, m[0], 1)
np.repeat(v, -k)
np.repeat(v, [1, 2])
np.repeat(v, v)
np.tile(a, 2), np.tile(v, (2, 1, 2)), np.tile(t, (2, 0)), np.tile(5, 3), np.tile(a, ())
np.tile(a, -1)
b = np.tile(a, 1); b[0] = 0; a
np.resize(a, (5, 5)), np.resize(a.T, 5), np.resize(e, 3), np.resize(v, 0), np.resize(v, ())
np.resize(a, -1)
""")
def test_repeating(source):
    check(source)


@cases("""
np.roll(a, 1), np.roll(a, -5, 1), np.roll(t, (1, 2), (0, -1)), np.roll(a, (1, 2), 0), np.roll(e, 2, 0)
np.roll(a, 1, (0, 1)), np.roll(v, k[0]), np.roll(a, (1, 2)), np.roll(v[0], 1), np.roll(a.T, 1, 0).strides
np.roll(a, (1, 2, 3), (0, 1))
b = np.roll(a, 0, 0); b[0] = 0; a
[np.rot90(t, j, (2, 0)) for j in range(-1, 5)], np.rot90(a)
np.rot90(a)[0] = 0; a
np.rot90(v)
np.rot90(a, 1, (0, -2))
np.delete(a, 1, 0), np.delete(a, [0, -1, 0]), np.delete(v, k), np.delete(v, k[0]), np.delete(v, [])
np.delete(a, np.s_[::2], 1), np.delete(v, np.s_[2:5]), np.delete(v, np.s_[5:2]), np.delete(v, np.s_[::-3])
np.delete(a, m[0], 1), np.delete(v[:2], [True, False]), np.delete(a, [[0], [5]]), np.delete([1, 2], -1)
np.delete(v, 7)
np.delete(v, [1, 7])
np.delete(v, [True])
np.delete(v, [1.0, 2.0])
np.insert(a, 1, 5), np.insert(a, 1, [1, 2, 3], 1), np.insert(a, [1], [[1], [2], [3]], 1)
np.insert(a, -1, s, 0), np.insert(v, 7, k), np.insert(k, 0, 2.7), np.insert(v, k[0], v[0])
np.insert(v, k, v), np.insert(v, [7, -7, 2, 2], [1, 2, 3, 4]), np.insert(a, (1, 3), 9, 1)
np.insert(v, np.s_[2:4], [5, 6]), np.insert(v, [], []), np.insert(v, v > 0, 0), np.insert(e, 0, 1, 0)
np.insert(v, 8, 0)
np.insert(v, [1, 9], 0)
np.insert(v, [1, 2], [1, 2, 3])
np.insert(v, [[1, 2]], 0)
[np.trim_zeros(np.pad(k, 2), how) for how in ("fb", "f", "B")], np.trim_zeros(k * 0)
b = np.pad(a, ((1, 2), (0, 3))); np.trim_zeros(b), np.trim_zeros(b, axis=-1), np.trim_zeros(e)
np.trim_zeros([0, 1, 2, 0]), np.trim_zeros(k[0])
np.trim_zeros(k, "x")
""")
def test_moving(source):
    check(source)


@pytest.mark.parametrize(
    "options",
    [
        "'constant'",
        "constant_values=2.5",
        "constant_values=(1, 2)",
        "constant_values=v[0]",
        "constant_values=i[:2, :2]",
        "'edge'",
        "'linear_ramp'",
        "'linear_ramp', end_values=(5, -4)",
        "'maximum'",
        "'minimum', stat_length=2",
        "'mean'",
        "'mean', stat_length=((1, 9), (2, 3))",
        "'median', stat_length=3",
        "'reflect'",
        "'reflect', reflect_type='odd'",
        "'symmetric'",
        "'symmetric', reflect_type='odd'",
        "'wrap'",
    ],
)
def test_each_mode_of_pad(options):
    widths = "1, (0, 2), ((11, 1), (2, 14))"
    check(f"[np.pad(x, w, {options}) for x in (a, i, f[:1]) for w in ({widths})]")


@cases("""
np.pad(v, 2, "empty")[2:-2], np.pad(e, 1), np.pad(e, ((0, 0), (1, 1)), "edge"), np.pad([1, 2], 1)
np.pad(m, 1), np.pad(z, [[1], [2]], "mean"), np.pad(a.T, 1).strides, np.pad(v, k[:2]), np.pad(v[0], 1)
np.pad(a, 1, lambda x, width, axis, options: x[: width[0]].fill(options["fill"] + axis), fill=7)
np.pad(e, 1, "wrap")
np.pad(v, -1)
np.pad(v, 1.5)
np.pad(v, 1, "other")
np.pad(v, 1, "edge", constant_values=1)
np.pad(v, 1, "maximum", stat_length=0)
np.pad(a, (1, 2, 3))
""")
def test_padding(source):
    check(source)


@cases("""
np.packbits(m), np.packbits(i, 0), np.packbits(t.T > 0, 1, bitorder="little"), np.packbits(m[:0], 1)
np.packbits(a)
b = i.astype("u1"); np.unpackbits(b), np.unpackbits(b, 0, bitorder="little"), np.unpackbits(b[:0], 1)
b = i.astype("u1"); [np.unpackbits(b, 1, count) for count in (0, 5, -3, 40)]
np.unpackbits(i)
np.unpackbits(k.astype("u1"), count=-99)
""")
def test_bits(source):
    check(source)
