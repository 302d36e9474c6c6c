import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import mmljax as mml
from mmljax.adapters.reports.fits import prior_rows
from mmljax.core.fisher.information import Route
from mmljax.host.data.schema import sized_for
from tests import zoo

RANDOM = np.random.default_rng(0)
N = 9
X, Y, TABLE = RANDOM.normal(size=N), RANDOM.normal(size=N), RANDOM.normal(size=(N, 2))
GROUP = np.arange(N) % 3


def built(program, y=Y, x=X):
    return sized_for(mml.Model.from_numpyro(program), y, x)


def groups(x=None, y=None):
    spread = sample("spread", dist.Gamma(4, 4))
    with plate("groups", 3):
        effect = sample("effect", dist.Normal(0, spread))
    mean = numpyro.deterministic("mean", effect[x["group"]] + x["dose"])
    with plate("rows", len(x)):
        sample("y", dist.Normal(mean, spread), obs=y)


def test_a_hierarchy_on_a_frame_has_the_length_of_the_formula():
    frame, effect, sd = pd.DataFrame({"group": GROUP, "dose": X}), np.array([0.3, -1, 0.5]), 0.8
    model = mml.Model.from_numpyro(groups)
    with jax.enable_x64():
        found = float(mml.message_length(model, {"spread": sd, "effect": effect}, Y, frame))
    prior = stats.gamma.logpdf(sd, 4, scale=1 / 4) + stats.norm.logpdf(effect, 0, sd).sum()
    likelihood = stats.norm.logpdf(Y, effect[GROUP] + X, sd).sum()
    assert found == pytest.approx(zoo.formula(prior, likelihood, 2 * N * 27 / sd**8, 4), abs=1e-7)

    known = sized_for(model.fix(spread=sd), Y, frame)
    assert known.independent and known.prior_defect is None
    draws = jax.jit(jax.vmap(known.sample_prior))(jax.random.split(jax.random.key(0), 4000))
    assert draws["effect"].std() == pytest.approx(sd, rel=0.03)


def test_a_report_describes_each_sites_prior():
    assert prior_rows(built(groups, x=pd.DataFrame({"group": GROUP, "dose": X})), None) == [
        ("prior of spread", "Gamma(concentration=4, rate=4)"),
        ("prior of effect", "Normal, given spread"),
    ]


def test_ragged_weighted_counts_and_their_draws():
    def counts(y):
        rate = sample("rate", dist.Exponential(0.1))
        with plate("rows", len(y)):
            sample("y", dist.Poisson(rate), obs=y)

    model = mml.Model.from_numpyro(counts)
    fits = mml.fit_many(model, [[2, 0, 3], [4]], weights=[[1, 1, 2], [1]], method="mml87")
    np.testing.assert_allclose(fits.params["rate"], [8.5 / 4.1, 4.5 / 1.1], rtol=1e-6)
    assert mml.sample(model, {"rate": 3}, n=2000).mean() == pytest.approx(3, abs=0.15)


MEANS = {
    "line": (True, lambda x: x),
    "smooth": (True, lambda x: jax.nn.softplus(x) * jnp.ones(len(x))),
    "basis": (True, lambda x: jnp.stack([x, x**2], 1).cumsum(1) @ np.array([1.0, 2.0])),
    "centred": (False, lambda x: x - x.mean()),
    "position": (False, lambda x: jnp.arange(len(x))),
    "running": (False, jnp.cumsum),
    "reversed": (False, lambda x: x[::-1]),
    "ranked": (False, lambda x: x[jnp.argsort(x)]),
    "normalised": (False, jax.nn.softmax),
    "closed over": (False, lambda x: TABLE[:, 0]),
    "counted": (False, lambda x: x / len(x)),
    "branching": (False, lambda x: 2 * x if len(x) == N else x),
    "scrambled": (False, lambda x: jnp.stack([x, 2 * x], 1).reshape(2, -1)[0]),
}


@pytest.mark.parametrize("name", MEANS)
def test_rows_are_independent_only_if_they_are(name):
    independent, mean = MEANS[name]
    model = built(lambda x, y: sample("y", dist.Normal(sample("b", dist.Normal()) * mean(x)), obs=y))
    assert model.independent == independent


def test_coupled_rows_have_the_length_of_the_formula():
    def trend(*, x=None, y=None):
        b = sample("b", dist.Normal(0, 1 / len(y)))
        numpyro.factor("tilt", -b)
        sample("y", dist.Normal(b * (x - x.mean()), 1), obs=y)

    model = built(trend)
    with jax.enable_x64():
        found = float(mml.message_length(model, {"b": 0.2}, Y, X))
        with pytest.raises(mml.DataError, match="change with the number of rows"):
            mml.message_length(model, {"b": 0.2}, Y[:5], X[:5])
    prior, likelihood = stats.norm.logpdf(0.2, 0, 1 / N) - 0.2, stats.norm.logpdf(Y, 0.2 * (X - X.mean()))
    assert found == pytest.approx(zoo.formula(prior, likelihood.sum(), N * X.var(), 1), abs=1e-9)
    assert model.sample_prior is None


def test_spaces_and_vector_rows():
    def program(y=None):
        sample("shares", dist.Dirichlet(jnp.ones(3)), sample_shape=(2,))
        sample("angle", dist.VonMises(0, 1))
        sample("flat", dist.Normal().mask(False))
        low = sample("low", dist.Uniform(-1, jnp.sqrt(4.0)))
        covariance = sample("covariance", dist.Wishart(4, jnp.eye(2)))
        sample("y", dist.MultivariateNormal(low, covariance), obs=y)

    model = built(program, TABLE, None)
    spaces = ["2 of simplex(3)", "circle()", "real()", "interval(-1.0, 2.0)", "covariance(2)"]
    assert model.independent and list(map(repr, model.params.values())) == spaces


def test_a_row_of_any_distribution():
    def program(x, y):
        sample("y", dist.BetaBinomial(sample("a", dist.Exponential(1)), 2, x), obs=y)

    model = built(program, GROUP, GROUP + 4)
    with jax.enable_x64():
        found = jax.jit(model.unrounded.log_prob)({"a": 1.5}, 2.0, 5)
        assert model.independent and model.unrounded.support_at(np.array(5)).upper == 5
    assert float(found) == pytest.approx(stats.betabinom.logpmf(2, 5, 1.5, 2))


@pytest.mark.parametrize(
    "family",
    [
        lambda a, x: dist.StudentT(3.0, a * x),
        lambda a, x: dist.OrderedLogistic(a * x, np.arange(2.0)),
        lambda a, x: dist.ZeroInflatedPoisson(0.3, jnp.exp(a * x)),
        lambda a, x: dist.ZeroInflatedNegativeBinomial2(jnp.exp(a * x), 2.0, gate_logits=a),
        lambda a, x: dist.HurdleNegativeBinomial2(jax.nn.sigmoid(a * x), 3.0, 2.0),
    ],
)
def test_a_family_keeps_its_known_matrix(family):
    def program(x, y=None):
        a = sample("a", dist.Normal())
        with plate("rows", len(x)):
            sample("y", family(a, x), obs=y)

    model = built(program, GROUP)
    direct = mml.Model.from_distributions({"a": dist.Normal()}, lambda theta, x: family(theta["a"], x))
    assert model.route(X) is Route.FAMILY
    with jax.enable_x64():
        found, expected = (mml.message_length(each, {"a": 0.4}, GROUP, X) for each in (model, direct))
        assert float(found) == pytest.approx(float(expected), abs=1e-10)


def test_any_real_is_an_angle():
    model = built(lambda x, y: sample("y", dist.VonMises(x, sample("k", dist.Exponential(1))), obs=y))
    assert jax.jit(model.unrounded.log_prob)({"k": 2.0}, 7.0, 0.5) == pytest.approx(
        stats.vonmises.logpdf(6.5, 2), 1e-5
    )


def under(handler):
    def statement(x, y):
        with handler():
            sample("odd", dist.Normal())

    return statement


REFUSED = {
    "'odd' is discrete": lambda x, y: sample("odd", dist.Bernoulli(0.5)),
    "'odd' is observed as well": lambda x, y: sample("odd", dist.Normal(), obs=x),
    "'odd' is a numpyro.param": lambda x, y: numpyro.param("odd", 1.0),
    "plate 'few' subsamples": under(lambda: plate("few", 9, subsample_size=3)),
    "'odd' is scaled": under(lambda: handlers.scale(scale=2)),
    "'odd' is masked": under(lambda: handlers.mask(mask=np.array([True, False]))),
    "'odd'] are inside": lambda x, y: scan(lambda c, _: (sample("odd", dist.Normal(c)), None), 0.0, x),
    "prior of 'odd' reads the data": lambda x, y: sample("odd", dist.Normal(y.mean())),
    "factor 'odd' reads the data": lambda x, y: numpyro.factor("odd", x.sum()),
    "'odd' depends on": lambda x, y: sample("odd", dist.Uniform(0, sample("top", dist.Exponential(1)))),
    "'odd' has the support LowerCholesky": lambda x, y: sample(
        "odd", dist.ImproperUniform(dist.constraints.lower_cholesky, (), (2, 2))
    ),
    "Sizes, such as": lambda x, y: plate("groups", int(x.max())),
}


@pytest.mark.parametrize("message", REFUSED)
def test_statements_are_refused_by_name(message):
    with pytest.raises(mml.ModelError, match=message):
        built(lambda x, y: (REFUSED[message](x, y), sample("y", dist.Normal(), obs=y)))


@pytest.mark.parametrize(
    ("message", "program"),
    [
        ("Pass observed='obs'", lambda x, y: sample("obs", dist.Normal(), obs=y)),
        ("'y' does not observe", lambda x, y: sample("y", dist.Normal())),
        ("'y' must observe `y` as it is", lambda x, y: sample("y", dist.Normal(), obs=jnp.log(y))),
        ("'y' reads `y` itself", lambda x, y: sample("y", dist.Normal(jnp.roll(y, 1)), obs=y)),
        (r"shape \(9, 1\), but", lambda x, y: sample("y", dist.Normal(x[:, None]), obs=y)),
        ("does not take it", lambda y: sample("y", dist.Normal(), obs=y)),
        ("Wrap it", lambda data: None),
    ],
)
def test_the_observed_site_must_describe_the_data(message, program):
    with pytest.raises(ValueError, match=message):
        built(program)


@pytest.mark.slow
def test_a_prior_that_the_program_reads_from_an_object_is_read_again():
    settings = types.SimpleNamespace(shape=1.5)

    def program(y=None):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(settings.shape, 1.0))), obs=y)

    model = mml.Model.from_numpyro(program)
    for settings.shape, y in ((1.5, [2, 0, 3]), (7.5, [2, 0, 3]), (3.5, [2, 0, 3, 1])):
        fit = mml.fit(model, y)
        assert fit.model.independent
        assert fit.params["rate"] == pytest.approx((sum(y) + settings.shape - 0.5) / (len(y) + 1), 1e-5)
    assert sized_for(model, [1, 2], None) is sized_for(model, [1, 2, 3], None)
