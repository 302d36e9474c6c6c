"""Whether the order of independent rows can say anything against a model.

Rows that were sorted or grouped by their own values have residuals that come in runs, however good the model.
Sorting by a covariate does no such thing, because the model is conditional on the covariates. The rows of a
mixture may be grouped by their classes.
"""

import numpy as np

from mmljax.core.jaxpr import primitives as kinds
from mmljax.core.jaxpr.graph import Dataflow

# Values that are sorted within groups rise at 4 steps in 5 before the groups, of 5, are large enough to make
# their residuals correlate. A series with no steep trend rises at about half of its steps.
MOSTLY = 0.78
# Within the runs of a covariate, this allows for a few groups that the covariates do not tell apart.
NEARLY_ALL = 0.9
# Values that are sorted within the runs of a covariate show it only if most rows are inside a run.
INSIDE = 0.5

# These operations make a mixture of densities. `logsumexp` takes the size of its sum.
_ARITHMETIC = {*kinds.PICKING, *kinds.PRODUCTS, *kinds.SUMS, "abs"}


def _is_monotone(steps: np.ndarray, share: float = 1.0) -> bool:
    rises = np.count_nonzero(steps > 0)
    falls = np.count_nonzero(steps < 0)
    return bool(max(rises, falls) >= share * (rises + falls))


def _is_expanded_table(rows: np.ndarray) -> bool:
    """Whether equal rows all stand together, as they do when a table of frequencies is written out."""
    firsts = rows[np.append(True, (rows[1:] != rows[:-1]).any(1))]
    return len(firsts) <= INSIDE * len(rows) and len(np.unique(firsts, axis=0)) == len(firsts)


def adds_densities(flow: Dataflow) -> bool:
    """Whether a log-likelihood of `(theta, y, x)` has the log of a sum with a density in it."""
    observed = flow.downstream(flow.arguments[1])
    exponentials = (
        op.outputs[0] for op in flow.operations if op.name in kinds.EXPONENTIALS and op.inputs[0] in observed
    )
    terms = flow.downstream(exponentials, lambda op: op.name in _ARITHMETIC)
    sums = (op.outputs[0] for op in flow.operations if op.name in kinds.SUMS and op.outputs[0] in terms)
    totals = flow.downstream(sums, lambda op: op.name in _ARITHMETIC)
    logs = (op for op in flow.operations if op.name in kinds.LOGARITHMS)
    return any(op.inputs[0] in (terms if op.name == "log1p" else totals) for op in logs)


def sets_zero_apart(flow: Dataflow) -> bool:
    """Whether a log-likelihood of `(theta, y, x)` asks if `y` is zero, as a zero-inflated one does."""
    return any(
        op.name in {"eq", "gt"}
        and flow.source(op.inputs[0]) in flow.arguments[1]
        and flow.literal(op.inputs[1]) == 0
        for op in flow.operations
    )


def is_arranged(y: np.ndarray, x: np.ndarray) -> bool:
    """Whether the rows seem to be in an order that depends on `y`. Both arrays have a row for each."""
    steps = np.diff(x, axis=0)
    if ((steps > 0).all(0) | (steps < 0).all(0)).any():
        # A covariate, such as the time, accounts for the order. But one of many may copy a sorted `y`.
        return x.shape[1] > 1 and any(map(_is_monotone, np.diff(y, axis=0).T))
    stays = (steps == 0).T
    runs = [inside for inside in (*stays, stays.all(0)) if inside.mean() >= INSIDE]
    for changes in np.diff(y, axis=0).T:
        if _is_monotone(changes, MOSTLY) or any(_is_monotone(changes[inside], NEARLY_ALL) for inside in runs):
            return True
    return _is_expanded_table(np.hstack([y, x]))
