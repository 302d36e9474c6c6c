"""What the regressions of a label share: how they find the labels, and the form of their priors."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher import families
from mmljax.core.model import Model, Titles
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import labelled
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.observations import Observed, observed
from mmljax.models.families import Terms
from mmljax.models.priors import Fixed
from mmljax.models.regressions import summaries
from mmljax.models.regressions.design import Design
from mmljax.models.regressions.links import Link
from mmljax.models.regressions.parts import Given, Parts

Names = tuple[Hashable, ...]


class Outcome(families.Family, dist.CategoricalLogits):
    """One of several labels, whose log-probabilities are concave in the parameters."""

    unimodal = True

    def __init__(self, logits: Array) -> None:
        super().__init__(logits, validate_args=False)

    def fisher_terms(self) -> Terms:
        logs = jax.nn.log_softmax(self.logits)
        return [(jnp.exp(logs), logs)]


@dataclass(frozen=True)
class LabelFamily:
    """A `Family` of this many `outcomes`. The data set that number, and until then it is 2."""

    outcomes: int = 2

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]
    takes_trials: ClassVar[bool] = False
    # The parameter that has an element for each outcome but one.
    levels: ClassVar[str]

    def parts(self, design: Design, link: str, given: Given) -> Parts:
        raise NotImplementedError

    def titles(self, labels: Names, columns: Names) -> Titles:
        """The names along the axes of the parameters."""
        raise NotImplementedError

    def template(self, for_labels: Callable[["LabelFamily", Names], Model]) -> Model:
        return OfLabels(self, for_labels)

    def name_outcomes(self, model: Model, labels: Names, design: Design) -> None:
        model.coding = labelled(labels)
        model.titles = {**model.titles, **self.titles(labels, design.columns.titles or ())}

    def with_own_predictors(self, labels: Names) -> Names:
        return ()

    def check(self, y: Observed) -> None:
        """Refuse labels that the family cannot use."""

    def summaries(self, design: Design, link: Link, y: Array, weights: Array, x: Covariates) -> Scales:
        """The binomial's summaries of the design, and each outcome's share once half a count is added."""
        rows = design.rows(1.0 * (y > 0), weights, x)
        scales = summaries.of_trials(rows, link, design.columns.padding_scales(x), design.has_intercept)
        counts = weights @ (y[:, None] == np.arange(self.outcomes)) + 0.5
        kept = ("means", "root", "blur", "rows", "level_means", "level_offset", "offset_spread", "spare")
        return {name: scales[name] for name in kept if name in scales} | {"shares": counts / counts.sum()}

    def log_uniform(self, log_jacobian: Array) -> Array:
        """The uniform log-density of the probabilities, in coordinates that have this Jacobian to them."""
        return math.lgamma(self.outcomes) + log_jacobian

    def following(
        self,
        log_density: Callable[[Array, Array, Scales], Array],
        log_information: Callable[[Theta, Scales], Array] | None,
        description: Callable[[Scales], str],
    ) -> Prior:
        """The coefficients' prior, whose scale follows the levels as their standard errors do.

        Args:
            log_density: Of the coefficients, given the log of the factor by which the scale has changed.
            log_information: The log of what a row tells of a coefficient, at the levels in `theta`. It is
                None if those have a prior of the user's.
            description: What a report says.
        """

        def given_levels(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
            log_factor = jnp.zeros(())
            if log_information is not None and self.levels not in (fixed or ()):
                at_levels = log_information({**theta, "coefficients": value}, scales)
                log_factor = (jnp.log(scales["information"]) - at_levels) / 2 * scales.get("within", 1)
            return log_density(value, log_factor, scales)

        return Prior(given_levels, description, normalised=True)


class OfLabels(Template):
    """A regression that is built for the labels that `y` holds.

    Args:
        family: Of any number of outcomes.
        for_labels: From the family of the right number, and their labels, to a template.
    """

    def __init__(self, family: LabelFamily, for_labels: Callable[[LabelFamily, Names], Model]) -> None:
        self.family = family
        self.for_labels = for_labels
        self.name = None

    def _labels(self, y: Observed | None) -> Names:
        levels = None if y is None else y.labels()
        if y is None or levels is None:
            raise ModelError(
                f"The {self.family.name} family takes its outcomes from the labels in `y`, and here there "
                "are none to read. Pass labels, not intervals or traced values; or use a fit's `model`."
            )
        if not len(y):
            raise DataError("The dataset is empty. At least one observation is needed.")
        if len(levels.labels) < 2:
            has = f"only the label {listed(levels.labels)}" if levels.labels else "no labels"
            raise DataError(
                f"{y.name} has {has}, but the {self.family.name} family needs two or more. Declare them in a "
                "pandas Categorical, which may hold fractions, and labels that do not occur."
            )
        self.family.check(y)
        return levels.labels

    def _with(self, labels: Names) -> Model:
        # Labels are told apart by how they are written, since False equals 0.
        key = (OfLabels, repr(labels))
        if key not in self.cache:
            self.cache[key] = self.for_labels(replace(self.family, outcomes=len(labels)), labels)
        self.cache[key].name = self.name
        return self.cache[key]

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        y = observed(y)
        return self._with(self._labels(y)).sized(y, x, n)

    def for_params(self, params: Mapping[str, ArrayLike]) -> Model:
        """The outcomes are 0, 1, 2 and so on."""
        given = params if isinstance(params, Mapping) else {}
        shape = np.shape(given.get(self.family.levels, given.get("coefficients", 0)))
        return self._with(tuple(range(shape[0] + 1))) if shape else self

    def fix(self, /, **values: ArrayLike) -> Self:
        values = copy.deepcopy(values)
        fixed = copy.copy(self)
        fixed.for_labels = lambda family, labels: self.for_labels(family, labels).fix(**values)
        return fixed
