"""The catalogue's distributions, fitted and compared. Every dataset has one shape, so each compiles once."""

from functools import cache

import numpy as np
import pytest
from scipy import optimize, special, stats

import mmljax as mml

DATASETS, ROWS = 4, 512
# The lattice terms for one and two parameters.
ONE, TWO = (1 + np.log(1 / 12)) / 2, 1 + np.log(0.080187537)

GROUPS = {
    "lifetimes": {
        "exponential": stats.expon(scale=3),
        "gamma": stats.gamma(2.5),
        "weibull": stats.weibull_min(3),
        "lognormal": stats.lognorm(0.8),
    },
    "counts": {
        "poisson": stats.poisson(4),
        "geometric": stats.geom(0.2, loc=-1),
        "negative_binomial": stats.nbinom(3, 0.3),
    },
    "real": {"normal": stats.norm(5, 2), "laplace": stats.laplace(5, 2), "student_t": stats.t(2.5, 5, 2)},
}
TRUTHS = {name: truth for group in GROUPS.values() for name, truth in group.items()} | {
    "beta": stats.beta(2, 5),
    "inverse_gaussian": stats.invgauss(2, scale=3),
    "pareto_ii": stats.lomax(1.5, scale=3),
}


@cache
def model(name):
    return getattr(mml.models, name)()


def drawn(name, size=ROWS):
    return TRUTHS[name].rvs(size, random_state=np.random.default_rng(0)).astype(float)


def fitted(name, y):
    """The dataset is filled up with rows of weight zero."""
    return mml.fit(model(name), np.resize(y, ROWS).astype(float), weights=1.0 * (np.arange(ROWS) < len(y)))


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_each_family_wins_on_its_own_data_in_any_units(group):
    models = {name: model(name) for name in GROUPS[group]}
    for name in models:
        ys = drawn(name, (DATASETS, ROWS))
        found = [mml.compare(models, y) for y in ys]
        assert sum(one.best == name for one in found) >= DATASETS - 1
        assert {one.fits[name].code for one in found} == {"mml87"}
    for factor in () if group == "counts" else (1e-9, 1e9):
        scaled = mml.compare(models, factor * ys[0]).lengths
        expected = {name: length + ROWS * np.log(factor) for name, length in found[0].lengths.items()}
        assert scaled == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", TRUTHS)
def test_a_weight_is_a_repeated_row(name):
    y = drawn(name)
    weighted = mml.fit(model(name), y, weights=np.repeat([3.0, 1, 0], [50, 150, ROWS - 200]))
    repeated = fitted(name, np.concatenate([y[:200], y[:50], y[:50]]))
    assert weighted.length == pytest.approx(repeated.length, abs=1e-6)
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "names", "known"),
    [
        ("gamma", ["shape", None, "scale"], {"floc": 0}),
        ("weibull", ["shape", None, "scale"], {"floc": 0}),
        ("lognormal", ["log_sd", None, None], {"floc": 0}),
        ("pareto_ii", ["shape", None, "scale"], {"floc": 0}),
        ("beta", ["a", "b", None, None], {"floc": 0, "fscale": 1}),
        ("student_t", ["df", "loc", "scale"], {"loc": 5, "scale": 2}),
    ],
)
def test_default_priors_leave_a_well_determined_estimate_at_scipys(name, names, known):
    y = drawn(name)
    fit = fitted(name, y)
    for key, value in zip(
        names, TRUTHS[name].dist.fit(y, *TRUTHS[name].args[: TRUTHS[name].dist.numargs], **known), strict=True
    ):
        assert key is None or abs(fit.params[key] - value) < 0.2 * fit.stderr[key]


def test_the_normal_has_its_closed_form():
    y = drawn("normal", 7)
    sd = y.std(ddof=1)
    prior = np.log(20 * y.std()) + np.log(2 * np.log(1e15) * sd)
    length = prior + np.log(2 * 7**2 / sd**4) / 2 + TWO - stats.norm.logpdf(y, y.mean(), sd).sum()
    for shift in (0, 1e9):
        fit = fitted("normal", y + shift)
        assert fit.params == pytest.approx({"mean": y.mean() + shift, "sd": sd}, abs=1e-5)
        assert fit.length == pytest.approx(length, abs=1e-5)


def test_the_laplace_estimate_is_the_median():
    y = drawn("laplace")
    for data in (y, y[1:], y.round(1)):
        fit = fitted("laplace", data)
        assert fit.params["loc"] == pytest.approx(np.median(data), abs=1e-4)
        assert fit.params["scale"] == pytest.approx(abs(data - np.median(data)).sum() / (len(data) - 1), 1e-5)


def test_the_exponential_estimate_is_the_mean_even_with_zeros():
    fit = fitted("exponential", [0, 1, 5])
    assert fit.params["scale"] == pytest.approx(2, rel=1e-5)
    assert fit.length == pytest.approx(np.log(2 * np.log(1e15) * 3**0.5) + ONE + 3 * np.log(2) + 3)


@pytest.mark.parametrize("y", [np.zeros(50), [3, 0, 7], [1e9, 1e9 + 50_000]])
def test_the_poisson_estimate_has_its_closed_form(y):
    fit, rate = fitted("poisson", y), (sum(y) + 0.5) ** 2 / (sum(y) + 1) / len(y)
    assert fit.code == "mml87" and abs(fit.params["rate"] - rate) < 1e-5 * fit.stderr["rate"]


def test_the_geometric_estimate_minimises_the_formula_written_in_its_mean():
    y = drawn("geometric", 10)
    prior = stats.expon(scale=(2 * y.sum() + 1) / 10)

    def length(mean):
        fisher = 10 / (mean * (1 + mean))
        return np.log(fisher) / 2 + ONE - prior.logpdf(mean) - stats.geom.logpmf(y + 1, 1 / (1 + mean)).sum()

    best, fit = optimize.minimize_scalar(length, bounds=(0.1, 50)), fitted("geometric", y)
    assert fit.length == pytest.approx(best.fun, abs=1e-8) and fit.predict() == pytest.approx(
        best.x, rel=1e-4
    )


@pytest.mark.slow
def test_a_needless_size_costs_no_less_than_the_evidence():
    y = np.random.default_rng(0).binomial(10, 0.5, 100)
    fit = fitted("negative_binomial", y)
    assert fit.code == "region" and fit.params["size"] > 30
    centre = y.mean() + 0.005
    low, high = 0.1 * centre / (1 + centre), 1 + centre
    mean, size = np.linspace(3, 7, 101)[:, None, None], np.exp(np.linspace(0, 18, 181))[:, None]
    counts, times = np.unique(y, return_counts=True)
    joint = stats.nbinom.logpmf(counts, size, size / (size + mean)) @ times
    prior = stats.expon.pdf(mean, scale=2 * centre) * size * (1 / (size + low) - 1 / (size + high))
    evidence = -special.logsumexp(joint, b=prior[..., 0] / np.log(high / low) * 0.04 * 0.1)
    assert evidence < fit.length < evidence + 1


@pytest.mark.parametrize("size", [2, 1e9])
def test_huge_counts_show_their_size(size):
    random = np.random.default_rng(0)
    fit = fitted("negative_binomial", random.poisson(random.gamma(size, 1e9 / size, ROWS)))
    assert fit.code == "mml87" and abs(fit.params["size"] - size) < 3 * fit.stderr["size"] < size / 2


@pytest.mark.parametrize("spread", [1e-4, 1e-9])
def test_positive_data_of_tiny_spread(spread):
    z = stats.norm.rvs(size=ROWS, random_state=0)
    y = 1e9 * (1 + spread * z)
    gamma, weibull, lognormal = (fitted(name, y) for name in ("gamma", "weibull", "lognormal"))
    assert gamma.params["shape"] ** -0.5 == pytest.approx(spread * z.std(ddof=1), rel=1e-3, abs=0)
    # Both are normal in the limit, and their priors agree.
    assert gamma.length == pytest.approx(lognormal.length, abs=0.05)
    assert fitted("inverse_gaussian", y).length == pytest.approx(lognormal.length, abs=0.05)
    assert weibull.params["shape"] * spread == pytest.approx(1 / stats.gumbel_l.fit(z)[1], rel=0.01)


@pytest.mark.parametrize(("ratio", "size"), [(5, 200), pytest.param(0.05, 40, marks=pytest.mark.slow)])
def test_an_inverse_gaussian_is_near_its_closed_form_and_its_evidence_in_any_units(ratio, size):
    y = np.random.default_rng(0).wald(1, ratio, size)
    fit = fitted("inverse_gaussian", y)
    for name, value in {"mean": y.mean(), "shape": 1 / np.mean(1 / y - 1 / y.mean())}.items():
        assert abs(fit.params[name] - value) < 0.3 * fit.stderr[name]
    mean = np.exp(np.arange(-4, 16, 0.02))[:, None]
    shape = fit.params["shape"] * np.exp(np.arange(-1.5, 1.5, 0.05))
    logs = stats.invgauss.logpdf(y[:, None, None], mean / shape, scale=shape).sum(0)
    root = np.sqrt(shape / mean)
    spread = 1 / (root + np.sqrt(2) / np.pi)
    prior = stats.t.pdf(np.log(spread), 2, scale=2) * spread * root / 2 / (2 * np.log(1e15))
    assert 0 < fit.length + special.logsumexp(logs, b=prior * 0.02 * 0.05) < 1
    for factor in (1e-9, 1e9):
        assert fitted("inverse_gaussian", factor * y).length == pytest.approx(
            fit.length + size * np.log(factor)
        )


def test_no_outlier_upsets_the_t():
    y = stats.cauchy.rvs(size=300, random_state=0)
    for outlier in (1e6, 1e30):
        data = np.append(y, outlier)
        fit = fitted("student_t", data)
        best = optimize.minimize(
            lambda p, y=data: -stats.t.logpdf(y, *p).sum(), [1, 0, 1], method="Nelder-Mead"
        )
        for key, value in zip(("df", "loc", "scale"), best.x, strict=True):
            assert abs(fit.params[key] - value) < 0.3 * fit.stderr[key]
        assert fit.assertion < fitted("student_t", y).assertion + 2


def test_ties_do_not_draw_the_t_into_a_spike():
    y = stats.t.rvs(4, size=ROWS, random_state=0)
    exact, rounded = (fitted("student_t", data).params["scale"] for data in (y, y.round()))
    assert rounded == pytest.approx(exact, rel=0.15)
    with pytest.raises(mml.DataError, match="too many of them are equal"):
        mml.fit(model("student_t"), (y / 3).round())


@pytest.mark.parametrize(
    ("name", "y", "cause"),
    [
        ("exponential", [0, 0], "all zero"),
        ("gamma", [1, 0, 2], "include a zero"),
        ("inverse_gaussian", [1, 0, 2], "include a zero"),
        ("weibull", [3, 3], "constant"),
        ("beta", [0.2, 1], "a 0 or a 1"),
        ("laplace", [4], "a single value"),
        ("lognormal", [1, -2], "support"),
        ("negative_binomial", [1, 2.5], "support"),
    ],
)
def test_bad_data_are_refused_by_name(name, y, cause):
    with pytest.raises(mml.DataError, match=cause):
        fitted(name, y)


def test_a_known_scale_lets_one_value_be_fitted():
    fit = mml.fit(model("normal").fix(sd=2), [3.0])
    assert fit.params["mean"] == pytest.approx(3) and "flat on 3 ± 10 sd" in str(fit)
    assert fit.length == pytest.approx(np.log(20) + ONE - stats.norm.logpdf(0, 0, 2))


def test_the_binomial_has_its_closed_form():
    binomial = mml.models.binomial(30, 2, 1)
    for successes in (3, 20):
        fit, p = mml.fit(binomial, [successes]), (successes + 1.5) / 32
        cost = -stats.binom.logpmf(successes, 30, p) - stats.beta.logpdf(p, 2, 1)
        assert fit.params["p"] == pytest.approx(p, abs=1e-6)
        assert fit.length == pytest.approx(cost + np.log(30 / (p * (1 - p))) / 2 + ONE)


def test_the_categorical_has_its_closed_form():
    alpha, counts = np.array([1, 2, 1.5]), np.array([9, 4, 12])
    fit = mml.fit(mml.models.categorical(3, alpha), [0, 1, 2], weights=counts)
    p = (counts + alpha - 0.5) / (25 + 4.5 - 1.5)
    length = -stats.dirichlet.logpdf(p, alpha) + np.log(25**2 / p.prod()) / 2 + TWO - counts @ np.log(p)
    assert fit.params["p"] == pytest.approx(p, abs=1e-6) and fit.length == pytest.approx(length)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: mml.models.binomial([3, 4]), "differs between rows"),
        (lambda: mml.models.binomial(2.5), "whole number"),
        (lambda: mml.models.binomial(5, a=0), "`a` must be a positive"),
        (lambda: mml.models.binomial(5, a=2, p=lambda p: 0.0), "one or the other"),
        (lambda: mml.models.categorical(3, [1, 1]), "or 3 of them"),
        (lambda: mml.models.multivariate_normal(0), "at least 1"),
        (lambda: mml.models.gamma(shape=2.0), "`fix`"),
    ],
)
def test_bad_arguments_are_refused_by_name(build, cause):
    with pytest.raises(mml.ModelError, match=cause):
        build()
