"""How often the checks of fit object: to true models, which should be under 1 in 50, and to false ones.

python -m benchmarks.checks [replicates] [part of a name ...]
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special

import mmljax as mml
from mmljax import models

RANDOM = np.random.default_rng(2024)


class Case(NamedTuple):
    """`draw` gives the arguments of one fit. Large cases take only a `share` of the replicates."""

    name: str
    model: mml.Model
    draw: Callable[[], dict[str, Any]]
    share: float = 1.0


def _normal(n: int) -> np.ndarray:
    return RANDOM.normal(size=n)


def _series(coefficients: list[float], n: int) -> np.ndarray:
    return signal.lfilter([1], np.append(1, -np.array(coefficients)), _normal(n + 100))[100:]


def _regression(n: int, k: int, response: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    x = RANDOM.normal(size=(n, k))
    return {"y": response(x.sum(1) / np.sqrt(k)), "x": x}


def _noisy(mean: np.ndarray) -> np.ndarray:
    return mean + _normal(len(mean))


def _sorted(arguments: dict[str, Any], groups: int = 1) -> dict[str, Any]:
    order = np.lexsort([arguments["y"], np.arange(len(arguments["y"])) % groups])
    return {name: part[order] for name, part in arguments.items()}


def _uneven_groups() -> dict[str, Any]:
    groups = np.r_[np.arange(15), np.repeat(np.arange(15, 20), 9)]
    return {"y": _noisy(_normal(20)[groups]), "x": np.eye(20)[groups, 1:]}


def _table() -> dict[str, Any]:
    values, counts = np.unique(RANDOM.poisson(3, 1000), return_counts=True)
    return {"y": values, "weights": counts}


def _censored(times: np.ndarray) -> dict[str, Any]:
    ends = RANDOM.uniform(0, 2.5, len(times))
    return {"y": mml.between(np.minimum(times, ends), np.where(times < ends, times, np.inf))}


def _grouped(groups: int, size: int, response: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    group = np.repeat(np.arange(groups), size)
    x = _normal(len(group))
    return {"y": pd.DataFrame({"y": response(x / 2 + _normal(groups)[group]), "x": x, "g": group})}


def _poisson(log_mean: np.ndarray) -> np.ndarray:
    return RANDOM.poisson(np.exp(log_mean))


def _garch(n: int) -> np.ndarray:
    y = _normal(n)
    variance = 1.0
    for t in range(n):
        y[t] *= np.sqrt(variance)
        variance = 0.1 + 0.2 * y[t] ** 2 + 0.7 * variance
    return y


def true_models() -> Iterator[Case]:
    normal = models.normal()
    linear = models.linear_regression()
    for n in (5, 20, 100, 1000):
        yield Case(f"normal, n={n}", normal, lambda n=n: {"y": _normal(n)})
    yield Case("normal, n=1,000,000", normal, lambda: {"y": _normal(10**6)}, 0.05)
    yield Case("normal, sorted", normal, lambda: _sorted({"y": _normal(100)}))
    yield Case("normal, rounded to 1.5 sd", normal, lambda: {"y": (_normal(1000) / 1.5).round()})
    yield Case(
        "normal, uneven weights", normal, lambda: {"y": _normal(100), "weights": RANDOM.integers(1, 20, 100)}
    )
    yield Case(
        "exponential, rounded", models.exponential(), lambda: {"y": RANDOM.exponential(5, 200).round()}
    )
    yield Case("Poisson, mean 0.3", models.poisson(), lambda: {"y": RANDOM.poisson(0.3, 100)})
    yield Case("Poisson, mean 20", models.poisson(), lambda: {"y": RANDOM.poisson(20, 100)})
    yield Case("Poisson, a table of 1,000", models.poisson(), _table)
    yield Case("Weibull, censored", models.weibull(), lambda: _censored(RANDOM.weibull(1.5, 100)))
    yield Case("linear, n=100, 3 columns", linear, lambda: _regression(100, 3, _noisy))
    yield Case("linear, sorted by y in groups", linear, lambda: _sorted(_regression(100, 3, _noisy), 10))
    yield Case("linear, n=30, 19 columns", linear, lambda: _regression(30, 19, _noisy))
    yield Case("linear, 15 of 20 groups single", linear, _uneven_groups)
    counts = models.poisson_regression()
    yield Case(
        "Poisson, n=100, 3 columns", counts, lambda: _regression(100, 3, lambda mean: _poisson(1 + mean))
    )
    yield Case(
        "Poisson, n=30, 15 columns", counts, lambda: _regression(30, 15, lambda mean: _poisson(2 + mean))
    )
    yield Case(
        "logistic, n=100, 3 columns",
        models.logistic_regression(),
        lambda: _regression(100, 3, lambda mean: RANDOM.binomial(1, special.expit(2 * mean - 1))),
    )
    yield Case("AR(1) of 0.9, n=100", models.autoregressive(1), lambda: {"y": _series([0.9], 100)})
    mixed = models.regression("y ~ x + (1 | g)")
    yield Case("mixed, 50 pairs", mixed, lambda: _grouped(50, 2, lambda mean: _noisy(2 * mean)), 0.5)
    yield Case("mixed, 10 groups of 10", mixed, lambda: _grouped(10, 10, _noisy), 0.5)
    yield Case(
        "mixed Poisson",
        models.regression("y ~ x + (1 | g)", "poisson"),
        lambda: _grouped(20, 5, _poisson),
        0.5,
    )
    yield Case("mixture, by class", mml.mixture(normal, 2), lambda: {"y": _noisy(np.repeat([0, 4], 50))}, 0.5)
    yield Case("GARCH, n=500", models.garch(), lambda: {"y": _garch(500)}, 0.5)


def false_models() -> Iterator[Case]:
    normal = models.normal()
    linear = models.linear_regression()
    poisson = models.poisson()
    yield Case("normal for t(3)", normal, lambda: {"y": RANDOM.standard_t(3, 100)})
    yield Case("normal for gamma(3)", normal, lambda: {"y": RANDOM.gamma(3, size=100)})
    yield Case("normal for uniform", normal, lambda: {"y": RANDOM.random(100)})
    yield Case("normal, an outlier of 6 sd", normal, lambda: {"y": np.append(_normal(99), 6)})
    yield Case("normal for AR(1) of 0.5", normal, lambda: {"y": _series([0.5], 100)})
    yield Case("normal for GARCH, n=1000", normal, lambda: {"y": _garch(1000)})
    yield Case(
        "AR(1) for AR(2) of 0.6, -0.6", models.autoregressive(1), lambda: {"y": _series([0.6, -0.6], 100)}
    )
    yield Case("Poisson, dispersion 2", poisson, lambda: {"y": RANDOM.negative_binomial(5, 0.5, 100)})
    yield Case(
        "Poisson, 15% extra zeros",
        poisson,
        lambda: {"y": RANDOM.poisson(4, 100) * (RANDOM.random(100) > 0.15)},
    )
    yield Case(
        "exponential for Weibull(2), censored",
        models.exponential(),
        lambda: _censored(RANDOM.weibull(2, 100)),
    )
    yield Case(
        "linear, sd in exp(mean / 2)",
        linear,
        lambda: _regression(100, 3, lambda m: 2 * m + np.exp(m / 2) * _normal(100)),
    )
    yield Case("linear for a parabola", linear, lambda: _regression(100, 3, lambda m: _noisy(2 * m + m**2)))


def _findings(checks: pd.DataFrame) -> list[str]:
    return [check for check, words in zip(checks["check"], checks["finding"], strict=True) if words]


def measure(case: Case, replicates: int) -> str:
    """A row of a Markdown table: the share of fits with an objection, and the commonest checks."""
    fits = (mml.fit(case.model, **case.draw()) for _ in range(round(replicates * case.share)))
    results = [_findings(fit.checks()) for fit in fits if fit.ok]
    counts = Counter(check for checks in results for check in checks)
    named = ", ".join(f"{check} {count}" for check, count in counts.most_common(3))
    objections = sum(map(bool, results))
    cells = case.name, f"{objections} of {len(results)}", f"{objections / len(results):.1%}", named
    return f"| {' | '.join(cells)} |"


def main(replicates: int = 1000, *chosen: str) -> None:
    for cases, share in (true_models(), 1), (false_models(), 0.2):
        for case in cases:
            if not chosen or any(part in case.name for part in chosen):
                print(measure(case, round(replicates * share)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:])
