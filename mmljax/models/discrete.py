"""Distributions of labels and counts. Those of unbounded counts share one prior on their mean."""

import copy
from collections.abc import Hashable, Sequence
from operator import index
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import xlog1py, xlogy
from jax.typing import ArrayLike
from scipy import special

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.settings import in_float64
from mmljax.core.spaces import interval, positive, simplex
from mmljax.core.spaces.record import Labels, labelled
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.observations import arranged, observed
from mmljax.models import priors
from mmljax.models.families import Geometric, NegativeBinomial, Poisson
from mmljax.models.priors import Parameter, PriorLike, assemble, shared

# The prior on a negative binomial's size is flat in the log down to here, or to this share of a small mean.
SMALL_SIZE = 0.1

Numbers: TypeAlias = ArrayLike | Sequence[float]


def _concentrations(name: str, value: Numbers, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(value)
    is_numbers = values.dtype.kind in "fiu" and values.shape in {(), shape}
    if not (is_numbers and np.all((values > 0) & (values < np.inf))):
        several = f", or {shape[0]} of them" if shape else ""
        raise ModelError(f"`{name}` must be a positive number{several}, not {value!r}. Pass a prior as `p`.")
    return np.broadcast_to(values, shape).astype(float)


def _unless_given(p: PriorLike, default: Prior, concentrations: Numbers, names: str) -> dict[str, PriorLike]:
    if p is not None and np.any(np.not_equal(concentrations, 1)):
        raise ModelError(f"Both `p` and {names} set the prior of p. Pass one or the other.")
    return priors.chosen({"p": default}, p=p)


@shared
def binomial(trials: int, a: float = 1, b: float = 1, *, p: PriorLike = None) -> Model:
    """The number of successes in `trials` trials, each of probability `p`. Each row of `y` is one number.

    After `m` successes in `N` trials in all, the estimate is `(m + a - ½)/(N + a + b - 1)`.

    Args:
        trials: The trials behind each row. With 1, the rows are 0 or 1.
        a, b: The parameters of the beta prior.
        p: Any other prior.
    """
    count = np.asarray(trials)
    if count.shape or count.dtype.kind not in "fiu" or not (1 <= count < np.inf and count == np.floor(count)):
        raise ModelError(
            f"`trials` must be one whole number, at least 1, not {trials!r}. If it differs between rows, fit "
            "binomial(1) to y=[1, 0], with the total successes and failures as `weights`."
        )
    trials = int(count)
    a = float(_concentrations("a", a, ()))
    b = float(_concentrations("b", b, ()))
    constant = float(special.betaln(a, b))
    default = Prior(
        lambda value: xlogy(a - 1, value) + xlog1py(b - 1, -value) - constant,
        f"Beta({a:g}, {b:g})",
        lambda key: jax.random.beta(key, a, b),
        normalised=True,
    )
    return Model.from_distributions(
        _unless_given(p, default, (a, b), "`a` or `b`"),
        lambda theta: dist.Binomial(trials, theta["p"]),
        params={"p": interval(0, 1)},
        init=lambda y: {"p": (y.mean() + 0.5) / (trials + 1)},
        name="binomial",
    )


class Categorical(Model):
    """A model of `k` categories, which takes their names from data that are not numbers."""

    k: int
    # The parameter of its prior, if that is a symmetric Dirichlet.
    alpha: float | None
    # In a model that has been `named`, the one that it was made from.
    unnamed: Model | None = None

    @property
    def exchangeable(self) -> bool:
        """Whether it treats all the categories alike."""
        return self.alpha is not None and bool(self.params)

    @property
    def labels(self) -> tuple[Hashable, ...]:
        """The labels, in the order of `p`."""
        return self.support.labels if isinstance(self.support, Labels) else tuple(range(self.k))

    def named(self, labels: tuple[Hashable, ...]) -> Model:
        # Labels are told apart by how they are written, since False equals 0.
        key = (Labels, repr(labels))
        if key not in self.cache:
            self.cache[key] = copy.copy(self)
            self.cache[key].support = labelled(labels)
            self.cache[key].unnamed = self
        return self.cache[key]

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        y = observed(y)
        if y is None or self.support is not None or not y.has_names:
            return self
        return self.named(arranged(y, self.k, exchangeable=self.exchangeable))


class _Counted(Template):
    """The categorical model with a category for each label of the data."""

    takes_covariates = False

    def __init__(self, alpha: Numbers, p: PriorLike, fixed: dict[str, ArrayLike]) -> None:
        self.alpha = alpha
        self.p = p
        self.fixed = fixed
        self.name = "categorical"

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        y = observed(y)
        seen = None if y is None else y.labels()
        if y is None or seen is None:
            raise ModelError(
                "categorical() takes its labels from the data, and here there are none to read. Pass `k`, "
                "or use a fit's `model`."
            )
        k = len(seen.labels)
        if not (k or len(y)):
            raise DataError("The dataset is empty. At least one observation is needed.")
        if k < 2:
            has = f"only the label {listed(seen.labels)}" if k else "no labels"
            cause = "" if k else ": it is wholly missing, or holds fractions, which are not labels"
            raise DataError(
                f"{y.name} has {has}{cause}. categorical() needs two or more. Pass `k`, or declare them in a "
                "pandas Categorical."
            )
        if k not in self.cache:
            with jax.core.eval_context(), in_float64():
                self.cache[k] = categorical(k, self.alpha, p=self.p).fix(**self.fixed)
        return self.cache[k].named(seen.labels)

    def fix(self, /, **values: ArrayLike) -> Model:
        return _Counted(self.alpha, self.p, self.fixed | values)


@shared
def categorical(k: int | None = None, alpha: Numbers = 1, *, p: PriorLike = None) -> Model:
    """One of `k` labels, with the probabilities `p`.

    For a label seen `m` times in `n` rows, the estimate is `(m + α - ½)/(n + Σα - k/2)`. The labels are 0,
    ..., `k - 1`, or text in sorted order, or those of a pandas Categorical in its order. Other integers are
    labels too, in a table or without `k`. A fit's `model.labels` lists them.

    Args:
        k: The number of labels. By default, as many as the data have.
        alpha: The parameter of the Dirichlet prior: one number, or one for each label.
        p: Any other prior.
    """
    if k is None:
        _concentrations("alpha", alpha, np.shape(alpha)[:1])
        return _Counted(alpha, p, {})
    space = simplex(k)
    alphas = _concentrations("alpha", alpha, (index(k),))
    constant = float(special.gammaln(alphas).sum() - special.gammaln(alphas.sum()))
    default = Prior(
        lambda value: xlogy(alphas - 1, value).sum() - constant,
        f"Dirichlet({', '.join(f'{one:g}' for one in np.ravel(alpha))})",
        lambda key: jax.random.dirichlet(key, alphas),
        normalised=True,
    )
    model = Categorical.from_distributions(
        _unless_given(p, default, alphas, "`alpha`"),
        lambda theta: dist.Categorical(theta["p"]),
        params={"p": space},
        init=lambda y: {"p": (jnp.bincount(y.ravel().astype(int), length=k) + 0.5) / (len(y) + k / 2)},
        name="categorical",
    )
    assert isinstance(model, Categorical)
    model.k = index(k)
    model.alpha = float(alphas[0]) if p is None and not np.ptp(alphas) else None
    return model


def _counts(y: Array, weights: Array) -> Scales:
    moments = priors.moments(y, weights)
    n = weights.sum()
    # Half a count more in all gives a scale to data that are all zero.
    mean = moments["centre"] + 0.5 / n
    # Less variance than this beyond the Poisson's could not be seen.
    return {"mean": mean, "excess": jnp.maximum(moments["spread"] ** 2 - mean, mean / jnp.sqrt(n))}


def _log_prior_of_mean(mean: Array, scales: Scales) -> Array:
    """An exponential prior of twice the data's mean, whose pull cancels the Fisher term's half count."""
    alone = -mean / (2 * scales["mean"]) - jnp.log(2 * scales["mean"])
    return priors.among_several(scales, alone, lambda: priors.log_lomax(mean, 2 * scales["mean"]))


def _describe_mean(scales: Scales) -> str:
    return f"{'Lomax(3)' if scales.get('several') else 'exponential'}, of mean {2 * scales['mean']:.3g}"


MEAN = Prior(_log_prior_of_mean, _describe_mean, normalised=True)


@shared
def poisson(*, rate: PriorLike = None) -> Model:
    """The Poisson distribution. Its default estimate is the mean, to within a quarter of a count in all.

    Args:
        rate: A prior, in place of the exponential one whose mean is twice the data's.
    """
    parameters = {"rate": Parameter(positive(), MEAN, rate)}
    return assemble("poisson", Poisson, parameters, _counts, lambda scales: [scales["mean"]])


@shared
def geometric(*, p: PriorLike = None) -> Model:
    """The number of failures before the first success, of probability `p`. Its mean is `(1 - p)/p`.

    Args:
        p: A prior, in place of the one that gives the mean the prior of a Poisson rate.
    """
    default = Prior(
        lambda value, scales: _log_prior_of_mean((1 - value) / value, scales) - 2 * jnp.log(value),
        lambda scales: f"(1 - p)/p is {_describe_mean(scales)}",
        normalised=True,
    )
    parameters = {"p": Parameter(interval(0, 1), default, p)}
    return assemble("geometric", Geometric, parameters, _counts, lambda scales: [1 / (1 + scales["mean"])])


def _size_range(scales: Scales) -> tuple[Array, Array]:
    """The sizes that data can tell apart. Above the mean, a size adds less variance than the Poisson's."""
    return SMALL_SIZE * scales["mean"] / (1 + scales["mean"]), 1 + scales["mean"]


def _log_prior_of_size(size: Array, scales: Scales) -> Array:
    low, high = _size_range(scales)
    return jnp.log((high - low) / jnp.log(high / low)) - jnp.log(size + low) - jnp.log(size + high)


SIZE = Prior(
    _log_prior_of_size,
    lambda scales: "flat in the log from {:.3g} to {:.3g}, tapering beyond".format(*_size_range(scales)),
    normalised=True,
)


@shared
def negative_binomial(*, mean: PriorLike = None, size: PriorLike = None) -> Model:
    """Counts of variance `mean + mean²/size`: geometric at a size of 1, and Poisson in the limit.

    Args:
        mean, size: Priors, in place of that of a Poisson rate, and one that is about flat in the log of
            the size from 0.1 up to the data's mean, and tapers beyond.
    """

    def start(scales: Scales) -> list[Array]:
        return [scales["mean"], scales["mean"] ** 2 / scales["excess"]]

    parameters = {"mean": Parameter(positive(), MEAN, mean), "size": Parameter(positive(), SIZE, size)}
    return assemble("negative_binomial", NegativeBinomial, parameters, _counts, start)
