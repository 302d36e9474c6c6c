"""The Dirichlet distribution of compositions: rows of shares that sum to 1."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher import vectors
from mmljax.core.fisher.families import Family
from mmljax.core.model import Model
from mmljax.core.prior.scales import Scales
from mmljax.core.settings import in_float64
from mmljax.core.spaces import positive, simplex
from mmljax.core.special import log_gap
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree
from mmljax.models import priors
from mmljax.models.families import Beta, Terms, at_zero, log_peak
from mmljax.models.priors import Parameter, PriorLike, assemble, shared

NO_ZEROS = {
    "they include a share of zero, where the Dirichlet density is zero or infinite. If it is a small share "
    "that was rounded, replace it with half the width of the rounding, and divide the row by its sum. If "
    "the part can be absent, merge it with another": lambda scales: scales["least"] > 0
}
VARYING = {
    "the rows are all the same, or there is only one, so they have no spread to estimate": lambda scales: (
        scales["spread"].max() > 0
    )
}


class Dirichlet(Family):
    """The density is that of all the shares but the last, and keeps its digits at large concentrations."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}  # noqa: RUF012
    support = constraints.simplex
    unimodal = True

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = jnp.asarray(concentration, float)
        super().__init__(event_shape=self.concentration.shape, validate_args=False)

    def log_prob(self, value: Array) -> Array:
        alpha = self.concentration
        # A large concentration would magnify the rounding of a row's sum.
        y = jnp.where(value > 0, value, 1) / value.sum(-1, keepdims=True)
        deviance = alpha * log_gap((y - self.mean) / self.mean, y / self.mean)
        at_edge = at_zero(alpha, 1 + jnp.log(alpha.sum()))
        each = jnp.where(value > 0, -deviance - jnp.log(y), at_edge)
        return (each + log_peak(alpha)).sum(-1) - log_peak(alpha.sum())

    def fisher_terms(self) -> Terms:
        return vectors.dirichlet(self)

    def marginal(self, index: int) -> Beta:
        others = jnp.where(jnp.arange(len(self.concentration)) == index, 0, self.concentration)
        return Beta(self.concentration[index], others.sum())

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.dirichlet(key, self.concentration, sample_shape)

    @property
    def mean(self) -> Array:
        return self.concentration / self.concentration.sum()


def _scales(y: Array, weights: Array) -> Scales:
    shares = y / y.sum(1, keepdims=True)
    product = jnp.average((shares * (1 - shares)).sum(1), weights=weights)
    return priors.moments(shares, weights) | {"least": y.min(), "product": product}


def _start(scales: Scales) -> list[Array]:
    # The method of moments: each share's E[y(1 - y)] is the total concentration times its variance.
    variance = (scales["spread"] ** 2).sum()
    total = jnp.where(variance > 0, scales["product"] / variance, len(scales["centre"]))
    return [total * scales["centre"]]


class _OfAnyWidth(Template):
    """`dirichlet()`, which has as many parts as the data have columns."""

    takes_covariates = False

    def __init__(self, alpha: PriorLike, fixed: dict[str, ArrayLike]) -> None:
        self.alpha = alpha
        self.fixed = fixed
        self.name = "dirichlet"

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        if y is None:
            raise ModelError("dirichlet() takes its number of parts from the data, and has none. Pass `d`.")
        if len(y.shape) != 2 or y.shape[1] < 2:
            raise DataError(
                f"dirichlet() needs a row of two or more shares for each observation, but `y` has the shape "
                f"{y.shape}. For one proportion, use beta()."
            )
        d = y.shape[1]
        if d not in self.cache:
            with jax.core.eval_context(), in_float64():
                model = dirichlet(d, alpha=self.alpha)
                self.cache[d] = model.fix(**self.fixed) if self.fixed else model
        return self.cache[d]

    def for_params(self, params: Mapping[str, ArrayLike]) -> Model:
        alpha = {**self.fixed, **params}.get("alpha") if isinstance(params, Mapping) else None
        shape = () if alpha is None else np.shape(alpha)
        return self.sized(np.zeros((1, *shape)), None) if len(shape) == 1 else self

    def fix(self, /, **values: ArrayLike) -> Model:
        return _OfAnyWidth(self.alpha, self.fixed | values)


@shared
def dirichlet(d: int | None = None, *, alpha: PriorLike = None) -> Model:
    """Rows of shares that are above zero and sum to 1, whose mean is `alpha / alpha.sum()`.

    Args:
        d: The number of shares in a row. By default, as many as the data have.
        alpha: A prior. By default each element has that of a gamma shape, since the shares are gamma variates
            with these shapes, divided by their sum.

    Examples:
        >>> import mmljax as mml
        >>> mml.sample(mml.models.dirichlet(), {"alpha": [1e6, 3e6]}, n=1).round(2)
        array([[0.25, 0.75]])
    """
    if d is None:
        return _OfAnyWidth(alpha, {})
    space = positive(simplex(d).shape)
    parameters = {"alpha": Parameter(space, priors.gamma_shape("alpha"), alpha, VARYING)}
    model = assemble("dirichlet", Dirichlet, parameters, _scales, _start, NO_ZEROS)
    model.column_axes = {"alpha": (-1,)}
    return model
