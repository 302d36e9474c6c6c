"""A study's design, and each replicate's data, which only its seed, setting, size and number decide."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr.recording import Recording, Values
from mmljax.core.linalg import select
from mmljax.core.model import Model
from mmljax.core.observation import may_name, reading_of
from mmljax.core.optimise.objective import Problem
from mmljax.core.rounding.censoring import UNBOUNDED
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import Labels, Record
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import accepts, call
from mmljax.host.data.checks import common_length
from mmljax.host.data.conversion import numbers
from mmljax.host.data.covariates import as_covariates
from mmljax.host.data.intervals import Intervals, model_of_intervals
from mmljax.host.data.labels import decode
from mmljax.host.data.observations import Observed, are_positions
from mmljax.host.names import column_names
from mmljax.host.sampling import built_to_draw
from mmljax.studies.divergence import is_model
from mmljax.studies.table import StudySchema

# Each criterion adds this penalty to the deviance, for `p` parameters and `n` observations.
PENALTIES: dict[str, Callable[[int, int], float]] = {
    "aic": lambda p, n: 2 * p,
    "aicc": lambda p, n: 2 * p * n / (n - p - 1) if n > p + 1 else np.inf,
    "bic": lambda p, n: p * np.log(n),
    "hq": lambda p, n: 2 * p * np.log(np.log(n)) if n > 2 else np.inf,
}
LENGTHS = ("mml", "mml87")
# This is folded into a replicate's key. The draws fold in small numbers, and so may a user's `generate`.
FOR_CENSORING = 2**31

# The user's generator, as a function of a key; whether it draws `y` as well as `x`; and any fixed truth.
Plan = tuple[Recording, bool, Values | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    """Everything on which a study's rows depend.

    Attributes:
        source: The model that generates the data, or None if `generate` does.
        settings: For each, the true parameters as NumPy arrays; or None if they are drawn, or there are none.
        x, draw_x: Covariates that every replicate shares, or the function that draws each one's.
        models, labels: The candidates and their labels; or else the one model that is fitted, and None.
        methods: By label, a method's or a criterion's name, or the user's function.
        unasked: The labels of the methods that run by default.
        censor, censored: The user's function that censors the data, and the models of its intervals.
    """

    source: Model | None
    generate: UserFunction | None
    settings: list[dict[str, np.ndarray] | None]
    sizes: list[int]
    x: Covariates
    draw_x: UserFunction | None
    models: list[Model]
    labels: list[Hashable] | None
    methods: dict[Hashable, str | UserFunction]
    unasked: list[str]
    metrics: dict[str, UserFunction]
    seed: int
    censor: UserFunction | None = None
    censored: Sequence[Model] = ()

    @property
    def fitted(self) -> Sequence[Model]:
        """For each of `models`, the one that takes the data as they are recorded."""
        return self.censored or self.models

    @property
    def all_models(self) -> list[Model]:
        """The source, if there is one, and then those that are fitted."""
        return self.models if self.source is None else [self.source, *self.models]

    @property
    def largest(self) -> int:
        """The most parameters that any model has."""
        return max(model.layout.size for model in self.all_models)

    def fitted_by(self, label: Hashable) -> str | None:
        """The method of `fit` that one of the study's methods rests on, or None for a user's estimator."""
        method = self.methods[label]
        if self.labels is None:
            return None if callable(method) else method
        return method if method in LENGTHS else "ml"


def schema_of(designs: dict[int, Design]) -> StudySchema:
    """The schema of a study, from its design at each size."""

    def names_at(design: Design) -> Counter[str]:
        # Models share a column by name. A name that one model has twice is left for the schema to refuse.
        return reduce(or_, (Counter(column_names(model)) for model in design.all_models))

    names_by_size = {n: names_at(design) for n, design in designs.items()}
    design = designs[max(designs)]
    names = list(reduce(or_, (names_by_size[n] for n in sorted(names_by_size, reverse=True))).elements())
    angles = {
        name: bool(angle)
        for at_size in designs.values()
        for model in at_size.all_models[::-1]
        for name, angle in zip(column_names(model), model.layout.angles(), strict=True)
    }
    unstated = "generate" if design.source is None else "prior"
    return StudySchema(
        settings=[
            unstated if truth is None else {name: value.tolist() for name, value in truth.items()}
            for truth in design.settings
        ],
        sizes=design.sizes,
        methods=list(design.methods),
        candidates=design.labels,
        parameters=names,
        angles=[name for name in names if angles[name]],
        absent=[[name for name in names if name not in names_by_size[n]] for n in design.sizes],
        metrics=list(design.metrics),
    )


def _served(design: Design) -> Design:
    """The design without the unasked methods that a model's own code does not serve. Others are refused."""
    methods = dict(design.methods)
    for label, (place, model) in product(design.methods, enumerate(design.models)):
        needed = design.fitted_by(label)
        if model.code is None or needed is None or needed in model.code.methods:
            continue
        if label not in design.unasked:
            owner = "the model" if design.labels is None else f"model {design.labels[place]!r}"
            raise ModelError(
                f"{label!r} needs a fit by {needed!r}, but the own code of {owner} serves only the methods "
                f"{model.code.methods}."
            )
        methods.pop(label, None)
    if not methods:
        raise ModelError("The candidates' own codes serve none of the standard criteria. Name a method.")
    return replace(design, methods=methods)


def _settings(model: Model | None, truth: object) -> list[dict[str, np.ndarray] | None]:
    if model is None:
        return [None]
    if isinstance(truth, str) and truth == "prior":
        if model.sample_prior is None:
            raise ModelError(
                'truth="prior" needs a model that can draw from its prior. Pass `sample_prior`, or give a '
                "catalogue model priors that do not depend on the data."
            )
        return [None]
    truths = [truth] if isinstance(truth, Mapping) else truth
    if not isinstance(truths, list | tuple) or not truths:
        raise ValueError(f'`truth` must be a dict of parameters, a list of them, or "prior", not {truth!r}.')
    checked = (model.layout.check_inside(one, "truth", partial=False, edges=True) for one in truths)
    return [{name: np.array(theta[name]) for name in model.params} for theta in checked]


class Drawn(NamedTuple):
    """The true parameters, the observations and the covariates. `x` is None if it is shared.

    A truth that was drawn outside the parameters' spaces is NaN, and so is its `y`.
    """

    truth: Theta | None
    y: PyTree
    x: Covariates


def key_of(seed: ArrayLike) -> Array:
    """A key whose draws do not depend on JAX's default generator."""
    return jax.random.key(seed, impl="threefry2x32")


def stream(design: Design, setting: int, n: int) -> np.ndarray:
    """The key of one setting and size. A setting is known by its values, and not its place in the list."""

    def values(truth: dict[str, np.ndarray] | None) -> object:
        return truth and sorted((name, value.tolist()) for name, value in truth.items())

    current = values(design.settings[setting])
    repeats = sum(values(truth) == current for truth in design.settings[:setting])
    digest = hashlib.sha256(json.dumps([design.seed, current, repeats, n]).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").astype(np.uint32)


def _with_rows(x: object, n: int, name: str) -> Covariates:
    read = as_covariates(x)
    rows = common_length(x=read)
    if rows not in {None, n}:
        raise ModelError(f"`{name}` was asked for {n} rows, but returned covariates with {rows}.")
    return read


def generated(design: Design, n: int, key: Array) -> tuple[Array, Covariates]:
    """What the user's `generate` returns, checked."""
    assert design.generate is not None
    pair = call("generate", design.generate, key, n)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ModelError("`generate` must return the pair (y, x). Without covariates, return (y, None).")
    y = jnp.asarray(numbers(pair[0], "The `y` from `generate`"), float)
    if len(y) != n:
        raise ModelError(f"`generate` was asked for {n} rows, but returned a `y` with {len(y)}.")
    return y, _with_rows(pair[1], n, "generate")


def censored_ends(design: Design, key: Array, y: Array, x: Covariates) -> Array:
    """The pairs of ends that the user's `censor` gives, checked."""
    assert design.censor is not None
    ends = call("censor", design.censor, key, y.reshape(len(y)), x=x if accepts(design.censor, 3) else None)
    both = [jnp.asarray(end) for end in (ends.low, ends.high)] if isinstance(ends, Intervals) else []
    if not both or not {end.shape for end in both} <= {(), (len(y),)}:
        raise ModelError("`censor` must return mml.between(low, high), with an end for each value of `y`.")
    pairs = jnp.stack([jnp.broadcast_to(end, len(y)) for end in both], 1, dtype=float)
    return pairs.clip(-UNBOUNDED, UNBOUNDED)


def drawn_covariates(design: Design, n: int, key: Array) -> Covariates:
    return design.draw_x and _with_rows(call("x", design.draw_x, key, n), n, "x")


def drawn_truth(source: Model, key: Array) -> Theta:
    assert source.sample_prior is not None
    return source.layout.check(call("sample_prior", source.sample_prior, key), "sample_prior")


def _key_of_replicate(words: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(words[:2], impl="threefry2x32"), words[2])


def censor(_: Problem, rule: Recording, data: Data, __: Array, words: Array) -> Array:
    """A kernel that censors one replicate."""
    return rule(jax.random.fold_in(_key_of_replicate(words), FOR_CENSORING), data.y, data.x)


def draw(problem: Problem, plan: Plan, example: Data, _: Array, words: Array) -> Drawn:
    """A kernel that draws one replicate. `words` are the two of its stream, its number and its repeat."""
    generator, is_whole, truth = plan
    key = _key_of_replicate(words)
    if is_whole:
        return Drawn(None, *generator(key))
    for_truth, for_x, for_y = (jax.random.fold_in(key, use) for use in (0, 1, 2 + words[3]))
    source = problem.model
    drawn_x = generator(for_x)
    x = example.x if drawn_x is None else drawn_x
    sample = partial(source.unrounded.sample, for_y, x=x, n=len(example.y))
    if truth is not None:
        theta = {name: jnp.asarray(value) for name, value in truth.items()}
        return Drawn(theta, sample(theta), drawn_x)
    theta = drawn_truth(source, for_truth)
    inside = is_model(source, theta)
    # A sampler that rejects might never end at parameters that have no meaning.
    safe = select(inside, theta, source.unrounded.example_theta())
    theta, y = jax.tree.map(lambda leaf: jnp.where(inside, leaf, jnp.nan), (theta, sample(safe)))
    return Drawn(theta, y, drawn_x)


def example(design: Design, n: int) -> Drawn:
    """A replicate of zeros, with `x` even if it is shared. No inversion is traced for its shapes."""

    def replicate(x: Covariates) -> Drawn:
        if design.source is None:
            return Drawn(None, *generated(design, n, key_of(0)))
        likelihood = design.source.unrounded
        x = drawn_covariates(design, n, key_of(0)) if design.draw_x else x
        space = likelihood.support_of_rows(x)
        is_sampled = space is None and likelihood.has_sampler
        shape = likelihood.example_draw(x, n).shape if is_sampled else space.shape if space else ()
        return Drawn(likelihood.example_theta(), jnp.zeros((n, *shape)), x)

    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(replicate, design.x))
    # Tracing sorts a dict's keys, and a template may number its parameters in their order.
    return zeros if design.x is None else zeros._replace(x=design.x)


def _with_names(space: Record | Labels | None, y: np.ndarray) -> object:
    """A stand-in for drawn data that has the names of their columns, and declares their labels."""

    def column(space: Space | None) -> object:
        return (
            decode(space, np.zeros((len(y), *space.shape))) if isinstance(space, Labels) else np.zeros(len(y))
        )

    if isinstance(space, Record):
        return pd.DataFrame({name: column(field.space) for field in space.fields for name in field.columns})
    return y if space is None else column(space)


def _check_reading(design: Design, x: Covariates) -> None:
    """Drawn data reach each model as one float array, in which places and codes must mean the same to all."""

    def form(space: Record | Labels | None) -> tuple[tuple[Hashable, ...] | None, dict[int, tuple]]:
        """The names of the columns, and the labels of those whose labels are not their codes."""
        spaces = [f.space for f in space.fields for _ in f.columns] if isinstance(space, Record) else [space]
        labelled = {at: part for at, part in enumerate(spaces) if isinstance(part, Labels)}
        named = {at: part.labels for at, part in labelled.items() if not part.are_codes}
        return space.columns if isinstance(space, Record) else None, named

    columns, labels = form(None if design.source is None else reading_of(design.source, x))
    for listed, named in (form(reading_of(model, x)) for model in design.all_models):
        if listed is not None:
            columns = columns or (tuple(range(len(listed))) if are_positions(listed) else listed)
            if listed != columns:
                raise ModelError(
                    f"The data are drawn with the columns {list(columns)}, but a model has {list(listed)}. "
                    "In a study each model lists the same columns, in the same order."
                )
        numeric = any(isinstance(names[0], int | float) for names in (*named.values(), *labels.values()))
        if named != labels and (numeric or (named and labels)):
            raise ModelError(
                "In a study labels are drawn as their codes 0, 1, 2, ..., so each model needs the same "
                f"labels in the same order, but they are {list(labels.values())} in the data and "
                f"{list(named.values())} in a model."
            )


def _built_at(design: Design, truth: PyTree, n: int) -> Design:
    template = design.source
    if isinstance(template, Template):
        drawn = jax.eval_shape(lambda: drawn_covariates(design, n, key_of(0)))
        first = truth[0] if isinstance(truth, list | tuple) and truth else truth
        source = built_to_draw(template, first, design.x if drawn is None else drawn, n)
        models = [source if model is template else model for model in design.models]
        design = replace(design, source=source, models=models)
    if any(type(model).sized is not Model.sized or may_name(model) for model in design.all_models):
        _, y, x = example(design, n)
        y = Observed(_with_names(None if design.source is None else reading_of(design.source, x), y))
        design = replace(design, models=[model.sized(y, x, n) for model in design.models])
        _check_reading(design, x)
    if design.censor is not None:
        x = example(design, n).x
        design = replace(design, censored=[model_of_intervals(model, x) for model in design.models])
    return design


def built(design: Design, truth: object) -> dict[int, Design]:
    """For each size, the design with its settings, and with each template built for its data."""
    designs = {n: _built_at(design, truth, n) for n in design.sizes}
    return {n: _served(replace(at_n, settings=_settings(at_n.source, truth))) for n, at_n in designs.items()}
