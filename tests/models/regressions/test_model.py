"""The regression in each family: against SciPy and statsmodels, and under changes that must not matter."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import mmljax as mml
from mmljax.core.fisher.information import Route
from mmljax.host.data.covariates import covariates
from mmljax.host.fitters import pipeline
from mmljax.models.regressions import links
from mmljax.models.regressions.model import on_columns
from tests.counting import compilations

ROWS = 200
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(ROWS, 6)), columns=list("abcdef"))
X["site"] = RANDOM.choice(list("uvw"), ROWS)
X["exposure"] = RANDOM.normal(0, 0.5, ROWS)
X["trials"] = RANDOM.integers(1, 9, ROWS)
PREDICTOR = (0.5 + 0.5 * X["a"] - 0.3 * X["b"] + X["exposure"]).to_numpy()
DESIGN = sm.add_constant(X[["a", "b"]].to_numpy())
LINKS = sm.families.links


class ZeroInflated:
    def __init__(self, predictor, inflation):
        self.counts = stats.poisson(np.exp(predictor))
        self.inflation = inflation

    def logpmf(self, y):
        return np.log((1 - self.inflation) * self.counts.pmf(y) + self.inflation * (y == 0))

    def rvs(self, random_state):
        counts = self.counts.rvs(random_state=random_state)
        return counts * (random_state.random(counts.shape) > self.inflation)


# Each family's other parameters, and SciPy's distribution from the predictor and those.
FAMILIES = {
    "normal": ({"sd": 0.7}, stats.norm),
    "student_t": ({"scale": 0.7, "df": 3.0}, lambda eta, scale, df: stats.t(df, eta, scale)),
    "lognormal": ({"log_sd": 0.7}, lambda eta, sd: stats.lognorm(sd, scale=np.exp(eta))),
    "gamma": ({"shape": 1.5}, lambda eta, shape: stats.gamma(shape, scale=np.exp(eta) / shape)),
    "inverse_gaussian": ({"shape": 4.0}, lambda eta, shape: stats.invgauss(np.exp(eta) / shape, scale=shape)),
    "weibull": ({"shape": 1.5}, lambda eta, shape: stats.weibull_min(shape, scale=np.exp(eta))),
    "beta": (
        {"precision": 20.0},
        lambda eta, phi: stats.beta(phi * special.expit(eta), phi * special.expit(-eta)),
    ),
    "binomial": ({}, lambda eta: stats.bernoulli(special.expit(eta))),
    "poisson": ({}, lambda eta: stats.poisson(np.exp(eta))),
    "negative_binomial": ({"size": 1.5}, lambda eta, size: stats.nbinom(size, size / (size + np.exp(eta)))),
    "zero_inflated_poisson": ({"inflation": 0.3}, ZeroInflated),
}


def slow(*cases):
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases
    ]


def drawn(family, predictor=PREDICTOR, seed=1, **others):
    defaults, distribution = FAMILIES[family]
    return distribution(predictor, *(defaults | others).values()).rvs(
        random_state=np.random.default_rng(seed)
    )


def log_densities(family, y, predictor, others):
    distribution = FAMILIES[family][1](predictor, *others)
    return distribution.logpmf(y) if y.dtype.kind == "i" else distribution.logpdf(y)


def fitted(family, y, x=X, columns=("a", "b"), **options):
    return mml.fit(on_columns(columns, family, **{"offset": "exposure"} | options), y, x)


def betas(values):
    return np.append(values["intercept"], values["coefficients"])


def built(family, y, columns=("a",), **options):
    """The model for these data, and a function that gives its scales. No solver is compiled."""
    x = covariates(X)
    model = on_columns(columns, family, offset="exposure", **options).sized(y, x)
    return model, lambda: model.scales(jnp.asarray(y, float), jnp.ones(ROWS), x)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_density_and_the_information_are_those_of_scipy(family):
    others, _ = FAMILIES[family]
    values = np.array([0.5, 0.4, *others.values()])
    theta = {"intercept": 0.5, "coefficients": np.array([0.4])} | others
    row = X[["a", "exposure"]][:1]
    # The information is the variance of the score, over a grid of counts or of quantiles.
    centre = 0.5 + 0.4 * row["a"][0] + row["exposure"][0]
    if drawn(family).dtype.kind == "i":
        y = np.arange(2 if family == "binomial" else 100)
        weights = np.exp(log_densities(family, y, centre, others.values()))
    else:
        scores, step = np.linspace(-7, 7, 401, retstep=True)
        y = FAMILIES[family][1](centre, *others.values()).ppf(stats.norm.cdf(scores))
        weights = stats.norm.pdf(scores) * step

    def at(values):
        return log_densities(family, y, values[0] + values[1] * row["a"][0] + row["exposure"][0], values[2:])

    scores = np.array([(at(values + step) - at(values - step)) / 2e-5 for step in 1e-5 * np.eye(len(values))])
    model = on_columns(["a"], family, offset="exposure").sized(y, covariates(row))
    with jax.enable_x64():
        information = mml.fisher_information(model, theta, row)
        density = jax.jit(model.unrounded.log_prob)(
            theta, 1.0 * y[1], jax.tree.map(lambda v: v[0], covariates(row))
        )
    assert float(density) == pytest.approx(at(values)[1])
    assert np.asarray(information) == pytest.approx(scores * weights @ scores.T, rel=1e-4, abs=1e-6)
    assert model.route(covariates(row)) is Route.FAMILY


@pytest.mark.parametrize(
    ("link", "peer", "natural"),
    [
        *(
            (links.OF_PROBABILITY[name], peer, special.logit)
            for name, peer in zip(
                ("logit", "probit", "cloglog", "cauchit", "log", "identity"),
                (LINKS.Logit, LINKS.Probit, LINKS.CLogLog, LINKS.Cauchy, LINKS.Log, LINKS.Identity),
                strict=True,
            )
        ),
        *(
            (links.OF_POSITIVE[name], peer, np.log)
            for name, peer in zip(
                ("log", "identity", "inverse", "sqrt", "inverse_squared"),
                (LINKS.Log, LINKS.Identity, LINKS.InversePower, LINKS.Sqrt, LINKS.InverseSquared),
                strict=True,
            )
        ),
    ],
)
def test_links_are_those_of_statsmodels(link, peer, natural):
    means = np.array([1e-6, 0.2, 0.5, 0.99])
    with jax.enable_x64():
        there, back = jax.jit(lambda a, b: (link.predictor(a), link.natural(b)))(
            natural(means), peer()(means)
        )
    assert np.asarray(there) == pytest.approx(peer()(means), rel=1e-9, abs=1e-12)
    assert np.asarray(back) == pytest.approx(natural(means), abs=1e-9)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("gamma", "log"),
        *slow(("binomial", "probit")),
        *slow(("student_t", "identity"), ("inverse_gaussian", "log"), ("beta", "logit"), ("poisson", "sqrt")),
    ],
)
def test_the_default_priors_integrate_to_one(family, link):
    model, scales_of = built(family, drawn(family), link=link)
    nodes, step = np.linspace(-12, 12, 1201, retstep=True)

    def masses():
        scales = scales_of()
        start = model.starting_values(jnp.zeros(ROWS), None, scales)

        def of_intercept(level, slope):
            """On axes that follow the intercept's prior, and stretch to the tails."""
            width = jnp.cosh(slope) if family == "binomial" else 1
            shift = scales["level_means"][0] * jnp.sinh(slope) + scales["level_offset"]
            theta = {"intercept": width * jnp.sinh(level) - shift, "coefficients": jnp.sinh(slope)[None]}
            log_prior = model.factors["intercept"].at("intercept", start | theta, scales)
            return jnp.exp(log_prior) * width * jnp.cosh(level)

        def of_slope(slope):
            """At one level, which the intercept moves to keep."""
            shift = scales["level_means"][0] * jnp.sinh(slope) + scales["level_offset"]
            variance = (scales["root"][0, 0] * jnp.sinh(slope)) ** 2 + scales["offset_spread"] ** 2
            level = 0.8 * jnp.sqrt(1 + {"probit": 1, "logit": np.pi / 8}.get(link, 0) * variance)
            theta = start | {"intercept": level - shift, "coefficients": jnp.sinh(slope)[None]}
            density = jnp.exp(model.factors["coefficients"].at("coefficients", theta, scales))
            return density * jnp.cosh(slope)

        def of_other(name, node):
            value = jnp.exp(jnp.sinh(node / 2) * 2)
            density = jnp.exp(model.factors[name].at(name, start | {name: value}, scales))
            return jnp.nan_to_num(density * value * jnp.cosh(node / 2))

        densities = [jax.vmap(of_slope)(nodes), jax.vmap(of_intercept, (0, None))(nodes, 1.0)]
        densities += [
            jax.vmap(lambda node, name=name: of_other(name, node))(nodes) for name in FAMILIES[family][0]
        ]
        return jnp.stack(densities).sum(1) * step

    with jax.enable_x64():
        # A flat prior's ends fall between the nodes.
        assert np.asarray(jax.jit(masses)()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("family", "link", "peer"),
    [
        ("gamma", "log", sm.families.Gamma(LINKS.Log())),
        ("poisson", "log", sm.families.Poisson()),
        *slow(("inverse_gaussian", "log", sm.families.InverseGaussian(LINKS.Log()))),
    ],
)
def test_a_fit_with_an_offset_is_near_that_of_statsmodels(family, link, peer):
    y = drawn(family)
    expected = sm.GLM(y, DESIGN, peer, offset=X["exposure"].to_numpy()).fit()
    fit = fitted(family, y, link=link)
    assert betas(fit.params) == pytest.approx(expected.params, abs=0.2 * expected.bse.min())
    assert betas(fit.stderr) == pytest.approx(expected.bse, rel=0.1)


@pytest.mark.slow
def test_a_bounded_link_is_near_that_of_statsmodels():
    y = drawn("gamma", -np.log(4 + X["a"].to_numpy()), shape=5.0)
    with pytest.warns(match="domain"):
        expected = sm.GLM(y, DESIGN, sm.families.Gamma()).fit()
    fit = fitted("gamma", y, link="inverse", offset=None)
    assert betas(fit.params) == pytest.approx(expected.params, abs=0.2 * expected.bse.min())


@pytest.mark.slow
def test_trials_are_rows_that_have_been_pooled():
    y = RANDOM.binomial(X["trials"], special.expit(PREDICTOR))
    pooled = fitted("binomial", y, trials="trials")
    half = slice(ROWS // 2)
    expected = sm.GLM(np.c_[y, X["trials"] - y], DESIGN, sm.families.Binomial(), offset=X["exposure"]).fit()
    assert betas(pooled.params) == pytest.approx(expected.params, abs=0.2 * expected.bse.min())
    pooled = fitted(
        "binomial",
        np.append(y[half], 0 * y[half]),
        pd.concat([X[half], X[half].assign(trials=0)]),
        trials="trials",
    )
    single = mml.fit(
        on_columns(["a", "b"], "binomial", offset="exposure", trials="trials"),
        np.repeat([1, 0], ROWS // 2),
        pd.concat([X[half]] * 2).assign(trials=1),
        weights=np.append(y[half], X["trials"][half] - y[half]),
    )
    assert betas(pooled.params) == pytest.approx(betas(single.params), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "unit", "intercept"),
    [("gamma", 1e9, True), ("poisson", 1, True), *slow(("gamma", 1e9, False))],
)
def test_units_and_baselines_change_no_length(family, unit, intercept):
    y = drawn(family)
    columns = ["site", "a"]
    fit = fitted(family, y, columns=columns, intercept=intercept)
    site = pd.Categorical(X["site"], ["w", "u", "v"])
    changed = X.assign(a=X["a"] * 1e-6, site=site, exposure=X["exposure"] + np.log(365))
    other = fitted(family, y * unit, changed, columns, intercept=intercept)
    assert other.length - ROWS * np.log(unit) == pytest.approx(fit.length, abs=1e-5)
    assert other.params["coefficients"][-1] * 1e-6 == pytest.approx(fit.params["coefficients"][-1], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "truth", "others"),
    [
        ("gamma", [8, 20, -0.3], {}),
        ("gamma", [0.5, 0.5, -0.3], {"shape": 1e14}),
        ("poisson", [20, 1, -0.3], {}),
        *slow(("negative_binomial", [8, 4, -0.3], {}), ("inverse_gaussian", [0.5, 1, 0], {"shape": 1e12})),
    ],
)
def test_no_prior_overrules_ample_data(family, truth, others):
    fit = fitted(family, drawn(family, DESIGN @ truth, **others), offset=None)
    assert np.abs((betas(fit.params) - truth) / betas(fit.stderr)).max() < 3
    assert all(fit.params[name] == pytest.approx(value, rel=0.3) for name, value in others.items())


@pytest.mark.slow
@pytest.mark.parametrize("rivals", [("gamma", "lognormal"), ("poisson", "negative_binomial")])
@pytest.mark.parametrize("columns", [["a", "b"], [*"abcdef", "site"]])
def test_the_true_family_is_the_shorter(rivals, columns):
    for truth in rivals:
        y = drawn(truth, PREDICTOR + 1)
        lengths = {family: fitted(family, y, columns=columns).length for family in rivals}
        assert min(lengths, key=lengths.get) == truth


@pytest.mark.parametrize("family", ["gamma", *slow("lognormal", "inverse_gaussian", "negative_binomial")])
def test_without_columns_it_costs_what_the_plain_family_does(family):
    y = drawn(family, np.full(ROWS, 2.0))
    fit = fitted(family, y, columns=[], offset=None)
    level = np.exp(fit.params["intercept"])
    others = {name: fit.params[name] for name in FAMILIES[family][0]}
    plain = {"gamma": {"scale": level / others.get("shape", 1)}, "lognormal": {"log_mean": np.log(level)}}
    with jax.enable_x64():
        theta = others | plain.get(family, {"mean": level})
        assert fit.length == pytest.approx(
            float(mml.message_length(getattr(mml.models, family)(), theta, y)), abs=0.05
        )


@pytest.mark.parametrize("family", ["gamma", *slow("student_t")])
def test_other_terms_compile_nothing(family):
    y = drawn(family)
    fitted(family, y)
    with compilations() as compiled:
        fits = [fitted(family, y, columns=["a", "site"], offset=None), fitted(family, y, columns=[])]
    assert not compiled
    assert [len(fit.params["coefficients"]) for fit in fits] == [3, 0]


@pytest.mark.slow
def test_a_function_gets_the_priors_of_its_kind_of_family():
    y = drawn("poisson")
    own = fitted(lambda predictor, theta: dist.Poisson(jnp.exp(predictor)), y)
    assert own.length == pytest.approx(fitted("poisson", y).length, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda eta, theta: dist.Logistic(eta, theta["spread"]), lambda y: y),
        (lambda eta, theta: dist.Weibull(jnp.exp(eta), theta["spread"]), np.log),
        (lambda eta, theta: dist.Gamma(theta["spread"], jnp.exp(eta)), lambda y: -np.log(y)),
        (lambda eta, theta: dist.Normal(eta**3, theta["spread"]), lambda y: 0 * y),
    ],
)
def test_a_function_has_its_level_on_the_scale_of_its_predictor(function, values):
    y = 1e6 * drawn("gamma")
    with jax.enable_x64():
        scales = jax.jit(built(function, y, columns=[], spread=dist.HalfNormal())[1])()
    assert float(scales["level"]) == pytest.approx(values(y).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "Poison"}, "Did you mean 'poisson'"),
        ({"family": "gamma", "link": "logit"}, "`link` must be one of"),
        ({"family": "poisson", "trials": "trials"}, "totals of a binomial"),
        ({"family": "gamma", "sd": dist.HalfNormal()}, "prior for 'sd'"),
        ({"family": lambda eta, theta: eta}, "must return a NumPyro distribution"),
        ({"family": lambda eta, theta: dist.Normal(eta), "link": "log"}, "its own link"),
        ({"offset": "site"}, "'site', which holds labels"),
        ({"offset": "days"}, "`offset` asks for 'days'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((mml.ModelError, mml.DataError), match=message):
        on_columns(["a"], **options).sized(drawn("gamma"), covariates(X))


@pytest.mark.slow
def test_data_that_cannot_be_fitted_are_refused_by_name():
    y = drawn("gamma")
    model = on_columns(["a", "b"], "gamma")
    cases = {
        "column 'b' of `x` is constant, or collinear with the columns before it \\(a\\)": (
            y,
            X.assign(b=-X["a"]),
        ),
        "the fit is exact": (np.exp(X["a"]), X),
        "they include a zero": (np.append(0, y[1:]), X),
    }
    for message, data in cases.items():
        with pytest.raises(mml.DataError, match=message):
            mml.fit(model, *data)
    with pytest.raises(mml.DataError, match=r"fewer rows than the 3 coefficients.*a, b"):
        mml.fit(model, y, X, weights=np.arange(ROWS) < 2)


@pytest.mark.slow
def test_censoring_that_hides_a_long_tail_does_not_shrink_a_slope():
    x = np.exp(3 * X["a"].to_numpy())
    y = drawn("normal", x)
    ends = mml.between(np.minimum(y, 3), np.where(y > 3, np.inf, y))
    fit = mml.fit(mml.models.linear_regression(), ends, x)

    def cost(values):
        latent = stats.norm(values[0] + values[1] * x, values[2])
        return -np.where(y > 3, latent.logsf(3), latent.logpdf(y)).sum()

    expected = optimize.minimize(cost, [0, 1, 0.7], method="Nelder-Mead").x
    assert np.abs((betas(fit.params) - expected[:2]) / betas(fit.stderr)).max() < 0.5


@pytest.mark.slow
def test_censored_values_are_fitted_by_the_twin(monkeypatch):
    y = drawn("normal")
    confirmed = []
    fit = pipeline._Twin.fit
    monkeypatch.setattr(pipeline._Twin, "fit", lambda *both: confirmed.append(fit(*both)) or confirmed[-1])
    ends = mml.between(np.minimum(y, 1), np.where(y > 1, np.inf, y))
    mml.fit(mml.models.linear_regression(["a"]), ends, X[["a", "b"]])
    assert len(confirmed) == 1 and confirmed[0] is not None
