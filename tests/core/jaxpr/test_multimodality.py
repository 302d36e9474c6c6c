"""A model earns its restarts by what it computes, however that is spelt and on any version of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.scipy import special, stats
from scipy.stats import norm

import mmljax as mml
from benchmarks import problems
from mmljax.core.jaxpr.multimodality import may_be_multimodal, may_have_narrow_modes
from mmljax.core.optimise.objective import Problem
from mmljax.host.data.schema import sized_for
from mmljax.host.formula import read_traceable


def verdicts(model, x=None):
    y = np.ones(4)
    model = sized_for(model, y, x)
    problem, found = Problem(model, "mml", False), []
    jax.eval_shape(
        lambda data: found.extend(
            question(problem, data) for question in (may_be_multimodal, may_have_narrow_modes)
        ),
        read_traceable(model, y, x)[1],
    )
    return tuple(found)


def located(log_likelihood):
    return mml.Model(
        lambda theta: stats.norm.logpdf(theta["mu"], 0, 20),
        log_likelihood,
        params={"mu": mml.real()},
        support=mml.real(),
    )


def own_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


def own_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: jax.vjp(function, *arguments), lambda pull, change: pull(change))
    return wrapped


def delayed(function):
    """The arguments reach the function only on the third pass of a loop."""

    def call(mu, y):
        def step(state, _):
            return (function(*state[1]), state[2], (mu, y)), None

        return lax.scan(step, (0.0, (0.0, 0.0), (0.0, 0.0)), length=3)[0][0]

    return call


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_jvp": own_jvp,
    "custom_vjp": own_vjp,
    "cond": lambda f: lambda mu, y: lax.cond(y > 0, f, lambda *_: 0.0, mu, y),
    "switch": lambda f: lambda mu, y: lax.switch(y.astype(int), [lambda *_: 0.0, f, f], mu, y),
    "map": lambda f: lambda mu, y: lax.map(lambda y: f(mu, y), y[None])[0],
    "scan": delayed,
    "while": lambda f: lambda mu, y: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, f(mu, y)), (0, 0.0))[1],
}
SUMS = {
    "logsumexp": special.logsumexp,
    "logaddexp": lambda v: jnp.logaddexp(*v),
    "exponentials": lambda v: jnp.log(jnp.exp(v).sum()),
    "mean": lambda v: jnp.log(2 * jnp.exp(v).mean()),
    "product": lambda v: jnp.log(jnp.exp(v) @ jnp.ones(2)),
    "base 2": lambda v: jnp.log2(jnp.exp(v).sum()) * np.log(2),
    "base 10": lambda v: jnp.log10(jnp.exp(v).sum()) * np.log(10),
    "difference": lambda v: jnp.log(jnp.exp(v[0]) - -jnp.exp(v[1])),
    "floored": lambda v: jnp.log(jnp.maximum(jnp.exp(v).sum(), 1e-300)),
    "xlogy": lambda v: special.xlogy(1.0, jnp.exp(v).sum()),
    "softmax": lambda v: v[1] - jnp.log(jax.nn.softmax(v)[1]),
    "log_softmax": lambda v: v[1] - jax.nn.log_softmax(v)[1],
    "softplus": lambda v: v[1] + jax.nn.softplus(v[0] - v[1]),
    "sigmoid": lambda v: v[1] - jnp.log(jax.nn.sigmoid(v[1] - v[0])),
    "cumulative": lambda v: lax.cumlogsumexp(v)[-1],
}
CHOICES = {
    "max": jnp.max,
    "maximum": lambda v: jnp.maximum(*v),
    "where": lambda v: jnp.where(v[0] > v[1], *v),
    "cond": lambda v: lax.cond(v[0] > v[1], lambda: v[0], lambda: v[1]),
    "argmax": lambda v: v[jnp.argmax(v)],
    "sort": lambda v: jnp.sort(v)[-1],
    "top_k": lambda v: lax.top_k(v, 1)[0][0],
}


def contaminated(add, wrap=WRAPPERS["plain"]):
    def log_density(mu, y):
        return add(jnp.stack([stats.norm.logpdf(y, mu, 1), stats.norm.logpdf(y, 0, 15)])) - np.log(2)

    return located(lambda theta, y: wrap(log_density)(theta["mu"], y))


@pytest.mark.parametrize("name", SUMS | CHOICES)
def test_every_spelling_of_a_mixture_is_rugged(name):
    assert verdicts(contaminated((SUMS | CHOICES)[name]))[0]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_neither_hides_a_form_nor_makes_one(name):
    wrap = WRAPPERS[name]
    assert verdicts(contaminated(special.logsumexp, wrap)) == (True, False)
    assert verdicts(located(lambda theta, y: wrap(stats.norm.logpdf)(theta["mu"], y))) == (False, False)
    wave = wrap(lambda mu, y: stats.norm.logpdf(y, jnp.sin(mu)))
    assert verdicts(located(lambda theta, y: wave(theta["mu"], y))) == (True, True)


MEANS = {
    "sinc": lambda mu, x: jnp.sinc(mu * x),
    "complex wave": lambda mu, x: jnp.exp(1j * mu * x).real,
    "sawtooth": lambda mu, x: (mu * x) % 1,
    "peak": lambda mu, x: jnp.exp(-((x - mu) ** 2)),
    "peak by a sum": lambda mu, x: jnp.exp(-((x + mu) ** 2)),
    "peak by a product": lambda mu, x: 1 / (1 + (x - mu) * (x - mu)),
    "peak in widths": lambda mu, x: jnp.exp(-((x / (1 + mu**2) - mu) ** 2)),
    "peak on a grid": lambda mu, x: jnp.exp(-jnp.abs(np.arange(5.0) - mu)) @ jnp.ones(5),
    "step on a range": lambda mu, x: jax.nn.sigmoid(jnp.arange(5) - mu).sum(),
    "hinge": lambda mu, x: jnp.maximum(x, mu),
    "hinge by where": lambda mu, x: jnp.where(x > mu, x, mu),
    "callback": lambda mu, x: jax.pure_callback(np.cos, jax.typeof(mu), mu) * x,
}


@pytest.mark.parametrize("name", MEANS)
def test_frequencies_positions_and_unknown_operations_may_hide_peaks(name):
    model = located(lambda theta, y, x: stats.norm.logpdf(y, MEANS[name](theta["mu"], x)))
    assert verdicts(model, np.ones(4)) == (True, True)


HALVES = dist.Categorical(np.array([0.5, 0.5]))
DISTRIBUTIONS = {
    "same family": (True, lambda a, x: dist.MixtureSameFamily(HALVES, dist.Normal(a * np.array([1, -1.0])))),
    "general": (True, lambda a, x: dist.MixtureGeneral(HALVES, [dist.Normal(a), dist.Laplace(0.0)])),
    "cauchy": (True, lambda a, x: dist.Cauchy(a)),
    "logistic regression": (False, lambda a, x: dist.Bernoulli(logits=a * x)),
    "probit regression": (False, lambda a, x: dist.Bernoulli(special.ndtr(a * x))),
    "offset": (False, lambda a, x: dist.Binomial(5, logits=a + x)),
    "poisson regression": (False, lambda a, x: dist.Poisson(jnp.exp(a * x))),
    "quantile regression": (False, lambda a, x: dist.AsymmetricLaplaceQuantile(a * x, 1, 0.3)),
    "free quantile": (True, lambda a, x: dist.AsymmetricLaplaceQuantile(a * x, 1, a / (1 + a))),
    "t": (True, lambda a, x: dist.StudentT(3.0, a)),
    "zero-inflated": (True, lambda a, x: dist.ZeroInflatedPoisson(0.3, jnp.exp(a * x))),
    "beta-binomial": (True, lambda a, x: dist.BetaBinomial(a, a, 5)),
    "hurdle": (False, lambda a, x: dist.HurdlePoisson(a / (1 + a), jnp.exp(a * x))),
    "fixed size": (False, lambda a, x: dist.NegativeBinomial2(jnp.exp(a * x), 2.0)),
    "free size": (True, lambda a, x: dist.NegativeBinomial2(jnp.exp(a * x), a)),
    "logistic": (False, lambda a, x: dist.Logistic(a * x, a)),
    "half-cauchy": (False, lambda a, x: dist.HalfCauchy(a)),
    "ordinal": (False, lambda a, x: dist.OrderedLogistic(a * x, a * np.arange(3.0))),
    "weibull": (False, lambda a, x: dist.Weibull(a, a)),
    "gamma": (False, lambda a, x: dist.Gamma(a, a)),
    "beta": (False, lambda a, x: dist.Beta(a, a)),
    "truncated": (False, lambda a, x: dist.TruncatedNormal(a, a, low=0)),
    "multinomial logit": (False, lambda a, x: dist.Categorical(logits=a * x * np.arange(3))),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_only_numpyros_mixtures_and_heavy_tails_are_restarted(name):
    rugged, build = DISTRIBUTIONS[name]
    model = mml.Model.from_distributions({"a": dist.Gamma(2, 2)}, lambda theta, x: build(theta["a"], x))
    assert verdicts(model, np.ones(4)) == (rugged, False)


@pytest.mark.parametrize("name", ["free size", "zero-inflated"])
def test_some_families_have_one_peak_only_without_covariates(name):
    _, build = DISTRIBUTIONS[name]
    model = mml.Model.from_distributions({"a": dist.Gamma(2, 2)}, lambda theta: build(theta["a"], 1))
    assert verdicts(model) == (False, False)


@pytest.mark.parametrize(
    "name",
    [
        "normal",
        "weibull",
        "gamma",
        "poisson",
        "negative_binomial",
        "logistic_regression",
        "poisson_regression",
    ],
)
def test_the_catalogues_plain_models_are_not_restarted(name):
    x = np.arange(4.0)[:, None] if name.endswith("regression") else None
    assert verdicts(getattr(mml.models, name)(), x) == (False, False)


def test_the_benchmarks_plain_functions_are_not_restarted():
    assert verdicts(problems.weibull_plain()) == (False, False)
    assert verdicts(problems.logistic_plain(), np.ones((4, 5))) == (False, False)
    assert verdicts(problems.decay_plain(), np.ones(4)) == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize(("add", "wrap"), [("logsumexp", "checkpoint"), ("mean", "map")])
def test_a_mixture_ends_in_the_mode_that_a_grid_finds(add, wrap):
    random = np.random.default_rng(0)
    groups = [random.uniform(-20, 20, (20, 1)) + random.normal(size=(20, size)) for size in (40, 25)]
    ys = np.hstack([*groups, random.normal(0, 15, (20, 20))])
    grid = np.linspace(-25, 25, 501)
    densities = norm.pdf(ys[..., None], grid) + norm.pdf(ys, 0, 15)[..., None]
    best = grid[np.log(densities).sum(1).argmax(1)]
    fits = mml.fit_many(contaminated(SUMS[add], WRAPPERS[wrap]), ys)
    assert fits.params["mu"] == pytest.approx(best, abs=0.1)
