"""A forecast without the parameters' uncertainty, which is what the peers give."""

import numpy as np

from mmljax.host.forecasting import at_values


def at_estimate(fit, steps, x=None, level=0.95):
    """The mean, the low end and the high end, in a row for each step."""
    tails = np.full(steps, (1 - level) / 2)
    future = fit.schema.new_covariates(x)
    return at_values(fit.bound, fit.estimates.values, fit.dataset, future, tails, 0)[0].T
