"""The subsets for a user's model: by sufficient statistics if it has them, and otherwise by fitting."""

import numpy as np

import mmljax.models as models
from mmljax.core.dataset import tree_take
from mmljax.core.model import Model
from mmljax.host.data.datasets import Datasets
from mmljax.models.discrete import Categorical
from mmljax.searches.subsets.base import Subsets
from mmljax.searches.subsets.fitted import FittedSubsets
from mmljax.searches.subsets.linear import Linear, recorded_step
from mmljax.searches.subsets.summed import Counts, Labels


def is_usual(model: Model, usual: Model) -> bool:
    """The models that the catalogue builds from the same arguments share their functions."""
    return all(vars(model).get(name) is vars(usual)[name] for name in ("log_prior", "log_likelihood"))


def subsets_for(model: Model, whole: Datasets, *, noise: float = 1.0) -> Subsets:
    """`whole` has been read for the `model`. `noise` is as for `Linear`.

    `normal`, `poisson`, `categorical` and `linear_regression`, with default priors, get conjugate ones.
    """
    (group,) = whole.groups
    y, x, _ = tree_take(group.example, slice(group.own_rows(0)))
    built = whole.model
    if built.uncensored is not None:
        return FittedSubsets(whole)
    if is_usual(model, models.poisson()):
        return Counts(y)
    if is_usual(model, models.normal()):
        return Linear(y, noise=noise, step=recorded_step(y))
    if isinstance(built, Categorical) and built.alpha is not None and built.params:
        return Labels(y.astype(int), built.labels, built.alpha)
    if built.padding is not None and built.padding.condensed is not None and "intercept" in built.params:
        padded = built.padding.covariates(x, y.shape)
        if not np.any(padded["offset"]):
            columns = np.asarray(padded["columns"])[:, : built.params["coefficients"].size]
            names = tuple(built.titles.get("coefficients", ()))
            return Linear(y, columns, names, noise=noise, step=recorded_step(y))
    return FittedSubsets(whole)
