"""The array itself: views, indexing, assignment, conversion and printing."""

import numpy
import pytest

from support.numpy_cases import cases, check


@cases("""
b = a[1]; b[2] = 5; a
b = a[::-1, 1::2]; a[0] = 7; b
b = a.T; b[1] += 1; a, b
b = a.reshape(2, 6); b[1, ::2] = 0; a
b = a.T.reshape(-1); b[0] = 9; a, b
b = a[:, ::2].reshape(-1); b[1] = 9; a, b
b = a[:, ::2].ravel(); b[1] = 9; a, b
b = a.ravel(); b[5] = 9; a
b = a.T.ravel("K"); b[5] = 9; a
np.broadcast_to(v, (2, 7)).ravel("K"), np.sort(np.broadcast_to(v, (2, 7))).strides
b = np.ones((2, 3), "i4"); b[:1, :2].view("i8")[0] = 5; b
b = a.reshape(4, 3, order="F"); b[0] = 1; a, b
b = a.flatten(); b[0] = 1; a, b
b = a.copy(); b[0] = 1; a, b
b = a[[0, 1]]; b[0] = 1; a, b
b = a.T + 1; c = b.reshape(-1); c[0] = 5; b, c, b.strides
b = a.T * 2; c = b.T.reshape(-1); c[1] = 5; b, c
z.real[0] = 3; z.imag *= 2; z
r = z.T.imag; z[1] = 4j; r
z.real = a; z
a.imag[0] = 1; a
a.flat[5] = 1; a.T.flat[::5] = [7, 8]; a, a.flat[3], a.flat[2:5], a.flat[k]
a.flat = [1, 2]; a
list(a.T.flat), len(a.flat), a.flat == a[0, 0]
[row.__itruediv__(row[0]) for row in a]; a
a.shape = (2, 6); a
b = a.T; b.shape = (12,); b
b = a[:]; b.shape = -1; b[3] = 0; a, b
a[1:] = a[:-1]; a
v[:-1] += v[1:]; v
v[::-1] = v; v
a[0], a[1] = a[1], a[0]; a
v[0], v[1] = v[1], v[0]; v
a[k[:3] % 3, k[:3]] += 1; a
a[m] = 0; a
a[m] *= 2; a
a[a > 0] = a[a > 0] + 1; a
a[1:][m[1:]] = 1; a
a[m] = [1, 2]; a
t[1, :, k], t[:, k % 3, k], t[k % 2, :, k], t[..., None, k], t[:, m]
t[:, k % 3].strides, t.T[k].strides, t[..., k].strides
a[k]
a[k] = 1; a
a[3]
a[0, 0, 0]
a[1.5]
a[v]
a[m[0]]
a[k[1]][0] = 4; a
a[np.array(1)], a[np.array(1), np.array(2)], a[True], a[[]], a[..., 0, 0], a[()]
a[[k[1], 1]], a[k[1] : k[2]]
i[0] = 1.9; i[1] = a[0]; i[2, 0] = True; i
i[0, 0] = np.nan; i
np.zeros(2, np.uint8).__setitem__(0, 300)
a[0] = [1, 2]; a
a[0, 0] = [1, 2]; a
a[0] = a[1:2]; a[1] = np.ones((1, 1, 4)); a
a[0] = z[0]; a
a[0, 0] = 1j; a
np.broadcast_to(v, (2, 7)), np.broadcast_arrays(a, a[0])
np.broadcast_to(v, (2, 7))[0] = 1; v
b = np.broadcast_to(v, (2, 7)); v[0] = 1; b[:, :3]
a.diagonal(1), t.diagonal(-1, 2, 1), a.diagonal(9)
a.diagonal()[0] = 1; a
a.flags.writeable = False; a[1:][0] = 1; a
a.flags.writeable = False; a += 1; a
a.T.flags.f_contiguous, a[:, 1:].flags["C"], a[1:].base is a, a.flags.owndata, a[::2].strides
np.shares_memory(a, a.T), np.shares_memory(v[::2], v[1::2]), np.may_share_memory(a, a + 0)
np.lib.stride_tricks.sliding_window_view(a, (2, 3))
w = np.lib.stride_tricks.sliding_window_view(v, 3, writeable=True); w[1] = 0; w
np.lib.stride_tricks.as_strided(v[1:], (3, 2), (16, 8))
z.view(float), a.view(complex), f.view(np.int32), i[1:].view(np.uint8), m.view(np.int8)
b = a.view(np.int64); b[0] = 0; a
a.T.view(np.float32)
i.byteswap()
a.resize((5, 3), refcheck=False); a
a.fill(2); a
np.moveaxis(t, 0, -1), np.rollaxis(t, 2), t.swapaxes(0, 2), t.transpose(1, 0, 2), t.mT
np.flip(t), np.flip(t, (0, 2)), np.fliplr(a), np.flipud(a)
np.expand_dims(a, (0, 3)), a[None, :, None].squeeze(), np.atleast_3d(v), np.atleast_2d(1, v)
a.squeeze(0)
a.reshape(5, -1)
a.transpose(0, 0)
np.swapaxes(a, 0, 2)
e.reshape(4, 0), e.T, e[:, 1], e + 1
np.array([a[0], a[1]]), np.array([[v[0], 1], [2, v[1]]]), np.array((i[0, 0], f[0, 0]))
np.array([v, k[:2]])
np.array(a, ndmin=3), np.array(i, float), np.asarray(a) is a, np.array(a) is a
np.asfortranarray(a).strides, np.ascontiguousarray(a.T).strides, np.zeros_like(a.T).strides
np.asarray([1], copy=False)
np.zeros_like([[1, 2]]), np.ones_like(2.5), np.full_like((1, 2), 7), np.empty_like([1.0]).shape
a.astype(int), z.astype(float), a.astype(bool), a.astype(float, copy=False) is a
a.astype(int, casting="safe")
np.zeros((2, 3), int), np.ones(2, bool), np.full((2, 4), a[0]), np.full(2, 7), np.full_like(i, 1.5)
np.zeros(-1)
np.zeros(2.0)
np.ndarray((2, 3), dtype=np.float32).shape, np.empty_like(a, shape=5).shape
np.arange(5), np.arange(1, 2, 0.1), np.arange(3000), np.arange(9, -5000, -3, dtype="i4")
np.arange(0.1, 300, 0.1).tobytes(), np.arange(0.3, 900, 0.7, dtype="f4").tobytes()
np.where(m, a, 0), np.where(m, 1, 0), np.where(i, f, 2.5), np.where(m, True, i)
a.item(5), a.item(1, 2), a[0, :1].item(), a.tolist(), float(a[0, 0]), int(i[0, 0]), len(a)
bool(a)
float(v)
len(a[0, 0, ...])
list(v), list(reversed(v)), max(v), sorted(k), 3 in k
repr(a), str(a), repr(f), str(i), repr(e), repr(m), f"{v[0]:.2f}", repr(v[0]), str(a[0, 0, ...])
b = np.arange(60000.0).reshape(3, 100, 200) / 7; repr(b), str(b), repr(b[0, :, ::-1].astype("f4"))
repr(np.arange(5000)), np.array2string(np.arange(50), threshold=5, edgeitems=2)
np.shape(a), np.ndim([v, v]), np.size(a, 1), np.result_type(f, 1.0), np.isscalar(v[0])
""")
def test_arrays_act_as_numpys(source):
    check(source)


@cases("""
a + i, i / i, i // 2, f * 2.5, f * np.float64(2), f * v[0], i * 1.5, m + m, m * 1, -a, abs(z), ~m
i ** 2, a ** 2, abs(a) ** 0.5, 2 ** a, a ** -1, m ** 2, i % 3, 1 - i, 3 << abs(i)
a @ a.T, v @ v, m @ m.T, i @ a.T, t @ s
a @ a
a + v
a & a
a == None, a != "x", a > 0, k <= 2, z == z
i.astype("u1") + 300
i.astype("u1") < 300, -1 == i.astype("u8"), i.astype("u8") > i, i < 2**70, a * 2**70
np.add(a, 1, out=a) is a, a
np.multiply(a, a, a); a
np.add(a, 1, out=a, where=m); a
np.add(i, 1, dtype="f4"), np.sqrt(i), np.exp(i.astype("i1")), np.add(a, a, order="F").strides
np.add(a, 1, out=i)
np.add(a, 1, out=i, casting="unsafe")
np.add(a[0], 1, out=a)
np.add(a, 1, out=a[0])
i += 1.5; i
f += a; f
a[0] += a; a
s @= s; s
a **= 2; i //= 2; m |= i > 0; a, i, m
np.add.outer(v, k), np.add([1, 2], (3, 4)), np.sqrt(4), np.add(1, 2, out=...)
numpy.exp(a), numpy.add(numpy.ones(4), a), numpy.ones(4) * a, numpy.transpose(a), numpy.float32(2) * f
x = v[0]; y = x; x += 1; x, y, v
x = v[0]; v[0] = 9; x
isinstance(v[0], float), isinstance(k[0], np.integer), isinstance(v[0], np.ndarray), {k[0]: 1}[3]
round(v[0], 2), v[0].real, z[0, 0].imag, v[0].astype(int), k[0] * [1], list(range(k[0])), v[0].is_integer()
""")
def test_operators_and_ufuncs_act_as_numpys(source):
    check(source)


@cases("""
a.setflags(uic=True)
np.__array_namespace_info__().dtypes(device=a.device, kind="real floating")
a.device == np.__array_namespace_info__().default_device(), a.device in np.__array_namespace_info__().devices()
""")
def test_rare_options_and_inspection(source):
    check(source)


@pytest.mark.parametrize(
    ("release", "source"),
    [
        ("2.4.0", "np.array([[1, 2]], ndmax=2), np.array([[1, 2], [3]], object, ndmax=1).shape"),
        ("2.4.0", "np.array([[1, 2]], ndmax=1)"),
        ("2.5.0", "[np.sort(x, descending=True) for x in (n, i, m, z + n, k.astype('u1'))]"),
        ("2.5.0", "[np.argsort(x, 0, stable=True, descending=True) for x in (n, i, m, z + n)]"),
        ("2.5.0", "a.T.sort(descending=True); a, np.sort(v, descending=False)"),
        ("2.5.0", "np.sort(a, kind='stable', descending=True)"),
        ("2.5.0", "np.lib.stride_tricks.as_strided(v[:2], (2,), (24,), check_bounds=True)"),
        ("2.5.0", "np.lib.stride_tricks.as_strided(v, (9,), (8,), check_bounds=True)"),
    ],
)
def test_options_of_later_releases(release, source):
    if numpy.lib.NumpyVersion(numpy.__version__) < release:
        pytest.skip(f"it came in NumPy {release}")
    check(source)
