"""What a failed check means, and what to try, in words that suit the model."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mmljax.host.checks.statistics import Test


class Case(NamedTuple):
    """What the words depend on.

    Attributes:
        family: The name of one row's distribution, in lower case and without spaces; or empty if not known.
        values: "counts", "successes", "labels", "angles", "bounded", "positive" or "real".
        is_positive: Whether every observation is.
        dispersion: Pearson's statistic for each degree of freedom, or NaN if the family gives no variance.
        zeros: The share of zeros, and the share that the model expects.
        outliers: The names of the rows that are, the furthest first.
    """

    family: str
    values: str
    is_positive: bool
    is_sequence: bool
    has_covariates: bool
    dispersion: float = math.nan
    zeros: tuple[float, float] = (0.0, 0.0)
    outliers: tuple[str, ...] = ()

    @property
    def is_plain_count(self) -> bool:
        """Whether the negative binomial would be a wider family."""
        return self.values == "counts" and "negativebinomial" not in self.family


class Words(NamedTuple):
    finding: str
    advice: str


# A sentence names this many outliers.
NAMED = 5
_MIXTURE = "a mixture (mml.cluster)"
_NEGATIVE_BINOMIAL = "the negative binomial"


def _centre(test: Test, case: Case) -> Words:
    side = "above" if test.is_above else "below"
    return Words(
        f"The data lie {side} what the model expects: the mean residual is {test.statistic:.2g}, not 0.",
        "Look for a missing intercept, a value that is wrongly fixed, or a prior that overrules the data.",
    )


def _curve(test: Test, case: Case) -> Words:
    side = "higher" if test.is_above else "lower"
    return Words(
        f"The residuals curve: they are {abs(test.statistic):.2g} standard deviations {side} at middling "
        "fitted values than at the ends.",
        "Try a square or a spline of a covariate, an interaction, or another link.",
    )


def _spread(test: Test, case: Case) -> Words:
    is_pearson = (case.dispersion > 1) if test.is_above else (case.dispersion < 1)
    ratio = case.dispersion if is_pearson else test.statistic
    measure = (
        "the dispersion (Pearson's χ² per degree of freedom)" if is_pearson else "the residuals' variance"
    )
    size = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}" if ratio < 1 else f"{ratio:.1f}"
    finding = f"The data are {'over' if test.is_above else 'under'}dispersed: {measure} is {size}, not 1."
    # Only Pearson's statistic says by how much. Quantile residuals are on another scale.
    factor = f", by a factor of about {max(ratio, 1 / ratio) ** 0.5:.1f}" if is_pearson and ratio else ""
    if not test.is_above:
        advice = "Try a family whose spread is free, or free a spread that is fixed."
        if case.values == "counts":
            advice = "Try a family of less variance, such as a binomial if the counts have a limit."
        return Words(f"{finding} The standard errors are too large{factor}.", advice)
    if case.is_plain_count:
        advice = f"Try {_NEGATIVE_BINOMIAL}."
    elif case.values == "successes":
        advice = "Try a random effect for each row or group, or a beta-binomial."
    elif case.family == "exponential":
        advice = "Try the gamma or the Weibull."
    else:
        advice = "Try a family whose spread is free, and check any fixed spread, and its prior."
    return Words(f"{finding} The standard errors are too small{factor}.", advice)


def _changing_spread(test: Test, case: Case) -> Words:
    change, end, other = ("grows", "top", "bottom") if test.is_above else ("shrinks", "bottom", "top")
    ratio = max(test.statistic, 1 / test.statistic)
    advice = "Try a model whose spread depends on the covariates."
    if test.is_above and case.is_plain_count:
        advice = f"Try {_NEGATIVE_BINOMIAL}."
    elif test.is_above and case.values == "real" and case.is_positive:
        advice = "Try the gamma or the log-normal family, whose spread grows with the mean."
    return Words(
        f"The residuals' spread {change} with the fitted value: their variance is {ratio:,.1f} times as "
        f"large in the {end} third as in the {other}. The standard errors and intervals may be wrong.",
        advice,
    )


def _skew(test: Test, case: Case) -> Words:
    if case.is_plain_count and test.is_above:
        advice = f"Try {_NEGATIVE_BINOMIAL}."
    elif case.values in {"counts", "successes", "labels"}:
        advice = f"Look for a missing covariate, or try {_MIXTURE}."
    elif case.values == "positive":
        # From the longest tail on the right to the shortest, for the same spread.
        families = {"lognormal": "the log-normal", "gamma": "the gamma", "weibull": "the Weibull"}
        place = list(families).index(case.family) if case.family in families else None
        names = list(families.values())
        others = names if place is None else names[:place] if test.is_above else names[place + 1 :]
        advice = f"Try {' or '.join(others) or 'a transformation of the response, or ' + _MIXTURE}."
    elif test.is_above and case.is_positive:
        advice = "Try modelling the logs." if case.is_sequence else "Try the log-normal or the gamma family."
    else:
        advice = "Try a transformation of the response, or a skewed family."
    side = "right" if test.is_above else "left"
    return Words(f"The residuals are skewed to the {side}: their skewness is {test.statistic:.2g}.", advice)


def _robust(case: Case) -> str:
    """A family that expects more far values."""
    if case.is_plain_count:
        return _NEGATIVE_BINOMIAL
    if case.values == "positive":
        return "Student's t for the logs"
    return "Student's t" if case.values == "real" and case.family != "studentt" else _MIXTURE


def _tails(test: Test, case: Case) -> Words:
    size = f"{test.statistic:,.1f}"
    if test.is_above:
        finding = f"The residuals have heavy tails: their excess kurtosis is {size}."
        return Words(f"{finding} Extreme values are commoner than the model says.", f"Try {_robust(case)}.")
    return Words(
        f"The residuals have light tails, or two peaks: their excess kurtosis is {size}.",
        f"Look for a missing factor, or try a bounded family or {_MIXTURE}.",
    )


def _outliers(test: Test, case: Case) -> Words:
    count = len(case.outliers)
    rows = ", ".join(case.outliers[:NAMED]) + f" and {count - NAMED:,} more" * (count > NAMED)
    size = f"{test.statistic:.1f}"
    if count == 1:
        finding = f"There is an outlier, at {rows}, with a residual of {size}."
    else:
        finding = f"There are {count:,} outliers, at {rows}. The first has a residual of {size}."
    return Words(finding, f"Check {'that value' if count == 1 else 'those values'}, or try {_robust(case)}.")


def _zeros(test: Test, case: Case) -> Words:
    seen, expected = case.zeros
    amount = "many" if test.is_above else "few"
    finding = (
        f"There are too {amount} zeros: {seen:.1%} of the values, where the model expects {expected:.1%}."
    )
    if not test.is_above:
        return Words(
            finding, "If zeros could not be recorded, try a truncated family, or else a hurdle model."
        )
    return Words(finding, "If some zeros have a cause of their own, try a zero-inflated family.")


def _order(test: Test, case: Case) -> Words:
    finding = f"The residuals are autocorrelated: {test.statistic:.2f} at lag {test.lag}."
    if case.is_sequence:
        seasonal = f", or a seasonal term of period {test.lag}" * (test.lag > 3)
        return Words(finding, f"Try more lags or a difference{seasonal}.")
    errors = " The standard errors assume independent rows, and are likely to be too small."
    advice = "If the rows are in order of time, try a model of a series, such as models.arima."
    if case.has_covariates:
        advice = "If the rows are in order of time, try a trend, lagged values or a model of a series."
    return Words(
        finding + errors * test.is_above,
        advice + " If they come in groups, try a factor or a random effect." * (test.lag == 1),
    )


def _volatility(test: Test, case: Case) -> Words:
    return Words(
        "Large residuals follow one another: the autocorrelation of their sizes averages "
        f"{test.statistic:.2f} over the first lags.",
        "Try a spread that changes along the rows, as in models.garch or mml.hidden_markov.",
    )


# A report gives the findings in this order.
WORDS: dict[str, Callable[[Test, Case], Words]] = {
    "centre": _centre,
    "spread": _spread,
    "zeros": _zeros,
    "curve": _curve,
    "order": _order,
    "longer lags": _order,
    "changing spread": _changing_spread,
    "volatility": _volatility,
    "skew": _skew,
    "tails": _tails,
    "outliers": _outliers,
}
# Each of these faults also brings about others, which would only distract from it.
SYMPTOMS = {
    "spread": {"curve", "changing spread", "volatility", "skew", "tails", "outliers"},
    "zeros": {"skew", "tails"},
    "curve": {"longer lags", "volatility", "changing spread", "skew", "tails", "outliers"},
    "order": {"longer lags", "volatility"},
    "changing spread": {"volatility", "tails", "outliers"},
    "skew": {"tails", "outliers"},
    "tails": {"outliers"},
}
