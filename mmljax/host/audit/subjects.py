"""Which likelihoods within a model need a check, what can be computed of them, and what a check finds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_take
from mmljax.core.distributions import is_normalised
from mmljax.core.fisher.from_support import from_support
from mmljax.core.fisher.information import Information, Query, Route
from mmljax.core.likelihood.base import Likelihood, without_computing
from mmljax.core.model import Leaf, Model
from mmljax.core.prior.support import in_batches
from mmljax.core.programs import compiled
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import MODEL_FAULTS, Status
from mmljax.core.typing import AnyArray, Covariates
from mmljax.host.data.support import bound_for
from mmljax.host.smc.rounds import TOLERANCE

# A random estimate must be wrong by this many of its standard errors, which chance does once in 5e8 tries.
ERRORS = 6.0
# A mistake in a formula shows in nearly every row, so this many are enough.
MAX_CASES = 32
# Indicators are looked for in this many rows and columns.
SCANNED = 2**10
# Values are evaluated in blocks of one size, so that one compilation serves any number of them.
BLOCK = 2**10
# Draws may be correlated within one of this many consecutive groups, as they are in an island of particles.
GROUPS = 16
# With a larger relative error, the draws say too little about the Fisher information to vouch for it.
WORST_ERROR = 0.1


class Finding(NamedTuple):
    """The result of a check. `mass` is NaN if it was not finished, and `part` names a faulty column."""

    status: Status
    mass: float
    part: str = ""

    @property
    def is_fault(self) -> bool:
        return self.status != Status.OK


SOUND = Finding(Status.OK, 1.0)
UNCHECKED = Finding(Status.OK, np.nan)
WRONG_FISHER = Finding(Status.WRONG_FISHER, 1.0)


def roughly(log_mass: float) -> Finding:
    """A mass other than 1, to no more digits than a random estimate has."""
    return Finding(Status.UNNORMALISED, float(f"{np.exp(min(log_mass, 700)):.3g}"))


def _differs(claimed: np.ndarray, computed: np.ndarray, error: np.ndarray | float = 0.0) -> bool:
    """Whether two Fisher matrices differ by more than the tolerance and the standard `error` allow."""
    scale = np.sqrt(np.fmax(np.abs(np.diag(claimed)), np.abs(np.diag(computed))))
    return bool(np.any(np.abs(claimed - computed) > TOLERANCE * np.outer(scale, scale) + ERRORS * error))


class Case(NamedTuple):
    """One observation, which for dependent data is the whole dataset, and the parameters that apply to it."""

    theta: Theta
    y: AnyArray
    x: Covariates


def _is_known_normalised(likelihood: Likelihood, x: Covariates) -> bool:
    return is_normalised(likelihood.example_distribution(x))


def needs_audit(model: Model, x: Covariates, fitted: bool = True) -> bool:
    """Whether any part is taken on trust, when the model is `fitted` or only integrated."""
    if model.submodels:
        return any(needs_audit(part.model, part.x(x), fitted) for part in model.submodels)
    likelihood = model.unrounded
    # An own code answers for its own length, and a sum or a quadrature checks itself at every step.
    if model.code is not None or (fitted and likelihood.route(x) in {Route.SUM, Route.QUADRATURE}):
        return False
    if likelihood.is_known_normalised(x):
        return False
    if (fitted and likelihood.declared_route) or not likelihood.has_distribution:
        return True
    return not likelihood.fact(_is_known_normalised, likelihood.unit_form(x))


def _as_query(model: Model, case: Case) -> tuple[Query, Data]:
    """What the routes to the Fisher information take."""
    query = Query(case.theta, model.layout.embedding(case.theta), True, jax.random.key(0), case.theta)
    y, x = tree_take((case.y, case.x), None) if model.independent else (case.y, case.x)
    return query, Data(y, x, jnp.ones(len(y)))


def _claimed(model: Model, case: Case) -> Array:
    """The Fisher information that the model itself gives."""
    return model.unrounded.fisher(*_as_query(model, case)).matrix


def _integrals(model: Model, space: Space | None, cases: Case) -> Information:
    return jax.lax.map(lambda case: from_support(model.unrounded, *_as_query(model, case), space), cases)


def _log_density(model: Model, case: Case, y: Array) -> Array:
    space = model.unrounded.support_at(case.x) if model.independent else None
    value = model.unrounded.log_prob(case.theta, y, case.x)
    return value if space is None else jnp.where(space.contains(y), value, -jnp.inf)


def _score(model: Model, case: Case, y: Array) -> Array:
    embedding = model.layout.embedding(case.theta)

    def log_density(change: Array) -> Array:
        return model.unrounded.log_prob(model.layout.displace(case.theta, embedding @ change), y, case.x)

    return jax.grad(log_density)(jnp.zeros(model.layout.size))


def _over_values(function: Callable[..., Array], model: Model, case: Case, ys: Array) -> Array:
    return jax.vmap(partial(function, model, case))(ys.reshape(len(ys), *case.y.shape))


@dataclass(frozen=True, eq=False)
class Subject:
    """A likelihood with no parts, some `cases` of it on a first axis, and all the observations `ys`.

    One that is not `fitted` may have no route to the Fisher information, and only its mass matters.
    """

    model: Model
    cases: Case
    ys: np.ndarray
    fitted: bool
    part: str = ""

    def __iter__(self) -> Iterator[Case]:
        return (tree_take(self.cases, index) for index in range(len(self.cases.y)))

    @property
    def _x(self) -> Covariates:
        """Covariates with rows on their first axis."""
        return self.cases.x if self.model.independent else tree_take(self.cases.x, 0)

    @property
    def space(self) -> Space | None:
        """The space of the first row. Its bounds are of no use if they depend on the covariates."""
        return without_computing(self.model.unrounded.support_of_rows, self._x)

    @property
    def claims_fisher(self) -> bool:
        has_matrix = self.fitted and self.model.layout.size > 0
        return has_matrix and self.model.route(self._x) in {Route.FUNCTION, Route.FAMILY}

    @property
    def may_be_censored(self) -> bool:
        """Whether some rows may hold the probability of being censored, with the indicator in `x`."""
        return self.cases.x is not None and (not self.fitted or self.model.route(self._x) is Route.OBSERVED)

    def _claim(self, case: Case) -> np.ndarray:
        return np.asarray(compiled(_claimed, self.model)(case))

    def _at(self, function: Callable[..., Array], case: Case, ys: np.ndarray) -> np.ndarray:
        program = compiled(_over_values, function, self.model)
        return in_batches(partial(program, case), BLOCK)(ys.reshape(len(ys), -1))

    def log_densities(self, case: Case, ys: np.ndarray) -> np.ndarray:
        """The log-likelihood at each of `ys`, which may be flattened."""
        return self._at(_log_density, case, ys)

    def check_fisher(self, case: Case, ys: np.ndarray) -> Finding:
        """Compare the model's own matrix with the variance of the score over its draws, `ys`."""
        if not self.claims_fisher:
            return SOUND
        scores = self._at(_score, case, ys)
        n = len(ys)
        groups = scores[: n // GROUPS * GROUPS].reshape(GROUPS, -1, scores.shape[1])
        mean_error = np.maximum(scores.std(0) / np.sqrt(n), groups.mean(1).std(0) / np.sqrt(GROUPS - 1))
        # The mean score is far from zero if an outcome that carries the information is too rare to be drawn.
        if not np.all(np.abs(scores.mean(0)) <= ERRORS * mean_error):
            return UNCHECKED
        matrices = groups.mT @ groups / groups.shape[1]
        sampled = matrices.mean(0)
        variance = np.abs((scores**2).T @ scores**2 / n - sampled**2)
        error = np.maximum(np.sqrt(variance / n), matrices.std(0) / np.sqrt(GROUPS - 1))
        # Where a few draws hold most of the sum, both the estimate and its error are usually too small.
        settled = np.diag(error) <= WORST_ERROR * np.diag(sampled)
        among = np.ix_(settled, settled)
        if _differs(self._claim(case)[among], sampled[among], error[among]):
            return WRONG_FISHER
        return SOUND if settled.all() else UNCHECKED

    def by_quadrature(self, space: Space | None = None) -> list[Finding]:
        """A finding for each case, over `space` or else over the model's own scalar support."""
        integrals = jax.device_get(compiled(_integrals, self.model, space)(self.cases))
        exact = integrals.fault == Status.OK
        passed = SOUND
        # Summed over the rows, as in a fit, the information is not upset by a row that has next to none.
        if self.claims_fisher and exact.any():
            claimed = np.sum([self._claim(case) for case in compress(self, exact)], axis=0)
            scale = np.sqrt(integrals.abs_diagonal[exact].sum(0))
            rounding = np.finfo(float).eps ** 0.5 * np.outer(scale, scale)
            passed = WRONG_FISHER if _differs(claimed, integrals.matrix[exact].sum(0), rounding) else SOUND
        findings = [passed if is_exact else UNCHECKED for is_exact in exact]
        for index in np.flatnonzero(np.isin(integrals.fault, list(MODEL_FAULTS))):
            findings[index] = Finding(Status(int(integrals.fault[index])), float(integrals.mass[index]))
        return findings


def _chosen_rows(y: np.ndarray, x: Covariates) -> np.ndarray:
    """Rows at both ends of each column, indicators first, and then rows from all through the data."""
    columns = np.hstack([np.reshape(leaf, (len(y), -1)) for leaf in [*jax.tree.leaves(x), y]]).T
    order = np.argsort([len(np.unique(column[:SCANNED])) for column in columns[:SCANNED]], kind="stable")
    ends = np.column_stack([columns.argmax(1), columns.argmin(1)])[order].ravel()
    rows = [*ends[: MAX_CASES // 2], *np.linspace(0, len(y) - 1, MAX_CASES).astype(int)]
    # Repeating the rows of a small dataset keeps to one shape, and so to one compilation.
    return np.resize(list(dict.fromkeys(rows)), MAX_CASES)


def _subject(leaf: Leaf, fitted: bool) -> Subject:
    theta, row_theta, (y, x, weights) = jax.device_get((leaf.theta, leaf.row_theta, leaf.data))
    if leaf.model.independent:
        y, x, row_theta = tree_take((y, x, row_theta), weights > 0)
    else:
        y, x = tree_take((y, x), None)
        row_theta = {}
    # Without covariates or parameters of their own, all the rows have one distribution.
    differ = leaf.model.independent and (x is not None or row_theta)
    rows = _chosen_rows(y, x) if differ else np.zeros(1, int)
    thetas = jax.tree.map(lambda value: np.broadcast_to(value, (len(rows), *np.shape(value))), theta)
    cases = Case(thetas | tree_take(row_theta, rows), *tree_take((y, x), rows))
    return Subject(leaf.model, cases, y, fitted, f"{leaf.label}: " if leaf.label else "")


def subjects_of(model: Model, theta: Theta, data: Data, fitted: bool) -> Iterator[Subject]:
    """The parts of a model that need a check, at these parameters and for one dataset."""
    if not needs_audit(model, data.x, fitted):
        return
    for leaf in bound_for(model, data.y, data.x, len(data.y)).leaves(theta, data):
        if needs_audit(leaf.model, leaf.data.x, fitted) and np.any(leaf.data.weights):
            yield _subject(leaf, fitted)
