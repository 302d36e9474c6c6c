"""Mixtures of any model."""

from mmljax.core.errors import ModelError
from mmljax.core.mixture.model import Mixture
from mmljax.core.model import Model


def mixture(component: Model, k: int) -> Model:
    """The model whose every row comes from one of `k` copies of `component`.

    Its parameters are `weights`, the proportions, and each of the component's with the copies on a new first
    axis. A fit lists them in order of their first parameter. Every row is shared among the copies, in
    proportion to the probability that it came from each. To find `k`, use `cluster`.

    Args:
        component: Any model of independent rows, with covariates or without.
        k: The number of copies.

    Examples:
        >>> import mmljax as mml
        >>> model = mml.mixture(mml.models.poisson(), 2)
        >>> mml.sample(model, {"weights": [0.5, 0.5], "rate": [1, 50]}, n=200).shape
        (200,)
    """
    if not isinstance(component, Model):
        raise ModelError(f"`component` must be an mml.Model, not {type(component).__name__}.")
    if isinstance(k, bool) or not hasattr(k, "__index__") or k < 1:
        raise ModelError(f"`k` must be a whole number of at least 1, not {k!r}.")
    return Mixture.of(component, int(k))
