"""What any process needs to work on a study: its design, frozen, and the user's functions, recorded."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.binding import bind
from mmljax.core.code import Code
from mmljax.core.dataset import Data, tree_take
from mmljax.core.fisher.information import Route
from mmljax.core.jaxpr.recording import Recording, Values
from mmljax.core.likelihood.base import without_computing
from mmljax.core.likelihood.numerical import is_inverted
from mmljax.core.model import Model, Submodel
from mmljax.core.nesting import nested
from mmljax.core.observation import observation_shape
from mmljax.core.optimise.objective import Problem
from mmljax.core.pickling import Picklable
from mmljax.core.prior.scales import unmet
from mmljax.core.recorded import recorded
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.settings import cached_property
from mmljax.core.spaces import Categories, wrap
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import Record
from mmljax.core.staged import by_own_code
from mmljax.core.typing import Covariates, PyTree
from mmljax.core.user_code import accepts, call, scalar
from mmljax.host.data.groups import Group, widen
from mmljax.host.records import Chunk, covariance_shape
from mmljax.host.runtime.engine import Engine
from mmljax.host.runtime.shapes import LARGE_BATCH, Shape, shape_for
from mmljax.studies import divergence
from mmljax.studies.design import (
    Design,
    Drawn,
    censor,
    censored_ends,
    draw,
    drawn_covariates,
    drawn_truth,
    example,
    generated,
    key_of,
    schema_of,
    stream,
)
from mmljax.studies.table import Span

# A fit holds about this many numbers for each parameter, beside its covariance.
FIT_NUMBERS = 8
# A sampler holds much less than a fit, so this many times more replicates are drawn than fitted together.
SAMPLER_BREADTH = 8
# A replicate that needs its own table for inversion, or its own matrix, may hold millions of numbers.
TABLE_LANES = 4


def _as_seen_by(model: Model, y: Array, x: Covariates) -> Array:
    """A dataset in the shape and type that the model's likelihood gets."""
    if model.uncensored is not None:
        return jnp.stack(ends_of(y), 1)
    is_label = isinstance(model.unrounded.support_of_rows(x), Categories)
    return y.reshape(len(y), *observation_shape(model, y.shape, x)).astype(int if is_label else float)


def _apply_method(design: Design, label: Hashable, model: Model, theta: Theta, drawn: Drawn) -> Array:
    """An estimator's flattened values, with angles in (-π, π]; or a criterion's score of `theta`."""
    function = design.methods[label]
    assert callable(function)
    y = _as_seen_by(model, drawn.y, drawn.x)
    if design.labels is not None:
        name = f"criteria[{label!r}]"
        return scalar(
            name, call(name, function, model, nested(theta, model.params), y, drawn.x), "Sum its terms."
        )
    name = f"methods[{label!r}]"
    params = call(name, function, y, drawn.x) if accepts(function, 2) else call(name, function, y)
    values = model.layout.flatten(model.layout.check(params, name))
    return jnp.where(model.layout.angles(), wrap(values), values)


def _apply_metrics(design: Design, model: Model, theta: Theta, drawn: Drawn) -> Array:
    values = []
    theta = nested(theta, model.params)
    truth = drawn.truth and nested(drawn.truth, design.source.params if design.source else ())
    for column, function in design.metrics.items():
        name = f"metrics[{column!r}]"
        value = call(name, function, model, theta, truth)
        values.append(scalar(name, value, "Make a metric for each element."))
    return jnp.array(values, float)


class ProbePoint(NamedTuple):
    """Where to call a function. `noise` moves its parameters from the origin, or from the truth."""

    seed: np.int64
    noise: np.ndarray
    from_truth: np.bool_
    drawn: Drawn


def _theta(model: Model, point: ProbePoint) -> Theta:
    layout = model.layout
    truth = point.drawn.truth or {}
    theta = model.unrounded.example_theta()
    theta |= {name: truth[name] for name in theta if name in truth and truth[name].shape == theta[name].shape}
    centre = layout.point(theta)
    centre = jnp.where(point.from_truth & jnp.isfinite(centre), centre, layout.origin())
    return layout.theta(layout.move(centre, jnp.asarray(point.noise[: layout.size])))


def _given_information(model: Model, theta: Theta, x: Covariates, n: int) -> Iterator[Array]:
    """The values of the user's `fisher` functions: for the first row, or each that has its own parameters."""
    for part in model.submodels or [Submodel(model)]:
        likelihood = part.model.unrounded
        if likelihood.declared_route is not Route.FUNCTION:
            continue
        shared = part.theta(theta)
        local = part.row_theta(theta)
        if local:
            axes = dict.fromkeys(shared) | dict.fromkeys(local, 0)
            yield jax.vmap(likelihood.given_fisher, (axes, 0, None))(shared | local, part.x(x), None)
        else:
            yield likelihood.given_fisher(shared, likelihood.first_unit(part.x(x)), n)


def _model(model: Model, point: ProbePoint) -> list[PyTree]:
    likelihood = model.unrounded
    x = point.drawn.x
    if likelihood.exchangeable is not None:
        # All of a mixture but its component is the library's own.
        (part,) = model.submodels
        seen = point._replace(drawn=point.drawn._replace(x=part.x(x)))
        return [len(likelihood.exchangeable), _model(part.model, seen)]
    theta = _theta(model, point)
    y = _as_seen_by(model, point.drawn.y, x).astype(float)
    data = Data(y, x, jnp.ones(len(y)))
    scales = model.scales_of(data)
    log_probs = likelihood.log_probs(theta, data)
    results: list[PyTree] = [model.log_prior_at(theta, scales)]
    results.append(log_probs if likelihood.independent else log_probs.sum())
    support = likelihood.support_of_rows(x)
    spaces = [field.space for field in support.fields] if isinstance(support, Record) else [support]
    results += [getattr(space, end, None) for space in spaces for end in ("low", "high", "lower", "upper")]
    if likelihood.has_sampler and not likelihood.has_distribution:
        results.append(likelihood.draw(key_of(point.seed), theta, likelihood.first_unit(x), len(y)))
    results += _given_information(model, theta, x, len(y))
    if scales is not None:
        results += [scales, unmet(model.requires, scales)]
    for method in model.code.methods if isinstance(model.code, Code) else ():
        estimates = by_own_code(
            Problem(model, method, careful=False, scales=scales), data, key_of(point.seed)
        )
        # A study records no precisions.
        results.append(estimates._replace(precision=None))
    return [*results, model.starting_values(y, x, scales)]


def _generator(design: Design, point: ProbePoint) -> PyTree:
    n = len(point.drawn.y)
    if design.source is None:
        return generated(design, n, key_of(point.seed))
    truth = drawn_truth(design.source, key_of(point.seed)) if design.settings == [None] else None
    return truth, drawn_covariates(design, n, key_of(point.seed))


def _censor(design: Design, point: ProbePoint) -> Array:
    return censored_ends(design, key_of(point.seed), point.drawn.y, point.drawn.x)


def _method(design: Design, label: Hashable, point: ProbePoint) -> list[Array]:
    drawn = point.drawn._replace(y=_censor(design, point)) if design.censor else point.drawn
    return [_apply_method(design, label, m, _theta(m, point), drawn) for m in design.fitted]


def _metrics(design: Design, point: ProbePoint) -> list[Array]:
    return [_apply_metrics(design, m, _theta(m, point), point.drawn) for m in design.models]


def model_name(design: Design, model: Model) -> str:
    is_main = design.labels is None or model is design.source
    return "model" if is_main else f"candidate {design.models.index(model)}"


def _probes_of(design: Design) -> dict[str, Callable[[ProbePoint], PyTree]]:
    """Between them, these functions call everything that the user wrote.

    Stored studies hold sums of the leaves of their results, so the leaves must keep their order.
    """
    functions: dict[str, Callable[[ProbePoint], PyTree]] = {"generator": partial(_generator, design)}
    functions |= {model_name(design, model): partial(_model, model) for model in design.all_models}
    for place, (label, method) in enumerate(design.methods.items()):
        if callable(method):
            functions[f"method {place}"] = partial(_method, design, label)
    if design.censor:
        functions["censor"] = partial(_censor, design)
    return functions | ({"metrics": partial(_metrics, design)} if design.metrics else {})


class Rules(NamedTuple):
    """The user's rules for one model's fits, as functions of `(values, drawn)`; and a cheap divergence."""

    methods: dict[Hashable, Recording]
    metrics: Recording | None
    divergence: divergence.Rule | None


def without_fitting(model: Model) -> Problem:
    """The `Problem` of a kernel that fits nothing, and so needs no scales."""
    return Problem(model, "ml", careful=False, scales={})


def _words(design: Design, span: Span, lead: int, repeat: int) -> np.ndarray:
    """What decides the random numbers of each replicate of a span, and of so many before it."""
    first, second = stream(design, span.setting, span.n)
    numbers = np.arange(span.start - lead, span.stop)
    return np.stack(np.broadcast_arrays(first, second, numbers, repeat), 1).astype(np.uint32)


class Job(Picklable):
    """Make it, and call its methods, with float64 enabled.

    Attributes:
        written: For each size, the design with the user's own models and functions.
        designs: The same with bound models and recorded generators, which no later change can affect.
        examples: For each size, a replicate of zeros.
        spans: All the replicates, at each setting and size.
    """

    def __init__(self, written: dict[int, Design], replicates: int, chunk_size: int | None) -> None:
        self.written = written
        self.replicates = replicates
        self.chunk_size = chunk_size
        self.schema = schema_of(written)
        self.spans = self.schema.first(replicates)
        self.examples = {n: example(design, n) for n, design in written.items()}
        self.designs = {n: self._frozen(n, design) for n, design in written.items()}
        self.design = next(iter(self.designs.values()))

    def __getstate__(self) -> dict[str, Any]:
        # Recordings cannot be pickled. They are made again when they are needed.
        derived = {"probes", "rules", "_generators", "_censors"}
        return {name: value for name, value in vars(self).items() if name not in derived}

    def _dataset(self, model: Model, n: int) -> Data:
        """An example of the datasets that a model is fitted to."""
        _, y, x = self.examples[n]
        y = y if model.uncensored is None else np.zeros((n, 2))
        return Data(y.reshape(n, *observation_shape(model, y.shape, x)), widen(x), np.ones(n))

    def _frozen(self, n: int, design: Design) -> Design:
        models = [*design.all_models, *design.censored]
        bound = {model: bind(model, self._dataset(model, n)) for model in models}
        return replace(
            design,
            source=design.source and bound[design.source],
            models=[bound[model] for model in design.models],
            generate=design.generate and recorded(design.generate),
            draw_x=design.draw_x and recorded(design.draw_x),
            censor=design.censor and recorded(design.censor),
            censored=[bound[model] for model in design.censored],
        )

    def record_probes(self, n: int) -> dict[str, Recording]:
        design = self.written[n]
        point = ProbePoint(np.int64(0), np.zeros(design.largest), np.False_, self.examples[n])
        return {name: Recording(part, point) for name, part in _probes_of(design).items()}

    @cached_property
    def probes(self) -> dict[int, dict[str, Recording]]:
        """A recording of each part that the user wrote, at each size."""
        return {n: self.record_probes(n) for n in self.written}

    def _rules(self, n: int, place: int) -> Rules:
        written = self.written[n]
        model = written.models[place]
        source = self.designs[n].source
        x = self._dataset(model, n).x

        def recording(rule: Callable[[Model, Theta, Drawn], Array], model: Model) -> Recording:
            values = np.zeros(len(model.layout.angles()))
            drawn = Drawn(self.examples[n].truth, self._dataset(model, n).y, x)
            return Recording(lambda at, drawn: rule(model, model.layout.unflatten(at), drawn), values, drawn)

        labels = [label for label, method in written.methods.items() if callable(method)]
        likelihood = self.designs[n].models[place].unrounded
        rule = None
        if source is not None:
            rule = without_computing(partial(divergence.exact_rule, source.unrounded, likelihood), x)
        fitted = written.fitted[place]
        methods = {label: recording(partial(_apply_method, written, label), fitted) for label in labels}
        metrics = recording(partial(_apply_metrics, written), model) if written.metrics else None
        return Rules(methods, metrics, rule)

    @cached_property
    def rules(self) -> dict[int, list[Rules]]:
        """For each size, those of each model that is fitted."""
        return {n: [self._rules(n, at) for at in range(len(self.design.models))] for n in self.designs}

    def shape(self, model: Model, n: int) -> Shape:
        """On one device it does not depend on the replicates or the chunks, so neither does any rounding."""
        _, y, x = self.examples[n]
        data_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((y, x if self.design.x is None else None)))
        # A code with a parameter for each row stores at most a few columns of their covariance.
        p = covariance_shape(model)[1]
        fit_bytes = 8 * (FIT_NUMBERS + p) * (model.layout.size - p)
        count = max(self.replicates, 2 * LARGE_BATCH)
        return shape_for(count, n, data_bytes + fit_bytes, p, None, loops=model.unrounded.loops_over_rows)

    def capacity(self, n: int) -> int:
        return min(self.shape(model, n).capacity for model in self.designs[n].all_models)

    def task_size(self, n: int, share: int) -> int:
        """The replicates in a task, given a thread's `share`. A card is no quicker when partly empty."""
        for_card = any(self.shape(model, n).for_card for model in self.designs[n].all_models)
        return self.capacity(n) if for_card else min(share, self.capacity(n))

    @cached_property
    def _generators(self) -> dict[int, Recording]:
        function = drawn_covariates if self.design.source else generated
        key = jax.eval_shape(key_of, 0)
        return {n: Recording(partial(function, design, n), key) for n, design in self.designs.items()}

    def fixed_truth(self, span: Span) -> Values | None:
        """The true parameters, if all the replicates share them. Programs take them as arguments."""
        truth = self.designs[span.n].settings[span.setting]
        return None if truth is None else Values(truth)

    def _drawing_lanes(self, n: int, shape: Shape) -> int:
        design = self.designs[n]
        source = design.source
        varies = design.draw_x is not None or design.settings == [None]
        if source and varies:
            is_simple = source.independent and not source.submodels
            if not is_simple or source.unrounded.fact(is_inverted, self.examples[n].x):
                return min(shape.lanes, TABLE_LANES)
        return min(shape.capacity, SAMPLER_BREADTH * shape.lanes)

    def draw(self, span: Span, repeat: int = 0) -> Drawn:
        """The replicates' data. A `repeat` above 0 gives fresh `y` at the same truth and `x`."""
        design = self.designs[span.n]
        model = design.all_models[0]
        shape = self.shape(model, span.n)
        shape = shape._replace(lanes=self._drawing_lanes(span.n, shape))
        engine = Engine(Chunk.of(self._dataset(model, span.n)), shape, 0)
        # A replicate always has the same lane, so that not even its rounding depends on the chunks.
        lead = span.start % shape.lanes
        words = _words(design, span, lead, repeat)
        plan = self._generators[span.n], design.source is None, self.fixed_truth(span)
        drawn = engine.run(draw, (without_fitting(model), plan), np.zeros(len(words), int), words)
        return tree_take(drawn, slice(lead, None))

    @cached_property
    def _censors(self) -> dict[int, Recording]:
        key = jax.eval_shape(key_of, 0)
        return {
            n: Recording(partial(censored_ends, design), key, *self._dataset(design.models[0], n)[:2])
            for n, design in self.designs.items()
        }

    def as_recorded(self, span: Span, drawn: Drawn) -> Drawn:
        """The replicates as they are fitted: with pairs of ends for their values, if there is a `censor`."""
        design = self.designs[span.n]
        if design.censor is None:
            return drawn
        model = design.models[0]
        engine = Engine(self.group(model, drawn).chunk(0, span.size), self.shape(model, span.n), 0)
        static = without_fitting(model), self._censors[span.n]
        return drawn._replace(y=engine.run(censor, static, np.arange(span.size), _words(design, span, 0, 0)))

    def group(self, model: Model, drawn: Drawn) -> Group:
        """The data as `fit_many` would hold them, and so check them."""
        count, n = drawn.y.shape[:2]
        is_shared = self.design.x is not None
        y, x, _ = self._dataset(model, n)
        data = Data(drawn.y.reshape(count, *y.shape), x if is_shared else drawn.x, np.ones(n))
        return Group(model, data, shared_x=is_shared, shared_weights=True)
