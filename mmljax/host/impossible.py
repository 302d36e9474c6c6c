"""Finding the rows that a likelihood rules out, to explain a fit that found no start."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.likelihood.base import computed_now
from mmljax.core.model import Model
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.settings import in_float64

# Each row is tried at this many points around the middle of the parameters' spaces.
POINTS = 16


def ruled_out_note(model: Model, data: Data | None) -> str:
    """A sentence that names the first row with no finite log-density at any point, if other rows have one."""
    if data is None or not model.independent:
        return ""
    layout = model.layout

    def log_probs(step: Array, data: Data) -> Array:
        return model.unrounded.log_probs(layout.theta(layout.move(jnp.asarray(layout.origin()), step)), data)

    steps = np.random.default_rng(0).normal(size=(POINTS, layout.size))
    with in_float64():
        logs = computed_now(jax.vmap(log_probs, (0, None)), steps, data)
    counted = data.weights > 0
    rows = np.flatnonzero(~np.isfinite(logs).any(0) & counted)
    if not (len(rows) and np.isfinite(logs[:, counted]).any()):
        return ""
    others = f", and to {len(rows) - 1:,} more" * (len(rows) > 1)
    value = data.y[rows[0]] if model.uncensored is None else np.array(ends_of(data.y[rows[0]]))
    what = "probability 0" if (logs[:, rows] == -np.inf).all() else "no finite log-likelihood"
    row = f"row {rows[0]}, {value}"
    return f" At each of {POINTS} points tried, the model gives {what} to {row}{others}."
