"""Tests of whether residuals are independent and standard normal.

Each test objects only if its result is both significant and large enough to matter, since no model is exactly
true and a large sample would otherwise reject them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from mmljax.host.checks.moments import Residuals


class Rule(NamedTuple):
    """When a test objects: at a p-value under `level`, if its statistic is outside `low` to `high`."""

    level: float
    low: float
    high: float


# The levels add up to 1.15%, which leaves room under 1 in 50 for the approximations. The spread has the
# largest, as it is what makes standard errors wrong.
RULES = {
    # A mean or a contrast of a quarter of a standard deviation leaves a 95% interval covering 94%.
    "centre": Rule(0.0005, -0.25, 0.25),
    "curve": Rule(0.0005, -0.25, 0.25),
    # A variance that is out by a fifth makes standard errors out by a tenth.
    "spread": Rule(0.003, 1 / 1.2, 1.2),
    # This is the same, in opposite directions, for the lowest and the highest third of the fitted values.
    "changing spread": Rule(0.001, 1 / 1.44, 1.44),
    # A skewness of 0.25, or an excess kurtosis of 0.5, moves the end of a 99% interval by a fifth of a
    # standard deviation or so.
    "skew": Rule(0.0015, -0.25, 0.25),
    "tails": Rule(0.0015, -0.5, 0.5),
    "outliers": Rule(0.0005, 0.0, 0.0),
    # The share of the rows that are zero is out by two points.
    "zeros": Rule(0.0005, -0.02, 0.02),
    # A correlation of 0.1 makes the standard error of a mean out by a tenth.
    "order": Rule(0.0015, -0.1, 0.1),
    "longer lags": Rule(0.0005, -0.1, 0.1),
    "volatility": Rule(0.0005, -np.inf, 0.05),
}
# The fewest observations for which the approximations to the skewness and the kurtosis were made.
FOR_SKEW = 8
FOR_TAILS = 20
# Two years of months, and at most a fifth of a series, since later autocorrelations rest on few pairs.
MAX_LAG = 24
PER_LAG = 5
# A change in volatility lasts, so its autocorrelations are averaged over this many lags.
VOLATILITY_LAGS = 5
# The asymmetry of the 5% and 95% points about the median, as a share of their distance, at a skewness of 0.3.
LOPSIDED = 0.085
# A row that stands for less than this much of an observation is no outlier, however far out it is.
LEAST_WEIGHT = 0.25


class Test(NamedTuple):
    """The outcome of one test. `lag` is for those of order."""

    name: str
    statistic: float
    p_value: float
    lag: int = 0

    @property
    def is_above(self) -> bool:
        return bool(self.statistic > RULES[self.name].high)

    @property
    def objects(self) -> bool:
        rule = RULES[self.name]
        return bool(self.p_value < rule.level and (self.is_above or self.statistic < rule.low))

    def agrees_with(self, other: "Test") -> bool:
        """Whether both point the same way."""
        rule = RULES[self.name]
        middle = 1 if rule.low > 0 else 0
        return (self.statistic > middle) == (other.statistic > middle)


def _two_sided(score: float) -> float:
    return float(2 * special.ndtr(-abs(score)))


def _twice_the_lesser(below: float, above: float) -> float:
    return float(min(1.0, 2 * below, 2 * above))


def centre(residuals: Residuals) -> Test:
    """The mean residual. Its variance is never taken as less than the model's, nor less than it seems."""
    mean = residuals.raw_moments()[0]
    variance = max(1.0, residuals.central_moments()[0])
    return Test("centre", mean, _two_sided(mean * np.sqrt(residuals.count / variance)))


def spread(residuals: Residuals, parameters: float) -> Test:
    """The variance of the residuals, against a χ². Fitting may have taken up to `parameters` from its sum."""
    n = residuals.count
    variance = residuals.central_moments()[0]
    # A square has the variance 2, of which averaging over cells removes the part within them. That part is
    # estimated, so it is reduced by two of its own standard errors.
    within = residuals.powers[3] - residuals.powers[1] ** 2
    removed = np.average(within, weights=residuals.weights)
    removed -= 2 * np.sqrt(np.average((within - removed) ** 2, weights=residuals.weights) / n) + 1 / n
    df = n * (1 - np.clip(removed, 0, 1.5) / 2)
    above = special.chdtrc(df, max(0, n * variance - n + df))
    spent = min(max(parameters, 1), df)
    below = special.chdtr(df - spent, max(0, n * variance - n + df)) if df > spent else 1.0
    return Test("spread", variance, _twice_the_lesser(below, above))


def _skew_score(skewness: float, n: float) -> float:
    """D'Agostino (1970): the skewness of `n` normal values is nearly of Johnson's unbounded family."""
    variance = 6 * (n - 2) / ((n + 1) * (n + 3))
    kurtosis = 3 * (n**2 + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    omega = np.sqrt(2 * (kurtosis - 1)) - 1
    return np.arcsinh(skewness * np.sqrt((omega - 1) / (2 * variance))) / np.sqrt(np.log(omega) / 2)


def _kurtosis_score(kurtosis: float, n: float) -> float:
    """Anscombe and Glynn (1983): the kurtosis of `n` normal values is nearly linear in a reciprocal χ²."""
    mean = 3 * (n - 1) / (n + 1)
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    skewness = 6 * (n**2 - 5 * n + 2) / ((n + 7) * (n + 9))
    skewness *= np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    df = 6 + 8 / skewness * (2 / skewness + np.sqrt(1 + 4 / skewness**2))
    reciprocal = 1 + (kurtosis - mean) * np.sqrt(2 / (variance * (df - 4)))
    if reciprocal <= 0:
        return -np.inf
    return (1 - 2 / (9 * df) - np.cbrt((1 - 2 / df) / reciprocal)) / np.sqrt(2 / (9 * df))


def shape(residuals: Residuals) -> Iterator[Test]:
    """The skewness and the excess kurtosis."""
    n = residuals.count
    variance, third, fourth = residuals.central_moments()
    if not variance > np.sqrt(np.finfo(float).eps) * residuals.raw_moments()[1]:
        return
    if n >= FOR_SKEW:
        skewness = third / variance**1.5
        yield Test("skew", skewness, _two_sided(_skew_score(skewness, n)))
    if n >= FOR_TAILS:
        kurtosis = fourth / variance**2
        yield Test("tails", kurtosis - 3, _two_sided(_kurtosis_score(kurtosis, n)))


def is_lopsided(residuals: Residuals, *, to_right: bool) -> bool:
    """Whether the bulk of the residuals is skewed. Heavy tails give a large skewness by chance."""
    values = residuals.powers[0]
    low, middle, high = np.quantile(
        values, [0.05, 0.5, 0.95], weights=residuals.weights, method="inverted_cdf"
    )
    excess = (high + low - 2 * middle) * (1 if to_right else -1)
    return bool(excess > (high - low) * max(LOPSIDED, 2 / np.sqrt(residuals.count)))


def outlier_chances(residuals: Residuals, among: float) -> np.ndarray:
    """For each row, Bonferroni's bound on the chance of one so far out `among` so many."""
    chances = 2 * among * special.ndtr(-np.abs(residuals.nearest))
    return np.where(residuals.weights >= LEAST_WEIGHT, np.minimum(chances, 1), 1.0)


def outliers(residuals: Residuals, among: float) -> Test:
    chances = outlier_chances(residuals, among)
    row = np.lexsort([-np.abs(residuals.nearest), chances])[0]
    return Test("outliers", residuals.nearest[row], chances[row])


def zeros(are_zero: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> Test:
    """The share of zeros, less that expected, against the binomial of the same mean and variance."""
    seen = weights @ are_zero
    expected = weights @ chances
    excess = (seen - expected) / weights.sum()
    if not expected > 0:
        return Test("zeros", excess, float(not seen))
    chance = weights @ chances**2 / expected
    trials = expected / chance if chance > 0 else weights.sum()
    chance = min(1.0, expected / trials)
    above = special.betainc(seen, trials - seen + 1, chance) if 0 < seen < trials + 1 else float(not seen)
    below = special.betaincc(seen + 1, trials - seen, chance) if seen < trials else 1.0
    return Test("zeros", excess, _twice_the_lesser(below, above))


def _thirds(fitted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Whether each row is in the third 0, 1 or 2 of the fitted values. Equal values stay together."""
    _, places = np.unique(fitted, return_inverse=True)
    totals = np.bincount(places, weights)
    middles = (totals.cumsum() - totals / 2) / totals.sum()
    thirds = (3 * middles).astype(int).clip(0, 2)
    thirds[[0, -1]] = 0, 2
    return thirds[places]


def _variance_ratio(lowest: Residuals, highest: Residuals) -> tuple[float, float]:
    """The second's variance over the first's, and its p-value by the F test."""
    df = highest.count - 1, lowest.count - 1
    variances = [part.central_moments()[0] * part.count / (part.count - 1) for part in (lowest, highest)]
    if not min(variances) > 0:
        return 1.0, 1.0
    ratio = variances[1] / variances[0]
    return ratio, _twice_the_lesser(special.fdtr(*df, ratio), special.fdtrc(*df, ratio))


def against_fitted(residuals: Residuals, fitted: np.ndarray) -> Iterator[Test]:
    """Whether the spread differs between the outer thirds, and the mean between those and the middle one."""
    thirds = _thirds(fitted, residuals.weights)
    lowest, middle, highest = (residuals.kept(thirds == third) for third in range(3))
    if min(lowest.count, highest.count) < 2:
        return
    ratio, p_value = _variance_ratio(lowest, highest)
    if residuals.is_exact:
        # Heavy tails would pass for unequal spreads, so the normal scores of the ranks must agree.
        scores = special.ndtri(_ranks(residuals.low))
        ranked = Residuals.of(scores, scores, residuals.weights)
        p_value = max(p_value, _variance_ratio(ranked.kept(thirds == 0), ranked.kept(thirds == 2))[1])
    yield Test("changing spread", ratio, p_value)
    variance = residuals.central_moments()[0]
    if middle.count >= 2 and variance > 0:
        means = [part.raw_moments()[0] for part in (lowest, middle, highest)]
        contrast = (means[1] - (means[0] + means[2]) / 2) / np.sqrt(variance)
        error = np.sqrt(1 / middle.count + (1 / lowest.count + 1 / highest.count) / 4)
        yield Test("curve", contrast, _two_sided(contrast / error))


def _autocorrelations(values: np.ndarray, lags: np.ndarray, *, robust: bool) -> tuple[np.ndarray, np.ndarray]:
    """At each lag, the correlation and its normal score, by the moments of Ljung and Box (1978)."""
    n = len(values)
    centred = values - values.mean()
    total = centred @ centred
    correlations = np.array([centred[lag:] @ centred[:-lag] for lag in lags]) / total
    variances = (n - lags) / (n * (n + 2))
    if robust:
        # Rare outcomes, and a spread that comes in bursts, make the products more variable than that.
        squares = centred**2 / total
        variances = np.maximum(variances, [squares[lag:] @ squares[:-lag] for lag in lags])
    return correlations, (correlations + (n - lags) / (n * (n - 1))) / np.sqrt(variances)


def order(residuals: Residuals) -> Iterator[Test]:
    """The autocorrelations of the residuals, and of their sizes. Each row counts once."""
    values = residuals.powers[0]
    lags = np.arange(1, min(MAX_LAG, len(values) // PER_LAG) + 1)
    if not len(lags) or not np.ptp(values) > 0:
        return
    # A normal score keeps an outlier from hiding a correlation, or two from making one.
    ranks = _ranks(values)
    is_exact = residuals.is_exact and len(np.unique(ranks)) > len(ranks) / 2
    values = special.ndtri(ranks) if is_exact else values
    correlations, scores = _autocorrelations(values, lags, robust=not is_exact)
    yield Test("order", correlations[0], _two_sided(scores[0]), 1)
    if len(lags) > 1:
        at = 1 + np.abs(scores[1:]).argmax()
        p_value = min(1.0, (len(lags) - 1) * _two_sided(scores[at]))
        yield Test("longer lags", correlations[at], p_value, int(lags[at]))
    if is_exact and len(lags) >= VOLATILITY_LAGS and np.ptp(sizes := _ranks(np.abs(ranks - 0.5))) > 0:
        correlations, scores = _autocorrelations(sizes, lags[:VOLATILITY_LAGS], robust=False)
        yield Test("volatility", correlations.mean(), _volatility_chance(scores, len(sizes)))


def _volatility_chance(scores: np.ndarray, n: int) -> float:
    """A sum of autocorrelations is skewed, being a quadratic form, so it is referred to a matching χ²."""
    k = len(scores)
    skewness = 3 * (k - 1) / np.sqrt(k * n)
    df = 8 / skewness**2
    return float(special.chdtrc(df, max(0.0, df + scores.sum() * np.sqrt(2 * df / k))))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's share of the way through them all. Ties have the same."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[places]
