"""A regression with random effects, made from the parts of the one without.

The priors of the intercept and the coefficients are those that they have without effects, widened as the
effects' spread grows. So at no spread the two models differ only by the cost of stating it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints

from mmljax.core.effects.laws import Effect
from mmljax.core.errors import ModelError
from mmljax.core.fisher.families import information_along
from mmljax.core.linalg import diagonal
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.models import whitening
from mmljax.models.priors import SCALE_RANGE, Fixed, PriorLike, Requirements, lapsing
from mmljax.models.regressions import covariances, summaries
from mmljax.models.regressions.design import Design, Rows
from mmljax.models.regressions.groups import Effects
from mmljax.models.regressions.parts import Family, Given, Parts
from mmljax.models.regressions.within import Split, lies_within

# Effects start with this share of an ordinary effect's size.
START = 0.5
# The priors that take their width from the data's spread hold while the effects' is within this many times
# that. It can be more only if groups are very unequal, or if the effects cancel a column's own.
USUAL = 2.0
# These average a row's information over normal effects, to 2% if it is exp(predictor) and their SD is 2.
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


def _key(effects: Effects, what: object) -> str:
    """The name of one of a grouping's scales."""
    return f"{what} of {effects.by}"


def _unit_name(scales: Scales) -> str:
    return "unit" if "unit" in scales else "spread"


def _roots(effects: Effects, scales: Scales) -> list[Array]:
    """For each block, the triangular root of the mean squares and products of its columns."""
    return [scales[_key(effects, f"root {place}")] for place in range(len(effects.blocks))]


def _variance(effects: Effects, theta: Theta, scales: Scales) -> Array:
    pairs = zip(_roots(effects, scales), effects.factors(theta), strict=True)
    return jnp.stack([((root @ factor) ** 2).sum() for root, factor in pairs]).sum()


def _requirements(effects: Effects) -> Requirements:
    def is_new(block: int, place: int) -> Callable[[Scales], Array]:
        return lambda scales: scales[_key(effects, f"blur {block}")][place] < whitening.BLURRED

    lone = f"column {effects.by!r} has only one group, which cannot show how groups vary"
    requires = {lone: lambda scales: scales[_key(effects, "groups")] > 1}
    for at, block in enumerate(effects.blocks):
        for place, name in enumerate(block.names):
            message = (
                f"column {name!r} is zero, or collinear with the terms before it among the random effects of "
                f"{effects.by!r}, to within rounding error. Leave its slope out"
            )
            requires[message] = is_new(at, place)
    return lapsing(requires, {effects.sd})


@dataclass(frozen=True, eq=False)
class _Mixed:
    """The parts of a regression without effects, and the effects to add.

    Attributes:
        of_trial: The distribution of one trial, from the predictor and `theta`.
    """

    fixed: Parts
    design: Design
    effects: Sequence[Effects]
    of_trial: Callable[[Array, Theta], Distribution]

    def _residuals(self, rows: Rows, scales: Scales) -> Array:
        """Those of a start that is a least-squares fit to `y` or to its log. Any other's are zero."""
        start = self.fixed.start(scales)
        support = self.fixed.is_linear and self.of_trial(jnp.zeros(()), start).support
        if support not in (constraints.real, constraints.positive):
            return jnp.zeros(len(rows.y))
        values = rows.y if support is constraints.real else summaries.logs(rows.y)
        return values - rows.offset - rows.table @ start["coefficients"]

    def scales(self, y: Array, weights: Array, x: Covariates = None) -> Scales:
        """`within` is the least share of the whitened columns' variance that lies within a grouping's groups.

        `change` is what the starting coefficients are to be moved by.
        """
        scales = self.fixed.scales(y, weights, x)
        rows = self.design.rows(y, weights, x)
        trials = weights * rows.trials
        shares = trials / trials.sum()
        inverse = whitening.inverse_root(scales)
        columns = jnp.column_stack([(rows.table - scales["means"]) @ inverse, self._residuals(rows, scales)])
        columns -= self.design.has_intercept * (shares @ columns)
        scales |= {"trials": trials.sum(), "within": jnp.ones(()), "change": jnp.zeros(self.design.k)}
        for effects in self.effects:
            split = Split.of(columns, shares, effects.labels(x))
            change, variance = split.better_slopes(scales["trials"])
            scales["change"] = jnp.where(variance > 0, inverse @ change, scales["change"])
            scales["within"] = jnp.minimum(scales["within"], split.share_within(self.design.k))
            scales[_key(effects, "variance")] = variance
            scales[_key(effects, "groups")] = split.groups
            for place, block in enumerate(effects.blocks):
                found = whitening.whiten(jnp.zeros(len(y)), trials, block.table(x, y.shape), centred=False)
                scales[_key(effects, f"root {place}")] = found["root"]
                scales[_key(effects, f"blur {place}")] = whitening.solved(found)["blur"]
        for inner, outer in permutations(self.effects, 2):
            inner_groups, outer_groups = (scales[_key(each, "groups")] for each in (inner, outer))
            is_nested = (inner_groups > outer_groups) & lies_within(inner.labels(x), outer.labels(x), shares)
            scales[_key(outer, f"share of {inner.by}")] = is_nested * outer_groups / inner_groups
        return scales

    def start(self, scales: Scales) -> Theta:
        """The effects of the whitened columns start equal and independent."""
        start = self.fixed.start(scales)
        start["coefficients"] += scales["change"]
        if "intercept" in start:
            start["intercept"] -= scales["means"] @ scales["change"]
        for effects in self.effects:
            variance = jnp.maximum(
                (START * scales[_unit_name(scales)]) ** 2, scales[_key(effects, "variance")]
            )
            size = jnp.sqrt(variance / len(effects.names))
            deviations = []
            for block, root in zip(effects.blocks, _roots(effects, scales), strict=True):
                inverse = whitening.inverse_root({"root": root})
                lengths = jnp.linalg.norm(inverse, axis=1)
                deviations.append(size * lengths)
                if block.size > 1:
                    start[block.correlation] = (inverse / lengths[:, None]) @ (inverse.T / lengths)
            start[effects.sd] = jnp.concatenate(deviations).reshape(effects.shape)
        return start

    def variance(self, theta: Theta, scales: Scales) -> Array:
        """What the effects add to the variance of the predictor, on average over the rows."""
        return jnp.stack([_variance(each, theta, scales) for each in self.effects]).sum()

    def information(self, predictor: Array, theta: Theta, scales: Scales) -> Array:
        """What one trial tells of its predictor. If no formula says, its noise is taken to be a unit."""
        found = information_along(lambda predictor: self.of_trial(predictor, theta), predictor)
        return scales[_unit_name(scales)] ** -2 if found is None else found

    def usual_information(self, theta: Theta, scales: Scales) -> Array:
        """That at the data's own level. It reads no parameter whose prior depends on the effects."""
        if "information" in scales:
            return scales["information"]
        return self.information(jnp.asarray(scales.get("level", 0.0)), theta, scales)

    def _widening(self, theta: Theta, scales: Scales) -> Array:
        """It is so near 1 for usual effects that it does not pull on their estimate."""
        return (1 + (self.variance(theta, scales) / (USUAL * scales[_unit_name(scales)]) ** 2) ** 2) ** 0.25

    def widened(self, name: str, prior: Prior) -> Prior:
        """The default prior of one of the predictor's parameters, given the effects' spread."""
        level_of = self.fixed.level

        def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
            theta = {**theta, name: value}
            variance = self.variance(theta, scales)
            unit = _unit_name(scales)
            wide = scales | {unit: scales[unit] * self._widening(theta, scales)}
            log_jacobian = jnp.zeros(())
            if "information" in scales:
                # For the mean probability of a label, the effects act as an offset of their spread would.
                wide["offset_spread"] = jnp.sqrt(scales["offset_spread"] ** 2 + variance)
            elif level_of is not None and name == "coefficients":
                if "intercept" not in (fixed or ()):
                    wide[unit] *= self._error_ratio(level_of(theta, scales)[0], variance, theta, scales)
                # That has taken the place of the prior's own allowance for the level.
                fixed = {"intercept": theta["intercept"], **(fixed or {})}
            elif level_of is not None and self.of_trial(scales["level"], theta).support.is_discrete:
                # The prior of a mean count or probability is narrow, and a typical group's may be far off.
                level, log_slope = level_of(theta, scales)
                log_jacobian = -jnp.log1p(variance / scales[unit] ** 2) / 2
                theta[name] += (level - scales["level"]) * jnp.expm1(log_jacobian) * jnp.exp(-log_slope)
            return prior.at(name, theta, wide, fixed) + log_jacobian

        def describe(scales: Scales, fixed: Fixed = None) -> str:
            return f"{prior.describe(scales, fixed)}; wider as the groups differ more"

        return replace(prior, log_density=log_density, description=describe)

    def _error_ratio(self, level: Array, variance: Array, theta: Theta, scales: Scales) -> Array:
        """A coefficient's standard error, as a multiple of that at the data's own level without effects.

        The prior's scale follows it, or the Fisher term would pull on the level and the spread once for each
        column. What is known from the differences between groups depends little on either.
        """
        predictors = level + jnp.sqrt(variance) * NODES
        each = jax.vmap(lambda predictor: self.information(predictor, theta, scales))(predictors)
        mean = (each * NODE_WEIGHTS).sum() / NODE_WEIGHTS.sum()
        ratio = (mean / self.usual_information(theta, scales)).clip(SCALE_RANGE**-2, SCALE_RANGE**2)
        return ratio ** (-scales["within"] / 2)

    def _precision(self, effects: Effects, theta: Theta, scales: Scales) -> Array:
        """One over the standard error of a group's own effect, which the groups nested in it blur too.

        Nesting is a strict order, so no two groupings' priors depend on each other.
        """
        size = scales["trials"] / scales[_key(effects, "groups")]
        information = size * self.usual_information(theta, scales)
        nested = sum(
            scales[_key(effects, f"share of {inner.by}")] * _variance(inner, theta, scales)
            for inner in self.effects
            if inner.by != effects.by
        )
        return jnp.sqrt(information / (1 + information * nested))

    def spread_prior(self, effects: Effects, given: Given) -> dict[str, PriorLike]:
        """The correlations' factor is uniform, and that of the deviations is the rest of their joint prior.

        Where a correlation is fixed or has a prior of the user's, each deviation has a lone effect's prior.
        """

        def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
            precision = self._precision(effects, theta, scales)
            deviations = effects.deviations({effects.sd: value})
            total = jnp.zeros(())
            for block, sd, root in zip(effects.blocks, deviations, _roots(effects, scales), strict=True):
                if block.correlation in {*given, *(fixed or ())}:
                    lone = jax.vmap(covariances.log_matrix_f, (0, None, 0))
                    sizes = precision * jnp.sqrt(diagonal(root.T @ root))
                    total += lone(sd[:, None], jnp.ones((1, 1)), sizes[:, None, None]).sum()
                else:
                    total += covariances.log_matrix_f(sd, block.correlations(theta), precision * root)
                    total -= covariances.log_uniform_correlation(block.size)
            return total

        def uniform(size: int) -> Prior:
            constant = covariances.log_uniform_correlation(size)
            words = f"jointly with {effects.sd}"
            return Prior(lambda value: jnp.asarray(constant), words, normalised=True, vague=True)

        words = "Jeffreys's, tapered to be proper: matrix F, on the scale of one group's standard error"
        correlations = {block.correlation: uniform(block.size) for block in effects.correlated}
        return {effects.sd: Prior(log_density, words, normalised=True, vague=True), **correlations}


def names_of(effects: Sequence[Effects]) -> list[str]:
    """The names of the parameters that the effects bring."""
    return [name for each in effects for name in each.params]


def with_effects(
    family: Family, link: str, design: Design, effects: Sequence[Effects], given: Given
) -> Parts:
    """The parts of a regression whose predictor has these effects too."""
    added = names_of(effects)
    of_others = {name: prior for name, prior in given.items() if name not in added}
    fixed = family.parts(design, link, of_others)
    if fixed.is_bounded:
        raise ModelError(
            f"Normal random effects would take the predictor where the {link} link of the {family.name} "
            f"family gives no mean. Use the {family.links[0]} link."
        )
    if clashes := [name for name in added if name in fixed.params or added.count(name) > 1]:
        raise ModelError(f"Two parameters would be called {clashes[0]!r}. Rename the column of the groups.")
    single = (
        family.parts(replace(design, trials_column=None), link, of_others) if design.has_trials else fixed
    )
    mixed = _Mixed(
        fixed, design, effects, lambda predictor, theta: single.distribution(predictor, theta, None)
    )
    if "intercept" not in fixed.params or "intercept" in given:
        mixed = replace(mixed, fixed=fixed._replace(level=None))

    params = dict(fixed.params)
    prior = dict(fixed.prior)
    requires = dict(fixed.requires)
    for name in ("intercept", "cutpoints", "coefficients"):
        default = prior.get(name)
        if isinstance(default, Prior) and name not in given and params[name].size:
            prior[name] = mixed.widened(name, default)
    for each in effects:
        params |= each.params
        prior |= mixed.spread_prior(each, given)
        requires |= {} if each.sd in given else _requirements(each)

    shape = fixed.params["coefficients"].shape[:-1]
    named = {f"{each.by}_effect" if each.by in params else each.by: each for each in effects}

    def predictor(theta: Theta, x: Covariates) -> Array:
        return fixed.predictor(theta, x) + sum(
            each.term(theta[name], x, shape) for name, each in named.items()
        )

    return fixed._replace(
        params=params,
        prior=prior | dict(given),
        predictor=predictor,
        scales=mixed.scales,
        start=mixed.start,
        requires=requires,
        effects={name: Effect(e.by, partial(e.distribution, predictors=shape)) for name, e in named.items()},
    )


def name_effects(model: Model, effects: Sequence[Effects], outcomes: Sequence[object] = ()) -> None:
    """Name the elements of the effects and of their parameters. `outcomes` each have their own effects."""
    titles = dict(model.titles)
    for each, law in zip(effects, model.marginal.laws, strict=True):  # type: ignore[attr-defined]
        titles |= each.titles
        titles[law.name] = [f"{outcome},{name}" for outcome in outcomes for name in each.names] or each.names
    model.titles = titles
