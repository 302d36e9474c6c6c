"""`select_terms`."""

import copy
import math
from typing import Any

import numpy as np

from mmljax.core.dataset import map_in_order
from mmljax.core.errors import DataError
from mmljax.host.data.checks import check_indexes, common_length
from mmljax.host.data.conversion import as_vector
from mmljax.host.data.intervals import Intervals
from mmljax.host.data.schema import Inputs, Schema
from mmljax.host.fitting import whole_number
from mmljax.models.regressions.model import on_columns
from mmljax.models.whitening import EPSILON
from mmljax.searches.terms.products import MAX_DEGREE, ROUNDINGS, candidates
from mmljax.searches.terms.regressions import FamilyLike, FittedSearch, Linearisation, Regressions, Sample
from mmljax.searches.terms.result import Terms
from mmljax.searches.terms.search import SubsetSearch
from mmljax.searches.terms.subsets import variance
from mmljax.searches.terms.variables import Variables

# Rounding error above this share of the spread of `y` could be hiding real noise, so no fit is called exact.
EXACT = 1e-6


def select_terms(
    y: object,
    x: object,
    *,
    degree: int = 2,
    family: FamilyLike = "normal",
    keep: object = (),
    hierarchy: bool = False,
    weights: object = None,
    seed: int = 0,
) -> Terms:
    """Find the products of columns of `x` on which a regression gives the shortest message.

    The length is that of `models.regression` on the chosen terms, plus the cost of naming them.

    Args:
        y: The response, one value for each row.
        x: An array of shape `(n,)` or `(n, k)`, a frame, or a dict of columns. Labels enter whole.
        degree: The most columns in a product, from 1 to 4. With 2 the terms are linear, square and product.
        family: As for `models.regression`, with its default link.
        keep: Terms that are always in: names such as `"dose"` or `"dose*age"`, positions, or tuples of those.
        hierarchy: Whether a product may be in only with all its factors.
        weights: Frequencies. A weight of 3 is the row three times.
        seed: For the search's restarts.

    Examples:
        >>> import mmljax as mml, numpy as np
        >>> random = np.random.default_rng(0)
        >>> x = random.normal(size=(100, 5))
        >>> mml.select_terms(x[:, 0] - x[:, 1] * x[:, 3] + random.normal(size=100) / 2, x).terms
        [(0,), (1, 3)]
    """
    degree = whole_number(degree, "degree", 1)
    seed = whole_number(seed, "seed", 0)
    if degree > MAX_DEGREE:
        raise ValueError(f"`degree` must be at most {MAX_DEGREE}, not {degree}.")
    if not isinstance(hierarchy, bool | np.bool_):
        raise ValueError(f"`hierarchy` must be True or False, not {hierarchy!r}.")
    on_columns(None, family)
    sample, values, schema = _read(y, x, weights, family, seed)
    linearisation = None if family == "normal" else Linearisation(sample)
    unit = math.ldexp(1, int(np.frexp(np.abs(values).max())[1]))
    pool, plain = candidates(
        sample.table,
        sample.variables,
        values / unit,
        sample.weights,
        degree=degree,
        keep=sample.variables.terms(keep),
        predictors=1 if linearisation is None else int(linearisation.is_predictor.sum()),
    )
    regressions = Regressions(sample, pool, plain, bool(hierarchy))
    _check_kept(regressions)
    if linearisation is None:
        minima, estimates = _by_least_squares(regressions, values, unit)
    else:
        minima, estimates = _by_fits(FittedSearch(regressions, linearisation))
    places = sorted(minima[0], key=pool.terms.__getitem__)
    design = regressions.design(places)
    return Terms(
        terms=[pool.terms[place] for place in places],
        names=[regressions.names[place] for place in places],
        naming=float(regressions.plain.naming(len(places))),
        candidates=len(pool.terms),
        observations=int(regressions.n) if regressions.n.is_integer() else regressions.n,
        kept=[regressions.names[place] for place in regressions.plain.kept],
        columns=sample.variables.titles(design),
        _design=design,
        _schema=schema,
        _regressions=regressions,
        _minima=minima,
        **estimates,
    )


def _read(
    y: object, x: object, weights: object, family: FamilyLike, seed: int
) -> tuple[Sample, np.ndarray, Schema]:
    """The sample; its `y` if the family is the normal, since another's model reads that; and the schema."""
    if x is None:
        raise DataError("`x` is needed: it holds the columns to choose terms from.")
    if isinstance(y, Intervals):
        raise DataError("`select_terms` needs exact values of `y`. For intervals, use `compare` on formulas.")
    inputs = Inputs.of(y, x, weights)
    held = inputs.y
    if family != "normal" and held is not None:
        check_indexes(y=held, x=inputs.x, weights=inputs.weights)
        inputs = inputs._replace(y=np.zeros(np.asarray(held, object).shape[:1] or 1))
    data = Schema().read_checked(inputs)
    counts = data.weights > 0
    values = np.asarray(as_vector(data.y, "`y`", "number"), float)[counts]
    if family == "normal" and np.ptp(values) <= ROUNDINGS * EPSILON * np.abs(values).max():
        raise DataError("`y` is constant, or a single value, so there is nothing for terms to explain.")
    if data.weights.sum() < 2:
        hint = "" if weights is None else " `weights` are frequencies: a weight of 3 is the row three times."
        raise DataError(f"Terms need at least 2 observations to explain, not {data.weights.sum():.6g}.{hint}")
    variables = Variables.of(data.x)
    table = variables.table(data.x, common_length(x=data.x) or 0)[counts]
    given = None if weights is None else data.weights.copy()
    sample = Sample(family, variables, copy.deepcopy(held), given, counts, table, data.weights[counts], seed)
    first = int(counts.argmax())
    return sample, values, Schema(x=map_in_order(lambda leaf: np.array(leaf[first : first + 1]), data.x))


def _check_kept(regressions: Regressions) -> None:
    least = regressions.subset(())
    if absent := [regressions.names[place] for place in least.places if place not in least.owners]:
        raise DataError(
            f"{absent[0]!r} cannot be kept: it is collinear with the other terms that `keep` "
            "brings in, or there are too few rows for them all."
        )


def _by_least_squares(
    regressions: Regressions, y: np.ndarray, unit: float
) -> tuple[list[frozenset[int]], dict[str, Any]]:
    """The local minima, with the best first, and its estimates. The search sees `y` in this `unit`."""
    problem = regressions.plain
    geometry = problem.geometry
    n = regressions.n
    search = SubsetSearch(problem)
    best = regressions.subset(search.run((), regressions.sample.seed))
    if best.is_exact and best.floor > EXACT**2:
        raise DataError(
            "The residuals are lost in rounding error, because `y` or its terms vary so little for their "
            "size. Centre `y` and the columns of `x`."
        )
    spread = unit * math.sqrt(geometry.total / n)
    noise = variance(n, best.k, best.unexplained)
    order = sorted(range(best.k), key=lambda position: problem.pool.design[best.columns[position]])
    columns = np.array(best.columns, int)[order]
    slopes = best.slopes[order] * n / (n + noise)
    spreads = geometry.spreads[columns]
    # The rows give the intercept and the standardised coefficients from uncorrelated parts.
    offsets = geometry.means[columns] / spreads
    inverse = best.inverse[order]
    errors = np.append(np.hypot(1, np.linalg.norm(offsets @ inverse)), np.linalg.norm(inverse, axis=1))
    mean = y[0] + np.average(y - y[0], weights=regressions.sample.weights)
    return [best.key, *search.lengths], {
        "intercept": float(mean - spread * offsets @ slopes),
        "coefficients": spread * slopes / spreads,
        "sd": spread * math.sqrt(noise),
        "stderr": spread * math.sqrt(noise / n) * errors / np.append(1, spreads),
        "length": best.length + n * math.log(spread),
        "null_length": regressions.subset(()).length + n * math.log(spread),
        "exact": best.is_exact,
    }


def _by_fits(search: FittedSearch) -> tuple[list[frozenset[int]], dict[str, Any]]:
    """The subsets that were fitted, with the best first, and its estimates."""
    best = search.run()
    found = search.fits[best]
    intercept = found.params.get("intercept", 0.0)
    errors = [np.expand_dims(found.stderr.get("intercept", 0.0), -1), found.stderr["coefficients"]]
    return [best, *search.fits], {
        "intercept": np.array(intercept) if np.ndim(intercept) else float(intercept),
        "coefficients": np.array(found.params["coefficients"]),
        "sd": None,
        "stderr": np.concatenate(errors, -1),
        "length": search.length(best),
        "null_length": search.length(search.regressions.subset(()).key),
        "exact": False,
    }
