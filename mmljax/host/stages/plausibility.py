"""The last check on every fit, whichever code or method made it."""

import numpy as np

from mmljax.core.status import SUCCESSES, Status
from mmljax.host.records import Estimates

# Floats span this many nits. No honest message spends more than that on the precision of one number.
FLOAT_RANGE = 1420.0
# The share of a very long message that rounding may account for.
ROUNDING = 1e-6


def reject_absurd(estimates: Estimates, numbers: float | np.ndarray, *, has_length: bool) -> None:
    """Mark as implausible each success that is not finite, or whose length its own estimate contradicts.

    A length is `-log h - log f` at the estimate, plus the cost of the precision of so many `numbers`.
    """
    with np.errstate(invalid="ignore"):
        gap = np.abs(estimates.length - estimates.cost)
        # This is false for a cost that is not finite, as that of a model's own code may be.
        contradicted = gap > FLOAT_RANGE * (1 + numbers) + ROUNDING * np.abs(estimates.cost)
    absurd = ~np.isfinite(estimates.values).all(1) | (
        has_length & (contradicted | ~np.isfinite(estimates.length))
    )
    estimates.status[absurd & np.isin(estimates.status, SUCCESSES)] = Status.IMPLAUSIBLE
