"""Linear algebra and Fourier transforms at the ends of each dtype's range, against mpmath.

Each case's values and gradients are worked out once. Scaling its inputs by a power of two then
scales them exactly, and mpmath's exponents have no limit.
"""

import itertools
from functools import cache

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from range_table_linalg import CASES, EXCUSED, SQUARE, det, inv

import ndwire.array_api as xp
from ndwire import ops
from support.numerics import COMPLEXES, INTEGERS, REALS, assert_same, double

FAMILIES = (
    *(ops.decompositions, ops.solvers, ops.products, ops.matmul),
    *(ops.einsum, ops.fft, ops.matrix_rank, ops.spectral_norm),
)
OWN_TESTS = {"matrix_rank", "fftfreq", "rfftfreq"}
STEP = mp.mpf(2) ** -50


@pytest.fixture(autouse=True)
def _precision():
    with mp.workprec(160), np.errstate(all="ignore"):
        yield


def exact(x):
    convert = mp.mpc if np.iscomplexobj(x) else mp.mpf
    return np.frompyfunc(convert, 1, 1)(double(x).astype(object))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def scaled(x, exponent, dtype):
    return np.asarray(
        np.ldexp(x.real, exponent) + 1j * np.ldexp(x.imag, exponent)
        if dtype.kind == "c"
        else np.ldexp(x.real, exponent)
    ).astype(dtype)


def fits(x, exponent, dtype):
    """Whether the largest element of `x * 2**exponent` is a normal number."""
    limits, peak = ml_dtypes.finfo(dtype), np.abs(x).max()
    return peak > 1e-9 and limits.minexp <= np.log2(peak) + exponent < limits.maxexp - 0.05


def assert_close(got, want, exponent, dtype, note):
    """Relative to the largest element. `want` is yet to be scaled by `2**exponent`."""
    back = scaled(double(got), -exponent, double(got).dtype)
    ulps = 2 if dtype.itemsize == 2 else 64 if dtype.char in "fF" else 4096
    tolerance = ulps * float(ml_dtypes.finfo(dtype).eps) * np.abs(want).max()
    assert np.abs(back - want).max() <= tolerance, f"{note}: {back} is not {want}"


@cache
def worked_out(index, is_complex):
    """The inputs, and for each output its value, a cotangent, and each input's gradient."""
    case = CASES[index]
    inputs = [x if is_complex else x.real for x in case.inputs]

    def outputs(moved=None, place=None, step=0):
        operands = [exact(x) for x in inputs]
        if step:
            operands[moved][place] += step
        return [np.asarray(each) for each in as_tuple(case.reference(*operands))]

    values = outputs()
    cotangents = [np.resize([2.0, -1, 3, 1, -2], y.shape) for y in values]
    gradients = [[np.zeros(x.shape, complex) for x in inputs] for _ in values]
    for moved, x in enumerate(inputs):
        for place, way in itertools.product(np.ndindex(x.shape), (1, 1j)[: 1 + is_complex]):
            for out, y in enumerate(outputs(moved, place, way * STEP)):
                slope = mp.re(np.sum(cotangents[out] * (y - values[out]))) / STEP
                gradients[out][moved][place] += way * float(slope)
    return inputs, [y.astype(complex) for y in values], cotangents, gradients


def flushes(dtype, on):
    """Whether subnormals may become zeros, as a GPU's do in single precision."""
    return on.device != "cpu" and ml_dtypes.finfo(dtype).maxexp == 128


def exponents(dtype, on):
    """From subnormal inputs to the largest. All are even, so that a square root scales exactly."""
    limits = ml_dtypes.finfo(dtype)
    shares = [round(limits.maxexp * share / 2) * 2 for share in (0.1, 0.3, 0.45, 0.55, 0.8)]
    lowest = limits.minexp + (16 if flushes(dtype, on) else -4)
    return [lowest, *(-k for k in shares), 0, *shares, limits.maxexp - 4, limits.maxexp - 3]


def sweep(case, inputs, dtype, on):
    """Each scale at which the inputs are exact, and the inputs at that scale."""
    for k in exponents(dtype, on):
        pairs = list(zip(inputs, case.powers, strict=False))
        operands = [scaled(x, k * power, dtype) for x, power in pairs]
        back = [
            scaled(double(y), -k * p, double(x).dtype)
            for y, (x, p) in zip(operands, pairs, strict=True)
        ]
        if all(map(np.array_equal, back, inputs)) and all(k * d % 1 == 0 for d in case.degrees):
            yield k, operands


def run(case, call, members):
    """`call(*member)` for each, as one stack if the op takes stacks."""
    if not case.stacks:
        return [as_tuple(call(*member)) for member in members]
    results = as_tuple(call(*map(np.stack, zip(*members, strict=True))))
    return list(zip(*results, strict=True))


def dtypes_of(case):
    return REALS if case.real else [*REALS, *COMPLEXES]


def reads_outputs(case):
    """Whether the gradient needs the results to be in range."""
    return case.op not in ("det", "adjugate", "svdvals", "eigvalsh") and "fft" not in case.op


cases = pytest.mark.parametrize("index", range(len(CASES)), ids=[case.op for case in CASES])


def test_every_op_is_swept_or_excused():
    names = {op.name for family in FAMILIES for op in family.OPS}
    assert names == {case.op for case in CASES} | OWN_TESTS | set(EXCUSED)


@cases
def test_values_that_fit(on, index):
    case = CASES[index]
    for dtype in dtypes_of(case):
        inputs, values, _, _ = worked_out(index, dtype.kind == "c")
        members = dict(sweep(case, inputs, dtype, on))
        if case.op == "spectral_norm":
            # It is an error for sigma to overflow.
            members = {k: x for k, x in members.items() if fits(np.array(8), k, dtype)}
        results = run(case, lambda *x: on.call(case.op, *x, **case.attrs), members.values())
        checked, rooms = 0, (0, 16 * flushes(dtype, on))
        for k, result in zip(members, results, strict=True):
            wants = list(values)
            if case.op == "slogdet":
                wants[1] = values[1] + 3 * k * np.log(2)
            for got, want, degree in zip(result, wants, case.degrees, strict=False):
                if all(fits(want, k * degree - room, got.dtype) for room in rooms):
                    assert_close(got, want, int(k * degree), got.dtype, f"{dtype} at 2**{k}")
                    checked += 1
        assert checked >= 3


@cases
@pytest.mark.slow
def test_gradients_that_fit(on, index):
    case = CASES[index]
    for dtype, out in itertools.product(dtypes_of(case), range(len(case.degrees))):
        inputs, values, cotangents, gradients = worked_out(index, dtype.kind == "c")
        if case.op == "slogdet" and not out and dtype.kind != "c":
            continue
        name, g = ops.find_op(case.op).output_names[out], cotangents[out]
        plain = [scaled(x, 0, dtype) for x in inputs]
        g_dtype = as_tuple(on.call(case.op, *plain, **case.attrs))[out].dtype
        members, below = {}, -16 if flushes(dtype, on) else -3
        for k, operands in sweep(case, inputs, dtype, on):
            if reads_outputs(case) and not all(
                fits(y, k * d, dtype) for y, d in zip(values, case.degrees, strict=True)
            ):
                continue
            if case.op == "spectral_norm" and not fits(np.array(8), k, dtype):
                continue
            degree = int(k * case.degrees[out])
            # As their docs say, the cofactors or the inverse have to fit in float64.
            if "det" in case.op and not fits(gradients[-1][0], degree - k, np.dtype(float)):
                continue
            # Those of sum(y), sum(y * y) and sum(log(y)), and those that are x's size or 1 / x's.
            for j in {0, degree, -degree, k, -k}:
                shifts = [j + degree - k * power for power in case.powers[: len(inputs)]]
                # A gradient is a sum of terms, which are given a little room.
                wants = [(g, j), *zip(gradients[out], shifts, strict=True)]
                if all(fits(x, e + room, dtype) for x, e in wants for room in (below, 3)):
                    members[k, j, *shifts] = [*operands, scaled(g, j, g_dtype)]

        def vjp(*x, name=name):
            return on.vjp(case.op, *x[:-1], cotangent={name: x[-1]}, **case.attrs)

        assert len(members) >= 3
        for (k, j, *shifts), result in zip(members, run(case, vjp, members.values()), strict=True):
            for got, want, shift in zip(result, gradients[out], shifts, strict=True):
                assert_close(got, want, shift, dtype, f"{name} of {dtype} at 2**{k}, g at 2**{j}")


def assert_each_close(got, want, rtol=1e-11):
    np.testing.assert_allclose(double(got), np.asarray(want).astype(double(got).dtype), rtol=rtol)


@pytest.mark.parametrize("side", ["rows", "columns"])
def test_rows_or_columns_at_opposite_ends(on, side):
    scales = np.ldexp(1.0, [[1000], [-1000], [0]])
    scales = scales if side == "rows" else scales.T
    for base in (SQUARE.real, SQUARE):
        x, inverse = base * scales, inv(exact(base)) / exact(scales.T)
        assert_each_close(on.call("det", x), det(exact(base)))
        assert_each_close(on.call("inv", x), inverse)
        assert_each_close(on.call("adjugate", x), inverse * det(exact(base)))
        values = scales[:, 0] * np.ones(3) if side == "rows" else np.ones(3)
        assert_each_close(on.call("solve", x, values), inverse @ exact(values))


def test_scaling_keeps_the_small_elements(on):
    x = np.array([[1e300, 1e-300], [0, 1e-300]])
    assert_each_close(on.call("inv", x), [[1e-300, -1e-300], [0, 1e300]])
    assert_each_close(on.call("solve", np.eye(2), x), x)
    assert_each_close(on.call("qr", x).R, x)
    assert_each_close(on.call("cholesky", np.diag([1e300, 1e-300])), np.diag([1e150, 1e-150]))


@pytest.mark.parametrize(
    ("op", "name", "slope"), [("qr", "R", 1), ("svd", "S", 1), ("cholesky", "out", 0.5)]
)
def test_gradients_of_a_log_determinant_with_pivots_at_opposite_ends(on, op, name, slope):
    for sizes in (np.float32([1e-25, 1e25]), np.float32([1e25, 1e-25])):
        g = 1 / np.sort(sizes)[::-1] if op == "svd" else np.diag(sizes**-slope)
        (got,) = on.vjp(op, np.diag(sizes), cotangent={name: g})
        assert_each_close(got, np.diag(slope / sizes), rtol=1e-6)


def test_cofactors_that_fit_when_partial_products_do_not(on):
    x = np.diag([1e50] * 7 + [1e-50] * 7 + [0])
    assert_each_close(on.call("adjugate", x), np.diag([0] * 14 + [1]))
    assert_each_close(on.call("adjugate", np.eye(7) * 1e50), np.eye(7) * 1e300)


@pytest.mark.parametrize("exponent", [-1060, 1021])
def test_matrices_large_enough_for_lapack(on, exponent):
    base = np.kron(np.eye(30), SQUARE.real)
    x = np.ldexp(base, exponent)
    want = 30 * mp.log(abs(det(exact(SQUARE.real)))) + 90 * exponent * mp.log(2)
    assert_each_close(on.call("slogdet", x).logabsdet, want)
    assert_same(on.call("solve", x, x[:, :5]), np.eye(90, 5), ulps=16)
    assert_same(on.call("qr", x).Q, np.linalg.qr(base).Q, ulps=16)


@pytest.mark.parametrize("dtype", [*REALS[1:], *COMPLEXES], ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 3), (2, 300, 300)], ids=["small", "tiled"])
def test_a_product_that_only_alpha_brings_into_range(on, dtype, shape):
    rng = np.random.default_rng(0)
    a, b = rng.integers(1, 4, shape) * 1.0, rng.integers(1, 4, shape[:0:-1]) * 1.0
    g = np.ones((*shape[:2], shape[1]))
    for sign in (1, -1):
        k = sign * ml_dtypes.finfo(dtype).maxexp * 3 // 4
        x, y, alpha = scaled(a, k, dtype), scaled(b, k, dtype), 0.75 * 2.0**-k
        assert_close(on.call("matmul", x, y, alpha=alpha), 0.75 * a @ b, k, dtype, "out")
        dx, dy = on.vjp("matmul", x, y, alpha=alpha, cotangent=scaled(g, k, dtype))
        assert_close(dx, 0.75 * g @ b.T, k, dtype, "dx")
        assert_close(dy, 0.75 * (a.mT @ g).sum(0), k, dtype, "dy")


def test_a_recomputed_product_leaves_its_neighbours_alone(on):
    x = np.diag([1e300, 1e-100, np.nan])[:, :2]
    assert_each_close(on.call("matmul", x, x.T, alpha=1e-300)[0, 0], 1e300)
    x = np.diag([1e-200, 1.0])
    assert_each_close(on.call("matmul", x, x, alpha=1e300), np.diag([1e-100, 1e300]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_transforms_of_the_largest_numbers(on, dtype):
    """A prime length is done as a convolution. The rows are worked on in several blocks."""
    limits, x = np.finfo(dtype), np.ones((100, 1009), dtype)
    sizes = np.resize([limits.max / 2, 1, limits.tiny * 2**20], (100, 1)).astype(dtype)
    got = double(on.call("ifft", x * sizes)) / double(sizes)
    np.testing.assert_allclose(got, np.eye(1, 1009) * x, atol=64 * limits.eps)


@pytest.mark.parametrize("op", ["fftfreq", "rfftfreq"])
@pytest.mark.parametrize("d", [1e-311, 1e306])
def test_frequencies_of_extreme_spacings(on, op, d):
    assert_each_close(on.call(op, n=1000, d=d)[:2], [0, 1 / (1000 * mp.mpf(d))], rtol=1e-12)
    assert on.call(op, n=4, d=5e-324)[0] == 0


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e300)])
def test_spectral_norm_from_vectors_of_any_length(on, dtype, size):
    for scale in (size, 1 / size):
        weight, axis = np.diag([2 * scale, scale]).astype(dtype), np.array([1, 0], dtype)
        result = on.call("spectral_norm", weight, axis * scale, eps=0.0)
        assert_each_close(result.out, np.diag([1, 0.5]), rtol=1e-6)
        result = on.call("spectral_norm", weight, axis / scale, axis * scale, power_iters=0)
        assert_each_close(result.sigma, 2 * scale, rtol=1e-6)


def test_rank_at_every_scale(on):
    base = np.array([[7.0, 7, 7], [7, 7, 7], [7, 6, 7]])
    for dtype in [*REALS, *COMPLEXES]:
        stack = np.stack([scaled(base, k, dtype) for k in exponents(dtype, on)])
        assert (on.call("matrix_rank", stack) == 2).all()
        ranks = xp.linalg.matrix_rank(on.put(stack), rtol=on.put(np.full(len(stack), 1e-6)))
        assert (ranks.numpy() == 2).all()


@pytest.mark.parametrize(
    ("op", "reference", "attrs"),
    [
        ("matmul", np.dot, {}),
        ("tensordot", np.dot, {"axes": 1}),
        ("einsum", np.dot, {"subscripts": "ij,jk"}),
        ("vecdot", lambda a, b: (a * b).sum(-1), {}),
        ("cross", lambda a, b: np.roll(a * np.roll(b, -1, 1) - np.roll(a, -1, 1) * b, -1, 1), {}),
    ],
)
def test_products_of_mixed_integers(on, op, reference, attrs):
    """Exact, and wrapped into the promoted dtype. uint64 with a signed dtype gives float64."""
    for first, second in itertools.product(INTEGERS[:4], INTEGERS[4:]):
        a, b = (
            np.resize(np.array([limits.max, limits.min, 1, limits.max - 1], limits.dtype), (3, 3))
            for limits in map(np.iinfo, (first, second))
        )
        want, got = reference(a.astype(object), b.astype(object)), on.call(op, a, b, **attrs)
        assert got.dtype == np.result_type(first, second)
        if got.dtype.kind == "f":
            assert_same(got, want.astype(float), ulps=4)
        else:
            assert not ((got.astype(object) - want) % 2 ** (8 * got.itemsize)).any()


def test_integers_are_solved_as_the_floats_that_they_round_to(on):
    a, b = np.diag([-(2**63), 2**63 - 1]), np.array([2**64 - 1, 2**63], "uint64")
    assert_each_close(on.call("solve", a, b), [-2, 1])
    assert_each_close(on.call("det", a), -(2.0**126))
    assert_each_close(on.call("svdvals", a), [2.0**63] * 2)
    assert_each_close(on.call("rfft", b), [3 * 2.0**63, 2.0**63])
    assert on.call("trace", np.diag([-128, -128]).astype("int8")) == -256


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_spaced_integers_reach_their_limits_from_a_float(on, dtype):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    for start, stop, want in [
        (0.0, most, [0, most]),
        (most, 0.5, [most, 0]),
        (float(least), most - 1, [least, most - 1]),
        (least + 1, float(most), [least + 1, most]),
    ]:
        assert on.call("linspace", start, stop, num=2, dtype=dtype).tolist() == want


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(2, 2, 2), (300, 128, 300), (1, 1024, 2048)]
)
def test_terms_that_overflow_and_cancel(on, dtype, rows, inner, columns):
    if on.device != "cpu":
        pytest.skip("only a CPU looks for overflow")
    a, b = np.zeros((rows, inner), dtype), np.zeros((inner, columns), dtype)
    a[:, :2], b[:2, 0], b[:2, 1] = 2e19, [3e19, -3e19], [2e19, -1.9e19]
    want = double(a) @ double(b)
    assert_each_close(on.call("matmul", a, b), want, rtol=1e-6)
    assert_each_close((on.put(a) @ on.put(b) + 0).numpy(), want, rtol=1e-6)
    assert_each_close(on.call("vecdot", a[0], b.T[:2]), want[0, :2], rtol=1e-6)
