"""Whatever a program is given, it does what the untraced function does, or names the argument."""

import functools
import gc
import logging
import math
import threading
import weakref
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from decimal import Decimal
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from ndwire._transforms import program as programs
from support.servers import eventually

X = np.array([1.0, -2.0, 3.0])
RATE = 2.0
Pair = namedtuple("Pair", "w b")


class Model:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def forward(self, x):
        return self.w * x

    __call__ = forward


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


class Hidden(Model):
    """It lies to pickle and to dicts."""

    def __getstate__(self):
        return {}

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@dataclass
class Params:
    w: object
    b: object = None


@dataclass(frozen=True, slots=True)
class Frozen:
    w: object
    name: str = "layer"


@dataclass(eq=False)
class Layer:
    w: object


@dataclass
class Derived:
    w: object
    b: object = field(init=False)

    def __post_init__(self):
        self.w = self.w + 1
        self.b = "set"


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def plain(value):
    """A result in a form that `==` compares exactly, with its types."""
    if isinstance(value, ndwire.RemoteArray | np.ndarray):
        return str(value.dtype), repr(np.asarray(value).tolist())
    slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ())}
    named = {**getattr(value, "__dict__", {}), **slots}
    extras = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    if isinstance(value, dict | MappingProxyType):
        items = list(value.items())
    elif isinstance(value, list | tuple | deque):
        items = value
    elif named:
        items = ()
    else:
        return repr(value)
    return type(value), extras, [*map(plain, items)], {k: plain(v) for k, v in named.items()}


def counted(f):
    """The program of f, and a list with an entry for each trace."""
    traces = []

    @functools.wraps(f)
    def noted(*args, **kwargs):
        traces.append(None)
        return f(*args, **kwargs)

    return ndwire.program(noted), traces


def cyclic(kind):
    def make(w):
        model = kind(w=w)
        model.parent = Model(children=[model])
        model.me = model
        return model

    return make


HOLDERS = {
    "dict": lambda w: Model(w=w),
    "slots": Slotted,
    "hidden": lambda w: Hidden(w=w),
    "cyclic": cyclic(Model),
    "cyclic dataclass": cyclic(Params),
    "dataclass": Params,
    "namespace": lambda w: SimpleNamespace(w=w),
    "busy": lambda w: Model(w=w, lock=threading.Lock(), log=logging.getLogger("model"), xp=xp),
}


@pytest.mark.parametrize("weight", ["remote", "local", "float", "int"])
@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_change_to_an_object_is_seen(remote, make, weight):
    def f(m, x):
        return m.w * x

    step, traces = counted(f)
    x = remote.put(X)
    m = make({"remote": remote.put(X), "local": X.copy(), "float": 0.5, "int": 3}[weight])
    assert plain(step(m, x)) == plain(step(m, x)) == plain(f(m, x))
    assert len(traces) == 1
    m.w = m.w * 10
    assert plain(step(m, x)) == plain(f(m, x))
    m.w += 1
    assert plain(step(m, x)) == plain(step(x=x, m=m)) == plain(f(m, x))


def test_changes_deep_inside_an_object_are_seen(remote):
    class Net(Model):
        gain = 1

    def f(m, x):
        y = x * m.layers[0].table["w"] * m.gain * len(m.tags) + m.strided.sum() + m.raw[0]
        return -y if m.mode == "negate" else y

    table = {"w": remote.put(X)}
    m = Net(layers=[Model(table=table)], mode="", tags={"a"}, raw=bytearray(1), client=remote)
    m.strided = np.ones((4, 4), "float32")[::2, ::3]
    (step, traces), x = counted(f), remote.put(X)
    changes = [
        lambda: None,
        lambda: table.update(w=x + 1),
        lambda: table["w"].fill(7),
        lambda: setattr(m, "mode", "negate"),
        lambda: m.tags.add("b"),
        lambda: m.strided.fill(2),
        lambda: m.raw.insert(0, 9),
        lambda: setattr(Net, "gain", 5),
    ]
    for change in changes:
        change()
        assert plain(step(m, x)) == plain(step(m, x)) == plain(f(m, x))
    assert len(traces) == len(changes)


@pytest.mark.parametrize("kind", [Model, Params, Derived])
def test_an_object_that_never_changes_is_used_as_it_is(remote, kind):
    m = kind(w=remote.put(2.0))
    m.b, m.local = 4.0, np.eye(3) * 2
    names = {id(m): 3}

    def f(m, x):
        y = x @ np.linalg.inv(m.local) * math.sqrt(m.b)
        return y * float(m.w) * names[id(m)]

    (step, traces), x = counted(f), remote.put(X)
    assert plain(step(m, x)) == plain(f(m, x))
    traces.clear()
    assert plain(step(m, x + 1)) == plain(f(m, x + 1))
    assert not traces


def test_objects_that_take_turns_are_each_traced_once(remote):
    step, traces = counted(lambda m, x: m.w * x)
    layers = [Model(w=remote.put(float(k))) for k in range(3)]
    assert [step(m, X).tolist()[0] for m in layers * 2] == [0, 1, 2] * 2
    assert len(traces) == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda m: ndwire.program(m.forward),
        ndwire.program,
        lambda m: ndwire.program(functools.partial(Model.forward, m)),
        lambda m: ndwire.program(Model.forward).__get__(m),
        lambda m: lambda x, call=ndwire.program(lambda g, x: g(x)): call(m.forward, x),  # noqa: B008
        lambda m: ndwire.program(
            ndwire.grad(functools.partial(lambda m, x: m(x * x / 2).sum(), m))
        ),
    ],
    ids=["bound", "callable", "partial", "method", "argument", "grad"],
)
def test_self_and_a_partials_arguments_are_arguments(remote, make):
    m = Model(w=remote.put(2.0))
    step = make(m)
    assert step(X).tolist() == (2 * X).tolist()
    m.w = m.w * 10
    assert step(X).tolist() == (20 * X).tolist()


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda v: v, lambda v: v),
        (lambda v: Model(w=v), lambda m: m.w),
        (Frozen, lambda m: m.w),
        (lambda v: frozenset([v]), lambda s: min(s)),
        (lambda v: {v}, lambda s: min(s)),
        (lambda v: {v: None}, lambda d: min(d)),
        (lambda v: {(v,): None}, lambda d: min(d)[0]),
        (lambda v: Decimal(v), lambda d: float(d)),
    ],
)
def test_arguments_that_are_equal_but_differ(remote, wrap, read):
    def f(held, x):
        return x * read(held)

    step, x = ndwire.program(f), remote.put([True])
    for value in (1, 1.0, True, 0.0, -0.0, 0, False) * 2:
        assert plain(step(wrap(value), x)) == plain(f(wrap(value), x))


CONTAINERS = {
    "namedtuple": lambda w: Pair(w, None),
    "None": lambda w: [None, {"w": w, "b": None}],
    "OrderedDict": lambda w: OrderedDict(z=w, a=None),
    "defaultdict": lambda w: defaultdict(list, w=w),
    "deque": lambda w: deque([w], 4),
    "mappingproxy": lambda w: MappingProxyType({"w": w}),
    "UserDict": lambda w: UserDict(w=w),
    "ChainMap": lambda w: ChainMap({}, {"w": w}),
    "namespace": lambda w: SimpleNamespace(w=w, name="n", depth=2),
    "dataclass": lambda w: Params([Frozen(w)]),
    "frozen": Frozen,
    "post_init": lambda w: Derived(w - 1),
    "subclass": lambda w: Named("n", w=w),
    "odd keys": lambda w: {(0, "w"): w},
}


def weight_in(tree):
    if isinstance(tree, ndwire.RemoteArray):
        return tree
    parts = tree.values() if hasattr(tree, "values") else tree if hasattr(tree, "count") else None
    return weight_in(tree.w if parts is None else next(p for p in parts if p is not None))


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_go_in_and_come_out_with_one_trace(remote, make):
    def f(tree, x):
        return tree, make(weight_in(tree) * x)

    step, traces = counted(f)
    for k in (1, 2):
        tree = make(remote.put(X * k))
        assert plain(step(tree, X)) == plain(f(tree, X))
    assert len(traces) == 1


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_a_gradient_has_the_form_of_its_container(remote, make):
    gradient = ndwire.grad(lambda tree: (weight_in(tree) ** 2).sum())
    tree, want = make(remote.put(X)), plain(make(remote.put(2 * X)))
    assert plain(gradient(tree)) == plain(ndwire.program(gradient)(tree)) == want
    constant = ndwire.grad(lambda w: (weight_in(ndwire.stop_gradient(make(w))) * w).sum())
    assert constant(X).tolist() == X.tolist()


def test_a_float_in_a_dataclass_has_a_gradient(remote):
    got = ndwire.grad(lambda p: (p.w * p.b).sum())(Params(X, 0.5))
    assert (got.w.tolist(), float(got.b)) == ([0.5] * 3, 2)


def test_a_dict_that_is_its_own_attributes(remote):
    got = ndwire.program(lambda d: Dotted(y=d.w + d["w"]))(Dotted(w=X))
    assert got.y is got["y"]
    assert got.y.tolist() == (2 * X).tolist()


def test_the_order_of_a_dict_and_of_keywords_counts(remote):
    step = ndwire.program(lambda d, **more: xp.stack([*d.values(), *more.values()]))
    a, b = remote.put(1), remote.put(2)
    assert step({"a": a, "b": b}, f=a, self=b).tolist() == [1, 2, 1, 2]
    assert step({"b": b, "a": a}, self=b, f=a).tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: xp.zeros(n) + x.sum(),
        lambda x, n: xp.ones((n, 2)),
        lambda x, n: x.reshape(n, -1),
        lambda x, n: x[:n],
        lambda x, n: xp.arange(n),
        lambda x, n: sum(x * i for i in range(n)),
        lambda x, n: x.repeat(n),
        lambda x, n: ndwire.grad(lambda x, n: x.reshape(n, -1)[0].sum())(x, n),
    ],
)
def test_a_numpy_integer_may_be_a_shape(remote, f):
    (step, traces), x = counted(f), remote.put(np.arange(6.0))
    for _ in range(2):
        traces.clear()
        for n in (np.int64(2), np.int64(3), np.uint8(2)):
            assert plain(step(x, n)) == plain(f(x, n))
    assert not traces


def test_a_numpy_integer_that_is_an_operand_is_traced_once(remote):
    step, traces = counted(lambda x, i: x[i] * i)
    assert [float(step(X, i)) for i in np.arange(3)] == [0, -2, 6]
    assert len(traces) == 1


def assigns(m, x):
    m.w = m.w * x
    return m.w.sum()


def updates(m, x):
    m.w *= x


def counts(m, x):
    m.b += 1
    return x * m.b


def assigns_and_fails(m, x):
    m.w = m.w * x
    return 1 / m.b


@pytest.mark.parametrize("kind", [Model, Params, SimpleNamespace])
@pytest.mark.parametrize("f", [assigns, updates, counts, assigns_and_fails])
def test_a_function_that_changes_an_object(remote, kind, f):
    def history(step):
        m, seen = kind(w=remote.put(X), b=0), []
        for turn in range(4):
            m.b *= turn % 2
            try:
                seen.append(plain((step(m, remote.put(X)), m)))
            except ZeroDivisionError:
                seen.append(plain(m))
        return seen

    assert history(ndwire.program(f)) == history(f)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.random.default_rng(0), lambda rng: rng.normal()),
        (lambda: np.random.default_rng(0).normal, lambda normal: normal()),
        (lambda: iter(range(9)), next),
        (lambda: (k for k in range(9)), next),
    ],
)
def test_an_argument_with_a_state_of_its_own_moves_on(remote, make, draw):
    step, ours, theirs = ndwire.program(lambda source, x: x + draw(source)), make(), make()
    for _ in range(3):
        assert step(ours, X).tolist() == (X + draw(theirs)).tolist()


def test_results_that_are_objects_or_local_arrays(remote):
    step = ndwire.program(lambda x: (Model(w=x * 2, parts=[Slotted(x)]), np.zeros(2)))
    first, second = step(X)[0], step(-X)[0]
    assert (first.w.tolist(), second.parts[0].w.tolist()) == ((2 * X).tolist(), (-X).tolist())
    step = ndwire.program(lambda x: (x, np.zeros(2), {1}, Model(tags=[])))
    for _ in range(3):
        _, local, members, model = step(X)
        assert (local.tolist(), members, model.tags) == ([0, 0], {1}, [])
        local += 1
        members.clear()
        model.tags.append("seen")


@pytest.mark.parametrize("kind", [Model, Params])
def test_an_object_that_holds_itself_may_be_returned(remote, kind):
    m, step = cyclic(kind)(remote.put(X)), ndwire.program(lambda m: (m, m.w + 1))
    for _ in range(2):
        same, y = step(m)
        assert (same is m, y.tolist()) == (True, (X + 1).tolist())


def test_an_inner_program_takes_an_object_of_the_outer_ones_arrays(remote):
    inner = ndwire.program(lambda m, x: m.w * x)
    outer = ndwire.program(lambda x: inner(Model(w=x + 1), x))
    gradient = ndwire.grad(lambda w: inner(Model(w=w), X).sum())
    for x in (X, 2 * X):
        assert outer(x).tolist() == ((x + 1) * x).tolist()
        assert gradient(x).tolist() == X.tolist()


def scaled(x):
    return x * RATE


def test_a_variable_that_is_rebound_is_seen(remote, monkeypatch):
    offset, traces = remote.put(1.0), 0

    @ndwire.program
    def step(x):
        nonlocal traces
        traces += 1
        return scaled(x) + offset

    assert [step(x).sum().item() for x in (X, X[:1], X, X[:1])] == [7, 3, 7, 3]
    offset = offset + 9
    assert float(step(X[:1])[0]) == 12
    monkeypatch.setitem(globals(), "RATE", 5.0)
    assert float(step(X[:1])[0]) == float(step(X[:1])[0]) == 15
    assert traces == 4


def test_errors_name_the_argument(remote):
    x, loop = remote.put(X), []
    loop.append(loop)

    def both(m, w):
        w += 1

    def through(m, w):
        m.w += 1

    for f, arguments, message in [
        (lambda x, rate: x if rate > 0 else -x, [x, 0.5], "cannot be read.* argument 'rate';"),
        (lambda x, log: log.append(1), [x, []], "assign into .* argument 'log'"),
        (lambda x, d: d["new"], [x, defaultdict(int)], "assign into .* argument 'd'"),
        (lambda *parts: parts[1].rotate(), [x, deque([x, X])], "argument at position 1"),
        (lambda x, local: local.fill(0), [x, X.copy()], "local array in place.* 'local'"),
        (lambda x, text: x, [x, np.array(["a"])], "argument 'text': the dtype"),
        (lambda x, loop: x, [x, loop], "argument 'loop' holds itself"),
        (both, [Model(w=x), x], "passed twice.* argument 'w'"),
        (through, [Model(w=(y := x + 0)), y], "passed twice.* argument 'w'"),
    ]:
        with pytest.raises(ndwire.InvalidArgument, match=message):
            ndwire.program(f)(*arguments)
    for argument, message in [
        (Model(w=x), r"dataclasses \(in the argument 'p'"),
        (Params(x, np.arange(2)), r"no gradient \(in the argument 'p'"),
        (loop, "argument 'p' holds itself"),
    ]:
        with pytest.raises(ndwire.InvalidArgument, match=message):
            ndwire.grad(lambda p: p.w.sum())(argument)
    with pytest.raises(ndwire.InvalidArgument, match="stop_gradient cannot reach"):
        ndwire.grad(lambda w: ndwire.stop_gradient(Model(w=w)).w.sum())(x)
    assert x.tolist() == X.tolist()


def test_traces_are_bounded_by_size(remote, monkeypatch):
    monkeypatch.setattr(programs, "_CACHE_BYTES", 1 << 20)
    step, traces = counted(lambda x, k: x + np.full(40_000, k))
    for k in (0, 1, 0, 2, 0, 3, 0, 4, 0):
        assert step(1.0, k)[0].item() == 1 + k
    assert len(traces) == 5
    step(1.0, 1)
    assert len(traces) == 6


@pytest.mark.parametrize("transform", [ndwire.program, ndwire.grad])
def test_no_cycle_keeps_an_array_on_the_server(remote, transform):
    def use():
        w, x = remote.put(X), remote.put(X)
        transform(lambda x, n: (x * w)[:n].sum())(x, np.int64(2)).wait()
        return weakref.ref(w._value), weakref.ref(x._value)

    gc.disable()
    try:
        assert [ref() for ref in use()] == [None, None]
    finally:
        gc.enable()


def test_a_program_lets_go_of_arrays_that_its_arguments_have_dropped(remote):
    step, m, kept = ndwire.program(lambda m, x: m.w * x), Model(), []
    for k in range(4):
        m.w, passing = remote.put(X + k), Model(w=remote.put(X))
        remote.get(step(m, X), step(passing, X))
        kept += [weakref.ref(m.w._value), weakref.ref(passing.w._value)]
    eventually(lambda: (gc.collect(), sum(ref() is not None for ref in kept))[1] == 2)


def test_a_dataclass_that_compares_by_identity_keeps_it(remote):
    layer, x = Layer(remote.put(X)), remote.put(X)
    frozen, local = {layer: 5}, Layer(X)
    for f, arguments in [
        (lambda a, x: x * frozen.get(a, 2), (layer, x)),
        (lambda a, b, x: x * (2 if a is b else 3), (layer, layer, x)),
        (lambda a, x: x * (2 if isinstance(a.w, np.ndarray) else 3), (local, x)),
    ]:
        assert ndwire.program(f)(*arguments).tolist() == f(*arguments).tolist()


def test_changes_behind_a_function_or_a_module_that_is_an_argument(remote):
    model, settings, x = Model(w=remote.put(X)), ModuleType("settings"), remote.put(X)

    def layer(x):
        return model.w * x * layer.gain

    def f(g, module, x):
        return g(x) * module.scale

    layer.gain, settings.scale, traced = 1, 1, ndwire.program(f)
    for owner, name in [(model, "w"), (layer, "gain"), (settings, "scale")]:
        for _ in range(2):
            assert traced(layer, settings, x).tolist() == f(layer, settings, x).tolist()
            setattr(owner, name, getattr(owner, name) * 10)
