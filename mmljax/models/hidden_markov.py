"""Hidden Markov models of any component."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fitter import Estimates, Fitted, Options
from mmljax.core.mixture.copies import Copies
from mmljax.core.mixture.prior import inferred_resolution, log_priors, with_several
from mmljax.core.model import Model, Submodel
from mmljax.core.optimise.objective import Problem
from mmljax.core.prior.scales import Scales
from mmljax.core.region.walls import declares_walls
from mmljax.core.series.hidden import HiddenMarkovLikelihood
from mmljax.core.series.hidden_starts import hidden_start, in_order, start_count
from mmljax.core.spaces import wrap
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import SUCCESSES, Status
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.fitters.dense import DenseFitter, first_pass, is_final, reconsider
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.fitters.modes import KEPT, Modes
from mmljax.host.runtime.engine import Engine

# The dense solver's work grows as the sixth power of the states.
MAX_STATES = 12
# Every start takes this many steps. It is then given up if it trails the best by more than so many nits for
# each parameter, and more than the second for each parameter and row, since differences grow with the rows.
HEAT = 3
BEHIND = 4.0
BEHIND_EACH_ROW = 0.01


def _starts(problem: Problem, data: Data, key: Array, init: Theta) -> Array:
    """The user's values, if there are any, go into the first."""
    model = problem.model
    assert isinstance(model, HiddenMarkov)

    def start(number: Array) -> Array:
        theta = model.start_of(data, problem.scales, key, number)
        given = {name: jnp.where(number == 0, value, theta[name]) for name, value in init.items()}
        return problem.layout.point(theta | given)

    return jax.vmap(start)(jnp.arange(start_count(model.k) + bool(init)))


def _has_collapsed(problem: Problem, data: Data, key: Array, point: Array) -> Array:
    likelihood = problem.model.unrounded
    assert isinstance(likelihood, HiddenMarkovLikelihood)
    widths = inferred_resolution(problem.model, data).width
    return likelihood.has_collapsed(problem.layout.theta(point), data, widths)


def _point_of(problem: Problem, data: Data, key: Array, values: Array) -> Array:
    return problem.layout.point(problem.layout.unflatten(values))


def _is_continuous(problem: Problem, data: Data) -> bool:
    return bool(problem.model.unrounded.continuous(data).any())


def _may_collapse(minimiser: Minimiser) -> np.ndarray:
    """Which of the chunk's datasets repeat a value that has a density. A state could hold it alone."""
    y, _, weights = minimiser.engine.chunk.data
    ordered = np.sort(np.where(weights[..., None] > 0, y.reshape(*y.shape[:2], -1), np.nan), 1)
    return (np.diff(ordered, axis=1) == 0).any((1, 2)) & minimiser.engine.known(
        minimiser.problem, _is_continuous
    )


def _are_collapsed(minimiser: Minimiser, rows: np.ndarray, fitted: Fitted) -> np.ndarray:
    """Which fits have a state on one repeated value, or ran off towards that."""
    may_collapse = _may_collapse(minimiser)[rows]
    is_collapsed = may_collapse & (fitted.findings.status == Status.DIVERGED)
    suspects = np.flatnonzero(may_collapse & fitted.findings.succeeded)
    if len(suspects):
        points = minimiser.run(_point_of, rows[suspects], fitted.estimates.values[suspects])
        is_collapsed[suspects] = minimiser.run(_has_collapsed, rows[suspects], points)
    return is_collapsed


def _peaks(minimiser: Minimiser, rows: np.ndarray, starts: np.ndarray) -> Modes:
    """Where each of a dataset's starts leads. After a few steps, those that are far behind are given up."""
    shape = starts.shape[:2]
    each = np.repeat(rows, shape[1])
    ends = minimiser.approach(each, starts.reshape(len(each), -1), HEAT)
    is_unfinished = (ends.status == Status.MAX_STEPS).reshape(shape)
    costs = np.where(
        is_unfinished | (ends.status == Status.OK).reshape(shape), ends.cost.reshape(shape), np.inf
    )
    sizes = minimiser.problem.scales["observations"][rows, None]
    margin = minimiser.problem.layout.size * np.maximum(BEHIND, BEHIND_EACH_ROW * sizes)
    is_near = costs <= costs.min(1, keepdims=True) + margin
    may_collapse = _may_collapse(minimiser)[each]

    def finish(is_chosen: np.ndarray) -> np.ndarray:
        chosen = np.flatnonzero(is_chosen & is_unfinished)
        if len(chosen):
            tree_set(ends, chosen, minimiser.approach(each[chosen], ends.chart.anchor[chosen]))
        is_peak = np.asarray(np.isin(ends.status, SUCCESSES))
        suspects = np.flatnonzero(is_peak & may_collapse)
        if len(suspects):
            is_peak[suspects] = ~minimiser.run(_has_collapsed, each[suspects], ends.chart.anchor[suspects])
        return is_peak.reshape(shape)

    # A state that closes in on one value has no peak, however low its cost. It must not keep the others out.
    has_arrived = finish(is_near)
    is_misled = (is_near & ~has_arrived).sum(1, keepdims=True) > 0
    if is_misled.any():
        has_arrived = finish(is_misled & ~is_near)
    charts = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), ends.chart)
    return Modes(charts, np.where(has_arrived, ends.cost.reshape(shape), np.inf))


def _ordered(problem: Problem, data: Data, key: Array, point: Array) -> Array:
    layout = problem.layout
    first = next(name for name, space in list(layout.spaces.items())[1:] if space.size)
    ordered = layout.point(in_order(layout.theta(point), first))
    return jnp.where(jnp.isfinite(ordered).all(), ordered, point)


def _label_credit(model: Model, estimates: Estimates) -> np.ndarray:
    """What leaving out the states' order saves: `log k!`, less whatever relabelled estimates overlap.

    The overlap of two states is the Bhattacharyya coefficient of their most distinct parameter's difference
    and its negative, which bounds that of the whole (Kolchinsky and Tracey 2017).
    """
    assert model.unrounded.state_places is not None
    places = model.unrounded.state_places[0]
    values = estimates.values[:, places]
    stderr = estimates.stderr[:, places]
    gaps = values[:, :, None] - values[:, None]
    gaps = np.where(model.layout.angles()[places[0]], wrap(gaps), gaps)
    with np.errstate(all="ignore"):
        distances = np.nan_to_num((gaps / (stderr[:, :, None] + stderr[:, None])) ** 2).max(-1)
    return math.lgamma(len(places) + 1) - np.log1p(np.tril(np.exp(-distances / 2), -1).sum(2)).sum(1)


class _HiddenFitter(DenseFitter):
    """The dense fitter, from starts of its own, and about only one of a peak's `k!` relabellings."""

    def _best_start(self, minimiser: Minimiser, options: Options, rows: np.ndarray) -> np.ndarray:
        init = {name: np.broadcast_to(part, (len(rows), *part.shape)) for name, part in options.init.items()}
        starts = minimiser.run(_starts, rows, init)
        peaks = _peaks(minimiser, rows, starts)
        best = tree_take(peaks.chart.anchor, (np.arange(len(rows)), peaks.cost.argmin(1)))
        has_peak = np.isfinite(peaks.cost.min(1, keepdims=True))
        return minimiser.run(_ordered, rows, np.where(has_peak, best, starts[:, 0]))

    def fit(self, runner: Engine, options: Options, rows: np.ndarray, start: np.ndarray) -> Fitted:
        problem = options.problem
        if runner.known(problem, declares_walls):
            raise ModelError(
                "The component's support moves with its parameters, so the likelihood jumps wherever an "
                "edge passes a value. Give the states a component whose support is fixed."
            )
        minimiser = Minimiser(runner, problem)
        start = self._best_start(minimiser, options, rows)
        first = first_pass(runner, options, rows, start)
        fitted = first.fitted(problem)
        doubted = np.flatnonzero(~first.passed_screen & ~is_final(options, first.descent))
        if len(doubted) and problem.method == "mml":
            mode = minimiser.approach(rows[doubted], start[doubted])
            cost = np.full((len(doubted), KEPT), np.inf)
            cost[:, 0] = np.where(mode.status == Status.OK, mode.cost, np.inf)
            charts = tree_take(mode.chart, np.repeat(np.arange(len(doubted))[:, None], KEPT, 1))
            parts: list[PyTree] = [*tree_take((rows, first, start), doubted), Modes(charts, cost)]
            tree_set(fitted, doubted, reconsider(minimiser, *parts))
        fitted.findings.ending[_are_collapsed(minimiser, rows, fitted)] = Status.COLLAPSED
        credit = _label_credit(problem.model, fitted.estimates)
        fitted.estimates.length[:] -= credit
        fitted.estimates.mml87[:] -= credit
        return fitted


_FITTER = _HiddenFitter(
    name="mml87",
    methods=("mml", "mml87", "ml", "map"),
    fisher="that of the values with their hidden states, summed along the observed past",
    minimises_formula=True,
    is_dense=True,
    has_regions=True,
    takes_options=True,
    may_state_rows=False,
)


@dataclass(frozen=True, eq=False)
class _State(Submodel):
    def theta(self, theta: Theta) -> Theta:
        """The component is checked at the parameters of the first state."""
        return {name: theta[name][0] for name in self.model.params}


class HiddenMarkov(Copies):
    """A Markov chain chooses the copies. Its prior is a mixture's, with a uniform one for each row."""

    kind = "hidden Markov model"
    chooser = "transitions"
    # Each value comes from a mixture, whose weights are the states' chances.
    reserved = ("transitions", "weights")

    def __init__(self, component: Model, k: int) -> None:
        super().__init__(component, k)
        likelihood = HiddenMarkovLikelihood(component.unrounded, k)
        few = f"the series has fewer values than the {k} states"
        requires = {few: lambda scales: scales["observations"] >= k} | component.requires
        self._assemble(likelihood, _State(component), _FITTER, requires, self._init)

    def start_of(self, data: Data, scales: Scales | None, key: Array, number: Array) -> Theta:
        scales = with_several(self.component, scales, self.k > 1)
        return hidden_start(self.component, self.k, self.submodels[0].data(data), scales, key, number)

    def _init(self, y: Array, x: Covariates = None, *, scales: Scales) -> Theta:
        weights = (jnp.arange(len(y)) < scales["observations"]).astype(float)
        return self.start_of(Data(y, x, weights), scales, jax.random.key(0), jnp.zeros((), int))

    def _scales(self, y: Array, weights: Array, x: Covariates = None) -> Scales:
        own = self.component.scales_of(self.submodels[0].data(Data(y, x, weights))) or {}
        return own | {"observations": weights.sum(), "several": jnp.asarray(self.k > 1)}

    def _log_prior(self, theta: Theta, scales: Scales | None = None) -> Array:
        thetas = {name: theta[name] for name in self.component.params}
        each, gain = log_priors(self.component, thetas, scales, jnp.ones(self.k, bool))
        return self.k * math.lgamma(self.k) + each.sum() + gain


def hidden_markov(component: Model, k: int) -> Model:
    """The sequence whose every value comes from one of `k` copies of `component`, chosen by a Markov chain.

    Its parameters are `transitions`, with a row for each state that is left, and each of the component's with
    the states on a new first axis. A fit lists the states in order of their first parameter, and its `states`
    are their probabilities at each row. To find `k`, pass a model for each to `compare`.

    Args:
        component: Any model of independent rows, with covariates or without.
        k: The number of states.

    Examples:
        >>> import mmljax as mml
        >>> model = mml.hidden_markov(mml.models.poisson(), 2)
        >>> mml.sample(model, {"transitions": [[0.9, 0.1], [0.2, 0.8]], "rate": [1, 9]}, n=200).shape
        (200,)
    """
    if not isinstance(component, Model):
        raise ModelError(f"`component` must be an mml.Model, not {type(component).__name__}.")
    if isinstance(k, bool) or not hasattr(k, "__index__") or not 1 <= k <= MAX_STATES:
        raise ModelError(f"`k` must be a whole number from 1 to {MAX_STATES}, not {k!r}.")
    return HiddenMarkov.of(component, int(k))
