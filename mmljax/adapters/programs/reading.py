"""What a NumPyro program's sites depend on, and whether it keeps its rows alike and apart, from its trace.

The program is traced with a number of rows that is the size of nothing else, so that size marks the axis of
rows. An operation that is not known to keep rows apart counts as coupling them, which only costs speed.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mmljax.adapters.programs.sites import Refusal, UserProgram, blank, is_flat
from mmljax.core.distributions import bounds_of, elementwise, innermost, parameter_space_of
from mmljax.core.errors import DataError, ModelError
from mmljax.core.jaxpr.graph import Graph, Operation, run
from mmljax.core.jaxpr.primitives import CALLS, ELEMENTWISE, REARRANGING, constants_of, nested_jaxprs
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta, stacked
from mmljax.core.typing import AnyArray, Covariates, PyTree

# These keep rows apart whenever their results still have all the rows.
_APART = {
    *("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"),
    *("cholesky", "concatenate", "dot_general", "dynamic_slice", "slice", "split", "stack", "transpose"),
    *("unstack", *ELEMENTWISE, *(REARRANGING - {"reshape"})),
}
# These work along the axes that a setting names.
_ALONG = {"rev": "dimensions", "sort": "dimension", "iota": "dimension"}
_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
# Numbers of rows that are unlikely to be the size of anything else, and are cheap to loop over in Python.
MARKERS = (53, 59, 61, 67, 71)
_PRIOR = ("prior", "factor")


def _inner(operation: Operation) -> Iterator[Graph]:
    """The functions that an operation calls."""
    for jaxpr in nested_jaxprs(operation.equation.params):
        function = partial(jax.core.eval_jaxpr, jaxpr, list(constants_of(jaxpr).values()))
        yield Graph(function, *(variable.aval for variable in jaxpr.invars))


def _sizes_in(graph: Graph) -> set[int]:
    return {size for kind in graph.types for size in kind.shape}


def _keeps_apart(graph: Graph, operation: Operation, rows: int) -> bool:
    before, after = ([graph.types[v].shape for v in part] for part in (operation.inputs, operation.outputs))
    name = operation.name
    settings = operation.equation.params
    if not any(rows in shape for shape in (*before, *after)):
        return True
    if any(shape.count(rows) != 1 for shape in after):
        return False
    if name in _ALONG:
        return after[0].index(rows) not in np.ravel(settings[_ALONG[name]])
    if not any(rows in shape for shape in before):
        return name == "broadcast_in_dim"
    if name in CALLS:
        return _rows_apart(next(_inner(operation)), rows)
    if name == "reshape":
        leading = {math.prod(shape[: shape.index(rows)]) for shape in (before[0], after[0])}
        return len(leading) == 1 and settings["dimensions"] is None
    if name == "gather" and rows in before[0]:
        axis = before[0].index(rows)
        batching = settings["dimension_numbers"].operand_batching_dims
        return settings["slice_sizes"][axis] == rows or axis in batching
    return name in _APART or name == "gather"


def _rows_apart(graph: Graph, rows: int) -> bool:
    """Whether each row of the results is made from that row of the arguments alone, wherever it stands."""
    used = {*graph.results, *(value for operation in graph.operations for value in operation.inputs)}
    closes_over_rows = any(rows in graph.types[v].shape for v in used & graph.constants.keys())
    return not closes_over_rows and all(_keeps_apart(graph, step, rows) for step in graph.operations)


def _contents(value: AnyArray) -> int:
    if isinstance(value, jax.core.Tracer) or jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
        return id(value)
    return zlib.crc32(np.asarray(value, float).tobytes())


def _hashes(graph: Graph, values: Iterable[int]) -> list[int]:
    """A hash of the formula of each value, with its constants and without its shapes.

    It is the same for two numbers of rows unless the program computes with that number, or branches on it.
    """
    known = {value: hash(("constant", _contents(constant))) for value, constant in graph.constants.items()}
    leaves = [value for argument in graph.arguments for value in argument]
    known |= {value: hash(("argument", place)) for place, value in enumerate(leaves)}
    for operation in graph.operations:
        inputs = [known[value] for value in operation.inputs]
        settings = operation.equation.params
        if operation.name in REARRANGING:
            known[operation.outputs[0]] = inputs[0]
            continue
        details = [repr(settings.get(name)) for name in ("y", "start_indices")]
        details += [repr(_hashes(inner, inner.results)) for inner in _inner(operation)]
        for place, value in enumerate(operation.outputs):
            known[value] = hash((operation.name, place, *details, *inputs))
    return [known[value] for value in values]


class Reading:
    """A program traced for `n` rows like `x` and `y`. What cannot be converted is refused.

    Attributes:
        shapes, families: Each latent site's shape and the name of its distribution, in order.
        parents: The other latent sites on which each one's prior depends.
        flat: Whether some prior is flat, and so cannot be drawn from.
    """

    def __init__(self, source: UserProgram, x: Covariates, y: PyTree, n: int) -> None:
        self.source = source
        self.n = n
        x = blank(x, n)
        y = blank(y, n)
        self.shapes, _, _ = source.outline(x, y)
        theta = {name: jax.ShapeDtypeStruct(shape, y.dtype) for name, shape in self.shapes.items()}
        self._structures: dict[tuple[str, str], jax.tree_util.PyTreeDef] = {}
        self.graph = Graph(self._parts, theta, x, y)
        results = iter(self.graph.results)
        self._values = {key: list(islice(results, tree.num_leaves)) for key, tree in self._structures.items()}
        leaves = dict(zip(sorted(theta), self.graph.arguments[0], strict=True))
        self._reached = {name: self.graph.downstream([leaves[name]]) for name in theta}
        self.parents = {name: self._read_by("prior", name) for name in theta}
        self._check()

    def _parts(self, theta: Theta, x: Covariates, y: Array) -> list[PyTree]:
        observed = self.source.observed
        sites = self.source.run(lambda name, _: theta[name], x, y)
        if sites.value is None:
            raise Refusal(f"The site {observed!r} does not observe the data. Give it `obs=y`.")
        if jnp.shape(sites.value) != y.shape:
            raise self._not_y()
        likelihood, self._batch = self.source.over_rows(sites, y.shape)
        self._own_batch = likelihood.batch_shape
        self._discrete = likelihood.is_discrete
        self.factors = list(sites.factors)
        self.has_deterministic = bool(sites.deterministic)
        self.flat = any(map(is_flat, sites.latent.values()))
        self.families = {name: type(innermost(prior)).__name__ for name, prior in sites.latent.items()}
        self._supports = {name: elementwise(prior.support) for name, prior in sites.latent.items()}
        parts = {("prior", name): prior for name, prior in sites.latent.items()}
        parts |= {("bounds", name): bounds_of(prior) for name, prior in sites.latent.items()}
        parts |= {("factor", name): value for name, value in sites.factors.items()}
        parts |= {("likelihood", observed): likelihood, ("value", observed): sites.value}
        self._structures = {key: jax.tree.structure(part) for key, part in parts.items()}
        return list(parts.values())

    def _read_by(self, kind: str, name: str) -> set[str]:
        return {site for site, after in self._reached.items() if after.intersection(self._values[kind, name])}

    def _not_y(self) -> ModelError:
        return ModelError(
            f"The site {self.source.observed!r} must observe `y` as it is, since a length for other values "
            "is not a length for the data. Transform `y` before fitting, or transform the distribution."
        )

    def _check(self) -> None:
        observed = self.source.observed
        from_x, from_y = map(self.graph.downstream, self.graph.arguments[1:])
        for (kind, name), values in self._values.items():
            if kind in _PRIOR and (from_x | from_y).intersection(values):
                raise Refusal(
                    f"The {'prior of' if kind == 'prior' else 'factor'} {name!r} reads the data, which the "
                    "receiver of a message does not yet have. Use constants, or write an mml.Model: its "
                    "`scales` give a prior the data's scale, and its `log_likelihood` may be any density."
                )
            if kind == "bounds" and (read := self._read_by(kind, name)):
                raise Refusal(
                    f"The support of the site {name!r} depends on {sorted(read)}. Sample it on a fixed "
                    "range, such as (0, 1), and rescale it with numpyro.deterministic."
                )
        if from_y.intersection(self._values["likelihood", observed]):
            raise Refusal(
                f"The distribution of the site {observed!r} reads `y` itself, so it does not say what other "
                "data the model could generate. Use Model.from_steps, or pass lagged values as `x`."
            )
        (value,) = self._values["value", observed]
        steps = self.graph.needed_for([value])
        rounded = not self._discrete and any(self.graph.types[s.outputs[0]].dtype.kind != "f" for s in steps)
        if value not in from_y or rounded or any(op.name not in REARRANGING for op in steps):
            raise self._not_y()

    def _formulas(self, *kinds: str) -> list[tuple[tuple[str, str], list[int]]]:
        return [(key, _hashes(self.graph, part)) for key, part in self._values.items() if key[0] in kinds]

    def has_prior_of(self, other: "Reading") -> bool:
        return self.shapes == other.shapes and self._formulas(*_PRIOR) == other._formulas(*_PRIOR)

    def repeats(self, single: "Reading") -> bool:
        """Whether it computes what the program for a `single` row does."""
        return self.has_prior_of(single) and self._formulas("likelihood") == single._formulas("likelihood")

    def separates(self, single: "Reading") -> bool:
        """Whether its rows are independent copies of a `single` one. Its own number must be a marker."""
        shapes = [self.graph.types[v].shape for v in self._values["likelihood", self.source.observed]]
        batched = len(self._own_batch) == len(self._batch) and self._own_batch[:1] == (self.n,)
        return (
            bool(self._batch)
            and self.repeats(single)
            and _sizes_in(self.graph) <= {self.n, *_sizes_in(single.graph)}
            and all(self.n not in shape or (batched and shape[0] == self.n) for shape in shapes)
            and _rows_apart(self.graph, self.n)
        )

    def constant(self, kind: str, name: str) -> PyTree:
        """A part that depends on no site, in NumPy; or None if it is computed from a value being traced."""
        values = self._values[kind, name]
        steps = self.graph.needed_for(values)
        used = {*values, *(value for step in steps for value in step.inputs)}
        if any(isinstance(self.graph.constants.get(value), jax.core.Tracer) for value in used):
            return None
        known = run(steps, self.graph.constants)
        return jax.tree.unflatten(self._structures[kind, name], [np.asarray(known[v]) for v in values])

    def space(self, name: str) -> Space:
        support = self._supports[name]
        shape = self.shapes[name]
        ends = self.constant("bounds", name)
        if ends is None:
            raise Refusal(
                f"The bounds of the site {name!r} are being traced. Use Model.from_distributions for that."
            )
        space = parameter_space_of(dist.ImproperUniform(support, (), shape), *ends)
        if space is None and len(shape) == support.event_dim + 1:
            unit = parameter_space_of(dist.ImproperUniform(support, (), shape[1:]), *ends)
            space = unit and stacked(unit, shape[0])
        if space is None or not math.prod(shape):
            raise Refusal(
                f"The site {name!r} has the support {type(support).__name__.strip('_')} and the shape "
                f"{shape}, which is none of mmljax's spaces. Restate it in one of them: a covariance's "
                "Cholesky factor, for instance, as positive scales and an LKJCholesky factor."
            )
        return space


def single_row(source: UserProgram, x: Covariates, y: PyTree) -> Reading | None:
    """The reading of one row, if any number of rows are independent copies of it."""
    try:
        single = Reading(source, x, y, 1)
        marker = next((n for n in MARKERS if n not in _sizes_in(single.graph)), None)
        return single if marker and Reading(source, x, y, marker).separates(single) else None
    except (DataError, ModelError):
        # It may work for the data's own number of rows, and otherwise fails again there.
        return None
