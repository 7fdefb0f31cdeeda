"""Each way of saving work, against the plain way: NumPy, or the same ops one call at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ndwire
from support.numerics import BFLOAT16, assert_same, double, sample, with_singular_values
from support.servers import array

# Plans rewrite steps from 2**17 elements.
SHAPES = [(131_101,), (257, 521), (3, 2, 70_001)]
UNARY = ["negative", "abs", "square", "tanh", "sqrt", "exp", "floor", "expm1", "isnan", "erf"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "less", "copysign", "floor_divide"]
LAYOUTS = {
    "plain": lambda x: x,
    "fortran": lambda x: x.T.copy().T if isinstance(x, np.ndarray) else (+x.T).T,
    "reversed": lambda x: x[..., ::-1],
    "row": lambda x: x[(slice(0, 1),) * (x.ndim - 1)],
}
seeds = st.integers(0, 2**32)


def spoiled(rng, shape, dtype):
    x = sample(rng, shape, dtype)
    if x.dtype.kind in "fV":
        for value in (np.nan, np.inf, -np.inf, -0.0):
            x.reshape(-1)[rng.integers(x.size, size=20)] = value
    return x


def random_ops(rng, apply, values, count, names):
    """Applies ops to earlier values and numbers, repeating some, and skipping those refused."""
    done = []
    for _ in range(count):
        name = str(rng.choice(names))
        picks = [-1, *rng.integers(len(values), size=2)][
            : 3 if name == "where" else 1 + (name in BINARY)
        ]
        picks = [int(index % len(values)) for index in rng.permutation(picks)]
        number = [0.5, 3][rng.integers(2)] if len(picks) == 2 and rng.random() < 0.3 else None
        step = (
            done[rng.integers(len(done))] if done and rng.random() < 0.15 else (name, picks, number)
        )
        name, picks, number = step
        operands = [values[index] for index in picks]
        try:
            values.append(apply(name, *operands[:1], *operands[1:] if number is None else [number]))
        except ndwire.InvalidArgument:
            continue
        done.append(step)
    # So that early values are still needed when later ones are made.
    for index in rng.integers(len(values), size=3):
        values.append(apply("add", values[-1], values[index]))
    return values


@settings(max_examples=25)
@given(
    seeds,
    st.sampled_from(SHAPES),
    st.lists(
        st.sampled_from(["f4", "f4", "f8", "f2", BFLOAT16, "i8", "u1"]), min_size=2, max_size=2
    ),
    st.sampled_from(list(LAYOUTS)),
    st.booleans(),
)
def test_a_chain_gives_what_its_ops_give_one_by_one(on, seed, shape, dtypes, layout, is_plain):
    rng = np.random.default_rng(seed)
    names = [*UNARY[:6], *BINARY[:5]] if is_plain else [*UNARY, *BINARY, "where"]
    x, y = (spoiled(rng, shape, "f4" if is_plain else dtype) for dtype in dtypes)
    held = [on.put(x), LAYOUTS[layout](on.put(y)).wait()]
    local = [x, LAYOUTS[layout](y)]
    plain = random_ops(np.random.default_rng(seed), on.call, local, 9, names)
    kept = [int(rng.integers(len(plain))), len(plain) - 1]
    # A GPU compiles a chain when it comes again.
    for _ in range(1 + is_plain):
        fused = random_ops(np.random.default_rng(seed), ndwire.op, [*held], 9, names)
        fused = [fused[index] for index in kept]
        for got, index in zip(fused, kept, strict=True):
            assert_same(got.numpy(), plain[index], 0 if on.device == "cpu" else 64)


def test_a_failed_input_spares_the_rest_of_a_chain(on):
    x = on.put(np.ones(SHAPES[0]))
    bad = ndwire.op("matrix_rank", on.put([[np.nan]])) * 1.0
    good = x * 2 + 1
    spoilt = good * bad - x
    also_good = good - 5
    assert (also_good.numpy() == -2).all()
    assert (good.numpy() == 3).all()
    with pytest.raises(ndwire.InvalidArgument, match="must be finite"):
        spoilt.numpy()


def test_a_scalar_that_does_not_fit_fails_in_a_chain_too(on):
    x = on.put(np.ones(SHAPES[0], "int8"))
    with pytest.raises(ndwire.InvalidArgument, match="add: the scalar 300 does not fit"):
        (-x + 300 - x).numpy()


def test_repeated_steps_are_merged_only_if_they_are_the_same(on):
    a = sample(np.random.default_rng(0), (400, 400))
    x = on.put(a)
    scaled = [ndwire.op("matmul", x, x, alpha=alpha) for alpha in (0.0, -0.0, 2.0, 2.0)]
    sums = x.sum(0), x.sum(1), x.sum(0), (x @ x).sum(), (x @ x).T[0]
    wanted = a.sum(0), a.sum(1), a.sum(0), (a @ a).sum(), (a @ a).T[0], 2 * a @ a, 2 * a @ a
    for got, want in zip([*sums, *scaled[2:]], wanted, strict=True):
        assert_same(got.numpy(), want, 1e4)
    assert (np.signbit(scaled[0].numpy()) != np.signbit(scaled[1].numpy())).all()


VIEWS = [
    lambda x: x,
    lambda x: x[1:],
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: x.astype(x.dtype),
    lambda x: x.real,
    lambda x: x.conj(),
    lambda x: x.sum(()),
    lambda x: x + 1,
]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, len(VIEWS) - 1)), max_size=12))
def test_an_assignment_never_shows_through_an_earlier_value(on, moves):
    def play(x, snapshot):
        kept = []
        for count, (move, view) in enumerate(moves):
            if move == 0:
                kept.append(snapshot(VIEWS[view](x)))
            elif move == 1:
                x[1:] = snapshot(x[:-1])
            elif move == 2:
                x[[2, 0, 1, 3]] = snapshot(x)
            elif move == 3:
                x[::-1] = snapshot(x.T)
            elif move == 4:
                seen = snapshot(VIEWS[view](x))
                x[count % 4] = -count
                x[0, 0] = seen.sum()
            else:
                x[count % 4] = x[0] * 2
        return [x, *kept]

    start = np.arange(16.0).reshape(4, 4)
    held = on.put(start).wait()
    for got, want in zip(
        play(held.copy(), lambda x: x.copy()), play(start.copy(), np.copy), strict=True
    ):
        assert_same(got.numpy(), want)
    assert_same((held + 0).numpy(), start)


@settings(max_examples=25)
@given(
    seeds,
    st.sampled_from([(1, 5), (2, 2), (8, 8), (13, 5), (3, 40), (70, 66)]),
    st.sampled_from(["f4", "c8", "f8"]),
    st.sampled_from([None, 1e-3, 1e-7]),
    st.sampled_from([1, 1e-20, 1e20]),
    st.booleans(),
)
def test_proofs_of_full_rank_agree_with_the_svd(on, seed, shape, dtype, rtol, scale, transposed):
    """The least singular values are zero, ordinary, or within a hair of the threshold."""
    rng, count = np.random.default_rng(seed), 48 if min(shape) < 64 else 4
    relative = rtol or np.finfo(dtype).eps * max(shape)
    factors = [0, 0.5, 0.99, 0.9999, 1.0001, 1.004, 1.02, 2, 10, 0.1 / relative]
    spectra = [
        np.geomspace(1, max(relative * rng.choice(factors), 1e-30), min(shape))
        for _ in range(count)
    ]
    x = np.stack([with_singular_values(rng, scale * s, *shape, dtype) for s in spectra])
    x[0] = 0
    values = np.linalg.svdvals(double(x))
    threshold, noise = relative * values[:, :1], 8 * np.finfo("f8").eps * values[:, :1]
    held = on.put(x.swapaxes(1, 2)).mT if transposed else on.put(x)
    got = ndwire.op("matrix_rank", held, rtol=rtol).numpy()
    assert ((values > threshold + noise).sum(1) <= got).all()
    assert (got <= (values > threshold - noise).sum(1)).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "dim", "scale", "iterations"),
    [
        ((2051, 4099), "f4", 0, 1, 3),
        ((2051, 4099), "f4", 1, 1, 2),
        ((2051, 4099), "f4", 0, 1e25, 2),
        ((2051, 4099), "f4", 1, 1e-25, 2),
        ((2051, 4099), "f4", 0, 1e-11, 2),
        ((2051, 4099), "f4", 0, 1, 1),
        # Several blocks to a strip, rows too long to keep sums of, and a single column.
        ((4099, 2200), "f8", 0, 1, 2),
        ((130, 33_000), "f8", 0, 1, 2),
        ((4_200_000, 1), "f8", 0, 1, 2),
    ],
)
def test_a_large_weight_iterates_as_the_formula_does(on, shape, dtype, dim, scale, iterations):
    """From 32 MiB, two products share one pass."""
    rng = np.random.default_rng(0)
    weight = (
        rng.standard_normal(shape, dtype) * np.geomspace(1, 1e-6, shape[1], dtype=dtype) * scale
    )
    matrix, eps = np.moveaxis(double(weight), dim, 0), 1e-12 if scale > 1e-20 else 0
    u = start = rng.standard_normal(len(matrix), dtype)
    for _ in range(iterations):
        v = matrix.T @ u
        v /= np.linalg.norm(v) + eps
        u = matrix @ v
        u /= np.linalg.norm(u) + eps
    options = {"dim": dim, "power_iters": iterations, "eps": eps, "outputs": ["u", "v", "sigma"]}
    got = on.call("spectral_norm", weight, start, **options)
    for ours, want in zip(got, (u, v, u @ matrix @ v), strict=True):
        np.testing.assert_allclose(ours, want, atol=2e-5 * np.abs(want).max())
    if scale == 1:
        weight[-1, -1] = np.nan
        with pytest.raises(ndwire.InvalidArgument, match="sigma is nan"):
            on.call("spectral_norm", weight, start, **options)


CALLS = [
    ("negative", 1, {}),
    ("subtract", 2, {}),
    ("concat", 2, {"axis": 0}),
    ("sum", 1, {"axis": (0,)}),
    ("matmul", 2, {"alpha": 0.0, "transpose_y": True}),
    ("matmul", 2, {"alpha": -0.0, "transpose_y": True}),
    ("permute_dims", 1, {"axes": [1, 0]}),
    ("expand_as", 2, {}),
    ("nonzero", 1, {}),
    ("unique_values", 1, {}),
    ("spectral_norm", 1, {"outputs": ["sigma", "u"]}),
]


@given(
    seeds,
    st.sampled_from(CALLS),
    st.sampled_from([(2, 3), (3, 2), (1, 1), (0, 4), (40, 50)]),
    st.sampled_from(["f4", ">f4", "i4", "c16", BFLOAT16]),
)
def test_a_repeated_call_gives_what_a_first_one_does(on, seed, call, shape, dtype):
    """Inputs that are given by name are never taken for a repeat."""
    rng, (op, count, named) = np.random.default_rng(seed), call
    ports = [name.name for name in ndwire.ops.find_op(op).taking(count).inputs]

    def outcome(*inputs, **more):
        try:
            result = on.call(op, *inputs, **named, **more)
        except ndwire.InvalidArgument as refusal:
            return str(refusal)
        results = result if isinstance(result, tuple) else [result]
        assert all(x.flags.writeable and x.flags.c_contiguous and x.flags.aligned for x in results)
        return type(result), [(x.dtype, x.shape, x.tobytes()) for x in results]

    for turn in range(5):
        inputs = [(sample(rng, shape[::-1]) * 2).round().astype(dtype).T for _ in range(count)]
        inputs = [x.copy() for x in inputs] if turn % 2 else inputs
        assert outcome(*inputs) == outcome(**dict(zip(ports, inputs, strict=False)))


def test_a_kept_plan_serves_only_its_own_structure(on):
    x, y = np.arange(4.0), np.arange(4.0, 8.0)
    options = {"device": on.device}
    for _ in range(2):
        for names in (["a", "b"], ["b", "a"]):
            for inputs in ({"a": x, "b": y}, {"b": x, "a": y}, {"a": x[:1], "b": y.astype("f4")}):
                reply = on.raw.run(
                    [("subtract", names, ["c"])], inputs, outputs=["c"], options=options
                )
                assert_same(array(reply.outputs["c"]), inputs[names[0]] - inputs[names[1]])
        for shape in ([2, 2], [4, 1]):
            assert on.call("reshape", x, np.array(shape)).shape == tuple(shape)
        assert on.call("add", x.astype("f4"), 1.0).dtype == "f4"
        assert on.call("add", x.astype("f4"), np.array(1.0)).dtype == "f8"
