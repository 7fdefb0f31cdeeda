"""Joining and splitting."""

from support.numpy_cases import cases, check


@cases("""
np.concatenate([a, i, f]), np.concat((a, m), axis=-1), np.concatenate([a, v, 1], None)
np.concatenate([f, 2.5], axis=None), np.concatenate([[1, 2], [3.5]]), np.concatenate([e, a])
np.concatenate(t), np.concatenate(t, 1), np.concatenate(t, None), np.concatenate(a)
np.concatenate([a, a], dtype="f4"), np.concatenate([a, a], dtype=int, casting="unsafe")
np.concatenate([a, a], dtype=int)
np.concatenate([v, k], out=(o := np.zeros(14, "f4"))) is o, o
np.concatenate([v, k], out=np.zeros(13))
np.concatenate([a, v])
np.concatenate([a, s], 1)
np.concatenate([a, a], 2)
np.concatenate([v[0], v[1]])
np.concatenate([])
np.concatenate(x for x in a)
np.concatenate([a.T, a.T]).strides, np.concatenate([a.T, a.T.copy()], 1).strides
b = np.concatenate([a]); b[0] = 0; a, b
np.concatenate([v[j % 7 :] for j in range(300)])
np.stack([a, i]), np.stack([a, a], -1), np.stack(t, 2), np.stack([v[0], 2]), np.stack([[1], [2]])
np.stack([a, s])
np.stack([a, a], 3)
np.stack([v, v], 1, np.zeros((7, 2))), np.stack([a.T, a.T]).strides
np.vstack([a, s[0], [1, 2, 3, 4]]), np.vstack(a), np.vstack(t), np.vstack(v), np.vstack([1, 2])
np.hstack([v, 1, k]), np.hstack([a, i]), np.hstack(a), np.hstack(t), np.hstack([f[0], 1.0])
np.hstack([])
np.dstack([v, k]), np.dstack([a, i]), np.dstack([t, t]), np.dstack(t)
np.column_stack([v, k]), np.column_stack([a, [1, 2, 3]]), np.column_stack([1, v[0]])
np.append(a, 1), np.append(f, 1.0), np.append(a, s, 0), np.append([], v), np.append([1], [2])
np.append(a, v, 0)
np.block([[a, i], [s, s]]), np.block([v, 1]), np.block([[v], [k]]), np.block(a), np.block([[[v]]])
np.block([[1, 2], [3, 4]]), np.block([t, t])
np.block([[a], a])
np.block([(a, a)])
np.block([[a], []])
np.unstack(t, axis=1), np.unstack(v)
np.split(v, [2, 5, 20]), np.split(a, 2, 1), np.array_split(v, 3), np.array_split(a, k[:3], -1)
np.split(v, 2)
np.array_split(v, 0)
np.hsplit(a, 2), np.hsplit(v, [3]), np.vsplit(s, 2), np.dsplit(t, [1])
np.dsplit(a, 2)
np.split(a, 2, 1)[1][:] = 0; np.unstack(a)[0][0] = 5; a
""")
def test_joining(source):
    check(source)
