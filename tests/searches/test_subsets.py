"""The lengths of subsets of the rows, against SciPy's marginal likelihoods and against `fit`."""

from itertools import product

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import mmljax as mml
from mmljax.core.settings import in_float64
from mmljax.host.data.datasets import one_dataset
from mmljax.searches.subsets.base import TWO_PART, of_rows, of_spans
from mmljax.searches.subsets.choice import subsets_for
from mmljax.searches.subsets.fitted import FittedSubsets
from mmljax.searches.subsets.linear import Linear, recorded_step
from mmljax.searches.subsets.summed import Counts, Labels

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 2)) @ [[1, 30], [0, 5]] + 100
Y = X @ [2, 0.1] + RANDOM.normal(size=40)
COUNTS = RANDOM.poisson(3, 40) * 1.0
ROWS = [np.arange(1), np.arange(3, 6), np.arange(0, 40, 2)]
WEIGHTS = of_rows(ROWS, 40)


def read(model, y, x=None):
    with in_float64():
        return subsets_for(model, one_dataset(model, y, x))


def test_spans_are_the_rows_between_their_ends():
    spans = of_spans(np.array([0, 3, 2]), np.array([2, 3, 5]), 5).toarray()
    assert spans.tolist() == [[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [0, 0, 1, 1, 1]]


@pytest.mark.parametrize("k", [0, 2])
def test_a_regressions_evidence_is_the_multivariate_t(k):
    linear = Linear(Y, X[:, :k], noise=0.3)
    centred = X[:, :k] - X[:, :k].mean(0)
    kernel = 1 + centred @ np.linalg.inv(centred.T @ centred / 40) @ centred.T
    shape = Y.var() * (0.3**2 * np.eye(40) + kernel)
    totals = WEIGHTS @ linear.statistics
    for rows, total in zip(ROWS, totals, strict=True):
        law = stats.multivariate_t(np.full(len(rows), Y.mean()), shape[np.ix_(rows, rows)], df=1)
        assert linear.evidence(total) == pytest.approx(-law.logpdf(Y[rows]))
        mean = shape[39, rows] @ np.linalg.solve(shape[np.ix_(rows, rows)], Y[rows] - Y.mean())
        assert linear.mean(total[None], X[39:, :k]) == pytest.approx(Y.mean() + mean)
    assert linear.of_totals(0 * totals) == pytest.approx(0)


def test_rounded_values_cost_no_less_than_their_cells():
    y = np.array([0.0, 0, 0, 1, 5, 9])
    exact, rounded = (Linear(y, noise=0.01, step=step) for step in (0, recorded_step(y)))
    points = np.array(list(product(np.linspace(-0.5, 0.5, 401)[1::2], repeat=2)))
    cell = np.exp(-exact.evidence(exact.statistics_of(points[:, 0]) + exact.statistics_of(points[:, 1])))
    tie = 2 * exact.statistics[0]
    assert exact.evidence(tie) < -np.log(cell.mean()) < rounded.evidence(tie)


def test_the_evidence_of_counts_is_the_integral():
    counts = Counts(COUNTS)
    prior = stats.expon(scale=2 * COUNTS.mean() + 1 / 40)
    mass = integrate.quad(lambda rate: prior.pdf(rate) * stats.poisson.pmf(COUNTS[3:6], rate).prod(), 0, 50)
    assert counts.lengths(WEIGHTS)[1] == pytest.approx(TWO_PART - np.log(mass[0]))


def test_all_sequences_of_labels_have_the_probability_one():
    labels = Labels(np.arange(3), "abc", 0.5)
    totals = np.array([labels.statistics_of(np.array(codes)).sum(0) for codes in product(range(3), repeat=4)])
    assert np.exp(-labels.evidence(totals)).sum() == pytest.approx(1)
    predicted = np.exp(labels.log_predictive(totals[5], labels.statistics))
    assert predicted == pytest.approx(labels.probabilities(totals[5]))


def test_only_default_priors_give_way_to_conjugate_ones():
    assert isinstance(read(mml.models.poisson(), COUNTS), Counts)
    assert read(mml.models.categorical(alpha=0.5), list("abcab")).alpha == 0.5
    assert read(mml.models.linear_regression([1]), Y, X).k == 1
    assert isinstance(read(mml.models.poisson(rate=dist.Exponential(1.0)), COUNTS), FittedSubsets)


@pytest.mark.slow
@pytest.mark.parametrize(
    "summed",
    [Linear(Y, noise=0.3), Linear(Y, X, "ab", noise=0.3), Counts(COUNTS), Labels(np.arange(40) % 3, "abc")],
)
def test_the_fitted_lengths_keep_their_promise_on_the_smallest_subsets(summed):
    evidence = summed.evidence(WEIGHTS @ summed.statistics)
    lengths = np.array([fit.length for fit in summed.components(WEIGHTS)])
    assert np.all(lengths > evidence - 1) and np.all(lengths < evidence + 3)


@pytest.mark.slow
def test_a_subset_of_a_sequence_has_the_length_that_it_has_alone():
    model = mml.Model.from_steps(
        {"sd": dist.Exponential(0.1)},
        lambda theta: 200.0,
        lambda theta, last: dist.Normal(last, theta["sd"]),
        lambda theta, last, y: y,
    )
    lengths = read(model, Y).lengths(of_spans(np.array([0, 7, 9]), np.array([7, 7, 40]), 40))
    assert lengths == pytest.approx([mml.fit(model, Y[:7]).length, 0, mml.fit(model, Y[9:]).length])
