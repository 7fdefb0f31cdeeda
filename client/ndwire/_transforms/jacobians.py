"""Derivatives of functions whose results are arrays: `vjp`, `jvp`, `jacobian` and `hessian`.

Ops have only gradient rules. A backward pass is linear in its cotangents, so its own backward pass
is the forward derivative.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from ndwire._arrays.operands import to_source
from ndwire._arrays.recording import Recorder
from ndwire._arrays.values import Source, Value
from ndwire._transforms.bodies import refusal
from ndwire._transforms.gradients import ForwardPass, backward, split_aux, watching
from ndwire._transforms.signatures import is_array
from ndwire._transforms.transforms import Transformed
from ndwire._transforms.trees import (
    Mismatch,
    RecordFilter,
    Structure,
    flatten,
    leaf_paths,
    match,
    unflatten,
)
from ndwire._transforms.vmap import Batch, is_operand, maker_for
from ndwire.errors import Error, error, quote, within
from ndwire.graph.tangents import generic_cotangent
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.spec import Spec, result_dtype

_Linear: TypeAlias = Callable[[Sequence[Source]], list[Value]]
"""Records a linear map, from a source for each of some values to a value for each of others."""


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `f(*primals)`, and a function that multiplies a cotangent by f's Jacobian there.

    That function takes a cotangent with the structure and shapes of f's result, and returns a tuple
    with a gradient for each primal. It can be called many times, and f is not run again.

    Args:
        f: A function that returns an array, or nested containers and dataclasses of them.
        primals: Its arguments, which are such trees too.
        has_aux: Whether f returns a pair `(result, aux)`. `aux` is then returned third.

    Example:
        y, pull = ndwire.vjp(lambda x: x * x, client.put(np.array([1.0, 2.0])))
        assert pull(np.array([1.0, 10.0]))[0].tolist() == [2, 40]
    """
    point = _Linearised("vjp", f, primals, {}, tuple(range(len(primals))), has_aux)

    def pull(cotangent: Any) -> Any:
        """Returns the gradient of each primal, for a cotangent of the result."""
        cotangents = point.sources("cotangent", cotangent, point.structure, point.slots)
        return point.forward.trees(point.pull(cotangents))

    return point.result, pull, *point.aux


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `f(*primals)`, and its derivative in the direction of the tangents.

    Args:
        f: A function that returns an array, or nested containers and dataclasses of them.
        primals: A tuple or a list of its arguments, which are such trees too.
        tangents: The same, with the primals' structures and shapes.
        has_aux: Whether f returns a pair `(result, aux)`. `aux` is then returned third.

    Example:
        x = client.put(np.array([1.0, 2.0]))
        y, slope = ndwire.jvp(lambda x: x * x, (x,), (np.array([1.0, 10.0]),))
        assert slope.tolist() == [2, 40]
    """
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, tuple | list):
            raise refusal("jvp", f"{name} must be a tuple or a list, not {quote(given)}")
    point = _Linearised("jvp", f, tuple(primals), {}, tuple(range(len(primals))), has_aux)
    forward = point.forward
    sources = point.sources("tangents", tangents, forward.structure, forward.slots)
    slopes, recorder = iter(point.transposed()(sources)), Recorder(forward.session)

    def slope(leaf: Any, output: Source) -> Any:
        varies = is_inexact(output.spec.dtype)
        value = next(slopes) if varies else recorder.value(recorder.term(output).zeros())
        return maker_for(leaf, forward.make)(value)

    return point.result, point.tree(slope), *point.aux


def jacobian(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """Returns a function that computes the derivative of each of f's results by each argument.

    A Jacobian has the result's axes, and then the argument's. With trees, it is the result's tree
    with the argument's tree at each leaf. It takes one batched pass, forward if f has fewer inputs
    than outputs, and otherwise backward.

    Args:
        f: A function that returns a float or complex array, or a tree of them.
        argnums: As in `grad`.
        has_aux: Whether f returns a pair `(result, aux)`. The new function then returns
            `(jacobian, aux)`.
        holomorphic: Promises that f is, which is needed if both its arguments and its results are
            complex.

    Example:
        x = client.put(np.array([1.0, 2.0]))
        assert ndwire.jacobian(lambda x: x * x[0])(x).tolist() == [[2, 0], [2, 1]]
    """
    return _Jacobian(jacobian, f, argnums, has_aux, holomorphic)


def hessian(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """Returns a function that computes f's second derivatives: the Jacobian of its Jacobian.

    The arguments are those of `jacobian`.

    Example:
        x = client.put(np.array([1.0, 2.0]))
        assert ndwire.hessian(lambda x: x[0] ** 2 * x[1])(x).tolist() == [[4, 2], [2, 0]]
    """
    return _Hessian(hessian, f, argnums, has_aux, holomorphic)


class _Linearised:
    """A call of a function, with the linear maps between its arguments' changes and its results'.

    The maps cover the results that are float or complex, which are its `outputs`.
    """

    def __init__(
        self,
        name: str,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        argnums: int | tuple[int, ...],
        has_aux: bool,
    ) -> None:
        if not callable(f):
            raise refusal(name, f"{quote(f)} is given where a function is needed")
        self._name, self.forward = name, ForwardPass(f, args, kwargs, argnums)
        self._leaves: list[Any] = []
        session = self.forward.session
        with self.forward.watching() as arguments:
            self.result, self.aux = split_aux(f(*arguments, **kwargs), has_aux)
            self.structure = flatten(self.result, self._leaves, RecordFilter(is_array))
            self._sources = [
                to_source(session, x, "a result") if is_operand(x) else None for x in self._leaves
            ]
        if not any(self._sources):
            raise refusal(name, f"the function must return arrays, not {quote(self.result)}")
        self.slots = [x.spec if x and is_inexact(x.spec.dtype) else None for x in self._sources]
        """For each leaf of the result, its spec if it is an output."""
        self.outputs = list(filter(None, self.slots))

    def tree(self, make: Callable[[Any, Source], Any]) -> Any:
        """Builds a tree like the result, with `make(leaf, source)` for each array and number."""
        pairs = zip(self._leaves, self._sources, strict=True)
        return unflatten(self.structure, iter([make(leaf, x) if x else leaf for leaf, x in pairs]))

    def sources(
        self, name: str, tree: Any, structure: Structure, slots: Sequence[Spec | None]
    ) -> list[Source]:
        """Checks a tree of tangents or cotangents, and converts each to the dtype of its slot."""
        try:
            leaves = match(tree, structure)
        except Mismatch as cause:
            raise refusal(self._name, cause.describe(name, "its value")) from None
        recorder = Recorder(self.forward.session)
        sources: list[Source] = []
        for leaf, slot, path in zip(leaves, slots, leaf_paths(structure), strict=True):
            if not slot:
                continue
            try:
                term = recorder.term(to_source(recorder.session, leaf, f"{name}{path}"))
            except Error as cause:
                raise within(self._name, cause) from None
            if term.shape != slot.shape or (term.is_complex and slot.dtype.kind != "c"):
                raise refusal(self._name, f"{name}{path} must match {slot}, but is {term}")
            sources.append(recorder.value(term.astype(slot.dtype)))
        return sources

    def pull(self, cotangents: Sequence[Source]) -> list[Value]:
        """Records the gradient of each variable, for a cotangent of each output."""
        return self.forward.gradients(list(zip(self.outputs, cotangents, strict=True)))

    def transposed(self) -> _Linear:
        """Makes the map from a tangent of each variable to one of each output."""
        if self.forward.has_open_loops(self.outputs):
            return lambda tangents: self.forward.tangents(self.outputs, tangents)
        session = self.forward.session
        recorder = Recorder(session)
        cotangents = [
            recorder.value(generic_cotangent(recorder, x, seed))
            for seed, x in enumerate(self.outputs)
        ]
        del recorder
        with watching(session, cotangents) as tape:
            gradients = [x.spec for x in self.pull(cotangents)]
        return lambda tangents: backward(
            session, tape, list(zip(gradients, tangents, strict=True)), cotangents, checks=False
        )


class _Jacobian(Transformed):
    """The function that `jacobian` returns."""

    __slots__ = ("_argnums", "_has_aux", "_holomorphic")

    def __init__(
        self,
        transform: Callable[..., Any],
        f: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool,
        holomorphic: bool,
    ) -> None:
        if not callable(f):
            raise refusal(transform.__name__, f"{quote(f)} is given where a function is needed")
        self._argnums = argnums if isinstance(argnums, int) else tuple(argnums)
        self._has_aux, self._holomorphic = has_aux, holomorphic
        super().__init__(transform, f, self._argnums, has_aux, holomorphic)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._differentiate(self.f, args, kwargs)

    def _differentiate(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name = self._transform.__name__
        point = _Linearised(name, f, args, kwargs, self._argnums, self._has_aux)
        forward, recorder = point.forward, Recorder(point.forward.session)
        inputs, outputs = [x.spec for x in forward.variables], point.outputs
        is_forward = self._goes_forward(inputs, outputs, forward.has_open_loops(outputs))
        linear, domain = (point.transposed(), inputs) if is_forward else (point.pull, outputs)
        edges = list(pairwise(accumulate((x.size for x in domain), initial=0)))
        images = list(map(recorder.term, _apply_to_basis(recorder, linear, domain, edges)))
        rows = iter(enumerate(outputs))

        def blocks(leaf: Any, source: Source) -> Any:
            if not is_inexact(source.spec.dtype):
                raise error("NO_GRADIENT", f"a result is {source.spec}, which has no {name}")
            (row, y), values = next(rows), []
            for column, x in enumerate(inputs):
                if is_forward:
                    block = images[row].cut(0, *edges[column]).move(0, -1)
                else:
                    block = images[column].cut(0, *edges[row])
                    block = block.conj() if self._holomorphic else block
                dtype = result_dtype(x, y)
                values.append(recorder.value(block.reshape((*y.shape, *x.shape)).astype(dtype)))
            return forward.trees(values, lambda leaf, value, make: maker_for(leaf, make)(value))

        tree = point.tree(blocks)
        return (tree, *point.aux) if self._has_aux else tree

    def _goes_forward(
        self, inputs: Sequence[Spec], outputs: Sequence[Spec], has_open_loops: bool
    ) -> bool:
        """Chooses the direction whose basis is smaller, of those in which a real one is enough.

        A loop of unknown length has only the forward one.
        """
        takes, gives = ([x.dtype.kind == "c" for x in side] for side in (inputs, outputs))
        name = self._transform.__name__
        if self._holomorphic and not all(takes + gives):
            raise refusal(name, "with holomorphic=True, the arguments and results must be complex")
        if any(takes) and any(gives) and not self._holomorphic:
            raise refusal(
                name,
                "a complex function of complex arguments needs holomorphic=True; if it is not "
                "holomorphic, use jvp or vjp, or pass the real and imaginary parts",
            )
        if any(takes) != any(gives):
            return any(gives)
        return has_open_loops or sum(x.size for x in inputs) < sum(y.size for y in outputs)


class _Hessian(_Jacobian):
    """The function that `hessian` returns."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        first = _Jacobian(self._transform, self.f, self._argnums, self._has_aux, self._holomorphic)
        return self._differentiate(first, args, kwargs)


def _apply_to_basis(
    recorder: Recorder, linear: _Linear, domain: Sequence[Spec], edges: Sequence[tuple[int, int]]
) -> list[Value]:
    """Applies a linear map to every unit vector of its domain, and stacks each of its results.

    `edges` has the start and the stop of each part of the domain, among all of its elements.
    """
    count = edges[-1][1] if edges else 0
    batch = Batch(recorder.session, count)
    units = [
        batch.recorder("eye", n_rows=count, n_cols=x.size, k=-start, dtype=x.dtype)
        for x, (start, _) in zip(domain, edges, strict=True)
    ]
    items = [batch.item(u.reshape((count, *x.shape))) for u, x in zip(units, domain, strict=True)]
    del units
    with batch.tracing():
        batch.outputs = list(linear(items))
    pairs = zip(batch.run(), batch.outputs, strict=True)
    return [batch.recorder.value(term.expand((count, *x.spec.shape))) for term, x in pairs]
