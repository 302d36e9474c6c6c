"""How a fit ended, and the findings that decide it. Failure is a value, so that it survives `vmap`."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Status(IntEnum):
    """Results carry the lower-case name."""

    OK = 0
    BOUNDARY = 1
    MAX_STEPS = 2
    DIVERGED = 3
    UNIDENTIFIED = 4
    STALLED = 5
    NO_START = 6
    INEXACT_FISHER = 7
    UNNORMALISED = 8
    MOVING_SUPPORT = 9
    SAMPLER_MISMATCH = 10
    WRONG_FISHER = 11
    UNDERFLOW = 12
    NOT_CODED = 13
    IMPRECISE = 14
    IMPLAUSIBLE = 15
    SOLVER_FAILED = 16
    WRONG_SLOPE = 17
    MISSING_DATA = 18
    UNREADABLE = 19
    OUTSIDE_SUPPORT = 20
    INVALID_WEIGHTS = 21
    EMPTY = 22
    UNSUITABLE = 23
    TOO_COARSE = 24
    INEXACT_INTEGRAL = 25
    COLLAPSED = 26
    OTHER_LEVELS = 27
    # The rest pass between the rounds of a fit, and are never reported.
    RUNNING = 28
    ILL_CONDITIONED = 29
    KINKED = 30


SUCCESSES = (Status.OK, Status.BOUNDARY)
MODEL_FAULTS = (Status.UNNORMALISED, Status.MOVING_SUPPORT, Status.SAMPLER_MISMATCH, Status.WRONG_FISHER)


def is_among(status: np.ndarray, statuses: Iterable[Status]) -> np.ndarray:
    """`np.isin`, in a tenth of its time, for which a small fit asks many times."""
    flags = np.zeros(len(Status), bool)
    flags[list(map(int, statuses))] = True
    return flags[status]


EXPLANATIONS = {
    Status.OK: "converged",
    Status.BOUNDARY: (
        "the optimum lies on the edge of the parameter space or of the prior, or where a support that moves "
        "meets a row. Standard errors do not have their usual meaning there"
    ),
    Status.MAX_STEPS: (
        "the optimiser had not converged when it ran out of steps. Raise `max_steps`, or pass an `init` "
        "closer to the answer"
    ),
    Status.DIVERGED: (
        "the estimate diverged: the objective keeps falling as parameters run off to infinity or zero, as "
        "it does with separated or constant data, with every row censored, or where the density is infinite "
        'at an edge that moves. Use method="mml" with a proper prior'
    ),
    Status.UNIDENTIFIED: (
        "the Fisher information is singular, so the data do not determine every parameter. Remove or fix "
        'the redundant ones, or use method="mml" with a proper prior'
    ),
    Status.STALLED: (
        "the optimiser stalled at a point that is not a minimum. The objective may jump, or end at a wall "
        "that the parameters' spaces do not describe. Restate the model, or pass another `init`"
    ),
    Status.NO_START: (
        "no starting point gave a finite log-likelihood, log-prior and gradient. Check the parameters' "
        "spaces, check that the model allows every observation, or pass `init`. A solver gives NaN where it "
        "raises an error, runs out of steps (`max_steps`) or is given times that do not increase"
    ),
    Status.INEXACT_FISHER: (
        "the Fisher information could not be integrated accurately, because the density is too irregular "
        "or is computed with too much rounding error. Pass `fisher`, or `sample` in place of `support`"
    ),
    Status.UNNORMALISED: (
        "the likelihood does not integrate to 1 over its `support`. Restore any normalising constant that "
        "was dropped, and check that `support` is the space of one observation. With `sample`, check that "
        "it draws from this likelihood, and that the likelihood is -inf at values that cannot be drawn. "
        "For vectors with peaks far apart, which a grid can miss, pass `sample`"
    ),
    Status.MOVING_SUPPORT: (
        "the mean score is not zero. Either the support moves with the parameters, as in uniform(0, θ), "
        "where `F` is infinite; or the density jumps inside its support; or a normalising constant that "
        'depends on the parameters was dropped. Such a support is fitted only by the methods "mml", "ml" and '
        '"map", with independent rows and up to 50 parameters, and not in a mixture or with row parameters'
    ),
    Status.SAMPLER_MISMATCH: (
        "the mean score of the draws from `sample` is not zero. Either `sample` and `log_likelihood` "
        "describe different distributions, a normalising constant was dropped so that the likelihood does "
        "not integrate to 1, the support moves with the parameters, or an outcome that carries the "
        "information is too rare to be drawn"
    ),
    Status.WRONG_FISHER: (
        "the matrix from `fisher` or `fisher_terms` is not the variance of the likelihood's score. It must "
        "be that of one observation, in the order and the coordinates of `params`. Correct it, or leave it "
        "out and pass `support` or `sample`, so that it is derived"
    ),
    Status.UNDERFLOW: (
        "a rate or a probability underflows or overflows in some row before the estimate is reached, which "
        "stops the fit like a wall. Look for a covariate that is far from the rest, or write the likelihood "
        "in logs"
    ),
    Status.NOT_CODED: "the model's own code gave no estimate in the parameters' spaces, or no finite length",
    Status.IMPRECISE: (
        "the posterior-expected divergence could not be found accurately. It is infinite, or nearly so, when "
        "the posterior has heavy tails, as a scale's has with very few data. Use a less vague prior, or "
        'method="mml"'
    ),
    Status.IMPLAUSIBLE: (
        "the result failed its last check: an estimate is not finite, or the length is nowhere near the cost "
        "of the data at the estimate. The posterior may be too narrow for float64. Rescale the data, or "
        "restate the model so that no scale can shrink to nothing"
    ),
    Status.SOLVER_FAILED: (
        "the model's solver gives NaN, raises an error or runs out of steps at parameters that the data do "
        "not rule out, which stops the fit like a wall. Raise its `max_steps` or `mxstep`, use a solver for "
        "stiff equations, or give those parameters no prior mass"
    ),
    Status.WRONG_SLOPE: (
        "the derivative of the model's solver does not match the changes in its values. A loop has no "
        "derivative in what it only compares, as in bisection or at a switch in an ODE. Use "
        "jax.lax.custom_root, solve each side of a switch apart, correct any custom derivative, or tighten "
        "the solver's tolerance"
    ),
    Status.MISSING_DATA: "the data hold a missing (NaN) or infinite value",
    Status.UNREADABLE: (
        "the dataset holds text, its arrays have the wrong shapes or different lengths, or a covariate "
        "indexes past the end of an array. A model whose parameters take their shapes from the data fits "
        "only the commonest shape in a batch"
    ),
    Status.OUTSIDE_SUPPORT: (
        "an observation lies outside the model's support (on a sphere, it is not of unit length), or an "
        "interval's `low` is above its `high`"
    ),
    Status.INVALID_WEIGHTS: (
        "a weight is negative, missing (NaN) or infinite, or the weights, which are frequencies, total too "
        "few rows for the model"
    ),
    Status.EMPTY: "the dataset is empty",
    Status.OTHER_LEVELS: (
        "a factor has only one level or lacks one that the model names, or a column has a label that has no "
        "place among those of the other datasets. Fit it by itself for the cause"
    ),
    Status.UNSUITABLE: "the data do not meet one of the model's requirements",
    Status.COLLAPSED: (
        "a hidden state has closed in on a value that repeats, where its density has no bound. Use fewer "
        "states, or a component that gives such values a probability, as one of counts or of labels does"
    ),
    Status.TOO_COARSE: (
        "the density changes too much across a cell of width `accuracy` to stand for its probability, and "
        "this model's cells cannot be integrated. That needs independent rows, each a single value with a "
        "stated `support`, a multivariate normal or a table of those, and no code of the model's own. Use "
        "such a model, or leave out `accuracy` to treat the values as exact"
    ),
    Status.INEXACT_INTEGRAL: (
        "an integral within the likelihood is not accurate. The intervals of `between` need a density "
        "without jumps or separate peaks. Random effects need a smooth likelihood that holds at every likely "
        "value of an effect, and few effects in a group if the data say little of each"
    ),
}


class Findings(NamedTuple):
    """Each field has an entry for each dataset. A stage records what it finds here, and sets no status."""

    reading: np.ndarray  # `Status.OK`, or what the reader found wrong with the data.
    ending: np.ndarray  # How the fitter's own search ended.
    fault: np.ndarray  # `Status.OK`, or what the audit found wrong with the likelihood.
    is_unsuitable: np.ndarray  # The data fail one of the model's requirements.
    is_on_plateau: np.ndarray  # The search stopped where the objective is level, and not at an optimum.
    has_no_code: np.ndarray  # The formula is shorter than any message, and no region could take its place.
    underflows: np.ndarray  # Floating point, and not the data, bounds the region.
    is_implausible: np.ndarray  # The estimate is not finite, or it contradicts the length.
    is_too_coarse: np.ndarray  # The density cannot stand for the cells of the rounded data.
    is_level: np.ndarray  # The likelihood of the cells no longer changes as a scale shrinks.

    @classmethod
    def blank(cls, count: int) -> "Findings":
        """Findings that nothing is wrong."""
        types = {name: np.int8 if name in {"reading", "ending", "fault"} else bool for name in cls._fields}
        return cls(**{name: np.zeros(count, kind) for name, kind in types.items()})

    @property
    def status(self) -> np.ndarray:
        """Each dataset's status, which the first of these cases that applies decides."""
        cases = [
            (self.reading != Status.OK, self.reading),
            (self.is_unsuitable, Status.UNSUITABLE),
            # A faulty likelihood explains any failure of the search.
            (self.fault != Status.OK, self.fault),
            (~is_among(self.ending, SUCCESSES), self.ending),
            (self.is_on_plateau | self.has_no_code, Status.DIVERGED),
            (self.underflows, Status.UNDERFLOW),
            (self.is_implausible, Status.IMPLAUSIBLE),
            (self.is_too_coarse, Status.TOO_COARSE),
            (self.is_level, Status.BOUNDARY),
        ]
        status = self.ending.astype(np.int8)
        for applies, verdict in reversed(cases):
            np.copyto(status, verdict, casting="unsafe", where=applies)
        return status

    @property
    def succeeded(self) -> np.ndarray:
        return is_among(self.status, SUCCESSES)
