"""Models that compute the same share their programs, and a model that has changed never gets an old one."""

import dataclasses
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.scipy import stats

import mmljax as mml
from tests.counting import compilations

X = np.linspace(1, 3, 20)
Y = 2 * X + np.random.default_rng(0).normal(0, 0.1, 20)
NOISE, WIDTH = 0.1, 10.0
K = 1.0


def slope(column, centre=0.0, y=Y):
    """The posterior mode, which is the MML estimate here since the Fisher information is constant."""
    return (column @ y / NOISE**2 + centre / WIDTH**2) / (column @ column / NOISE**2 + 1 / WIDTH**2)


def line(mean):
    return mml.Model.from_distributions(
        {"b": dist.Normal(0, WIDTH)}, lambda t, x: dist.Normal(mean(t, x), NOISE)
    )


def fitted(model, y=Y, x=X):
    return mml.fit(model, y, x).params["b"]


class Curve:
    k = 1.0

    def mean(self, theta, x):
        return theta["b"] * K * x


@dataclasses.dataclass(slots=True)
class Slots:
    k: float = 1.0


class Shifted(mml.Family):
    """A normal whose mean is multiplied by a global, which only its methods read."""

    support, pytree_data_fields = dist.constraints.real, ("loc",)

    def __init__(self, loc):
        self.loc = loc
        super().__init__()

    def log_prob(self, value):
        return stats.norm.logpdf(value, K * self.loc, NOISE)

    def fisher_terms(self):
        return [(NOISE**-2, K * self.loc)]

    def sample(self, key, sample_shape=()):
        return K * self.loc + NOISE * jax.random.normal(key, sample_shape)

    @property
    def mean(self):
        return K * self.loc


def program(x=None, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(0, WIDTH)) * K * x, NOISE), obs=y)


def template(y, x):
    k = K
    return line(lambda t, x: t["b"] * k * x)


@functools.wraps(mml.models.normal().distribution_function, ("__module__",))
def wrapper(t, x):
    return dist.Normal(t["b"] * K * x, NOISE)


del wrapper.__wrapped__


def looped(t, x):
    return jax.lax.fori_loop(0, 1, lambda _, mean: mean * K, t["b"] * x)


CURVE, SLOTS, FLAGS = Curve(), Slots(), set()
HELD = SimpleNamespace(
    list=[1.0], array=np.ones(3), scalar=np.ones(()), series=pd.Series([1.0], dtype=object)
)
READERS = {
    "a method's global": lambda: line(CURVE.mean),
    "a class attribute": lambda: line(lambda t, x: t["b"] * CURVE.k * x),
    "slots": lambda: line(lambda t, x: t["b"] * SLOTS.k * x),
    "a set": lambda: line(lambda t, x: t["b"] * (2.0 if FLAGS else 1.0) * x),
    "a list": lambda: line(lambda t, x: t["b"] * HELD.list[0] * x),
    "an array written over": lambda: line(lambda t, x: t["b"] * jnp.prod(HELD.array) * x),
    "a 0-d array written over": lambda: line(lambda t, x: t["b"] * HELD.scalar * x),
    "a series": lambda: line(lambda t, x: t["b"] * HELD.series[0] * x),
    "a loop's body": lambda: line(looped),
    "a class of distribution": lambda: mml.Model.from_distributions(
        {"b": dist.Normal(0, WIDTH)}, lambda t, x: Shifted(t["b"] * x)
    ),
    "a wrapper of the catalogue's": lambda: mml.Model.from_distributions(
        {"b": dist.Normal(0, WIDTH)}, wrapper
    ),
    "a template": lambda: mml.Template(template),
    "a NumPyro program": lambda: mml.Model.from_numpyro(program),
    "a fixed model": lambda: mml.Model.from_distributions(
        {"b": dist.Normal(0, WIDTH), "sd": dist.Exponential(1)},
        lambda t, x: dist.Normal(t["b"] * K * x, t["sd"]),
    ).fix(sd=NOISE),
}


@pytest.fixture
def double(monkeypatch):
    def change():
        monkeypatch.setitem(globals(), "K", 2.0)
        monkeypatch.setattr(Curve, "k", 2.0)
        SLOTS.k = HELD.list[0] = HELD.array[1] = HELD.scalar[()] = HELD.series[0] = 2.0
        FLAGS.add("double")

    yield change
    SLOTS.k = HELD.list[0] = HELD.array[1] = HELD.scalar[()] = HELD.series[0] = 1.0
    FLAGS.clear()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow
def test_a_constant_that_changes_changes_the_next_fit_and_not_the_last(reader, double):
    model = READERS[reader]()
    before = mml.fit(model, Y, X)
    double()
    assert fitted(model) == pytest.approx(slope(2 * X), rel=1e-7)
    assert before.params["b"] == pytest.approx(slope(X), rel=1e-7)
    assert before.predict([3.0]) == pytest.approx(3 * slope(X), rel=1e-7)
    assert before.log_prob(Y, X).sum() == pytest.approx(before.log_likelihood)


def test_a_result_that_is_pickled_after_a_change_is_still_that_of_its_fit():
    fits = {}
    for power in (1, 2):
        fits[power] = mml.fit(line(lambda t, x: t["b"] * x**power), Y, X)  # noqa: B023
    loaded = pickle.loads(pickle.dumps(fits))
    assert loaded[1].predict([3.0]) == pytest.approx(3 * slope(X), rel=1e-7)
    assert loaded[2].predict([3.0]) == pytest.approx(9 * slope(X**2), rel=1e-7)


@pytest.mark.slow
def test_a_result_keeps_its_own_copy_of_a_distributions_number_and_of_a_bound():
    noise, high = np.array(NOISE), np.array([9.0])
    model = mml.Model.from_distributions(
        {"b": dist.Uniform(0, 9)},
        lambda t, x: dist.Normal(t["b"][0] * x, noise),
        params={"b": mml.interval(0, high)},
    )
    fit = mml.fit(model, Y, X)
    noise[...] = high[...] = 1
    error = NOISE / np.sqrt(X @ X)
    assert fit.log_prob(Y, X).sum() == pytest.approx(fit.log_likelihood)
    assert np.ravel(fit.interval()["b"]) == pytest.approx(
        X @ Y / (X @ X) + np.array([-1.96, 1.96]) * error, abs=1e-3
    )


def test_loading_a_pickle_leaves_the_users_classes_alone():
    class Config:
        k = 1.0

    saved = pickle.dumps(mml.fit(line(lambda t, x: t["b"] * Config.k * x), Y, X))
    Config.k = 2.0
    assert pickle.loads(saved).predict([3.0]) == pytest.approx(3 * slope(X), rel=1e-7)
    assert Config.k == 2.0


def test_a_result_whose_class_has_changed_is_pickled_as_it_was_and_harms_no_later_fit(double):
    model = READERS["a class of distribution"]()
    before = mml.fit(model, Y, X)
    double()
    assert pickle.loads(pickle.dumps(before)).predict([3.0]) == pytest.approx(3 * slope(X), rel=1e-7)
    assert before.log_prob(Y[:3], X[:3]) == pytest.approx(
        np.array(stats.norm.logpdf(Y, slope(X) * X, NOISE))[:3], abs=1e-4
    )
    assert fitted(model) == pytest.approx(slope(2 * X), rel=1e-7)


def by_defjvp(factor):
    identity = jax.custom_jvp(lambda b: b)
    identity.defjvp(lambda b, change: (b[0], factor * change[0]))
    return identity


def by_defjvps(factor):
    identity = jax.custom_jvp(lambda b: b)
    identity.defjvps(lambda change, *_: factor * change)
    return identity


def by_custom_root(factor):
    return lambda b: jax.lax.custom_root(
        lambda r: r - b, b, lambda _, r: r, lambda _, change: factor * change
    )


@pytest.mark.parametrize("identity", [by_defjvp, by_defjvps, by_custom_root])
def test_a_rule_for_a_derivative_is_part_of_what_a_model_computes(identity):
    def with_slope(factor):
        return line(lambda t, x: identity(factor)(t["b"]) * x)

    with jax.enable_x64():
        matrices = [mml.fisher_information(with_slope(factor), {"b": 1.0}, X) for factor in (1.0, 3.0)]
    assert np.ravel(matrices) == pytest.approx(np.array([1, 9]) * (X @ X) / NOISE**2)


@pytest.mark.slow
def test_the_equation_of_a_root_is_part_of_what_a_model_computes():
    def with_factor(factor):
        def root(b):
            return jax.lax.custom_root(lambda r: r - factor * b, b, lambda f, r: r - f(r), lambda _, t: t)

        return line(lambda t, x: root(t["b"]) * x)

    assert [fitted(with_factor(k)) for k in (1.0, 2.0)] == pytest.approx([slope(X), slope(2 * X)], rel=1e-7)


@pytest.mark.slow
def test_a_callback_is_called_as_it_is_now():
    def with_factor(factor):
        def column(x):
            shape = jax.ShapeDtypeStruct((), np.float32)
            ones = jnp.ones_like(x, np.float32)
            return x * jax.pure_callback(lambda ones: factor * ones, shape, ones, vmap_method="expand_dims")

        return mml.Model(
            lambda t: stats.norm.logpdf(t["b"], 0, WIDTH),
            lambda t, y, x: stats.norm.logpdf(y, t["b"] * column(x), NOISE),
            params={"b": mml.real()},
            fisher=lambda t, x: (factor * x / NOISE) ** 2,
        )

    with jax.enable_x64():
        lengths = [mml.message_length(with_factor(k), {"b": 2 / k}, Y, X) for k in (1.0, 2.0)]
    assert lengths[1] - lengths[0] == pytest.approx(np.log(2) + (1 - 4) / 2 / WIDTH**2)


def test_a_changed_code_is_noticed():
    def estimate(y, weights):
        return mml.Coded({"b": K * jnp.average(y, weights=weights)}, 1.0, 2.0)

    def with_code(function):
        return mml.Model.from_distributions(
            {"b": dist.Normal(0, WIDTH)}, lambda t: dist.Normal(t["b"], 1), code=mml.Code("mean", function)
        )

    model = with_code(estimate)
    assert fitted(model, x=None) == pytest.approx(Y.mean())
    assert fitted(with_code(lambda y, weights: mml.Coded({"b": y.max()}, 1.0, 2.0)), x=None) == Y.max()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "K", 2.0)
        assert fitted(model, x=None) == pytest.approx(2 * Y.mean())


def weighted(weights, centre):
    """It closes over an array, and its prior has a number that could be a summary of data."""
    return mml.Model.from_distributions(
        {"b": dist.Normal(centre, WIDTH)},
        lambda t, x: dist.Normal(t["b"] * jnp.polyval(weights, x), NOISE),
        init={"b": centre},
    )


def test_models_that_differ_in_their_numbers_and_rows_share_all_programs():
    random = np.random.default_rng(1)
    fitted(weighted(random.normal(size=3), random.normal()))
    with compilations() as compiled:
        for n in (20, 17, 19):
            weights, centre = random.normal(size=3), random.normal(0, 50)
            found = fitted(weighted(weights, centre), Y[:n], X[:n])
            assert found == pytest.approx(slope(np.polyval(weights, X[:n]), centre, Y[:n]), rel=1e-7)
    assert not compiled


def test_threads_with_different_numbers_get_their_own_answers():
    weights = np.random.default_rng(2).normal(size=(8, 3))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: fitted(weighted(row, row[0])), weights))
    assert found == pytest.approx([slope(np.polyval(row, X), row[0]) for row in weights], rel=1e-7)


def dependent_prior():
    return mml.Model(
        lambda t: stats.norm.logpdf(t["a"]) + stats.norm.logpdf(t["b"], t["a"], WIDTH),
        lambda t, y, x: stats.norm.logpdf(y, t["b"] * x, NOISE),
        params={"a": mml.real(), "b": mml.real()},
        support=mml.real(),
    )


def test_another_fixed_value_compiles_nothing_and_conditions_the_prior_anew():
    fitted(dependent_prior().fix(a=1.0))
    with compilations() as compiled:
        fit = mml.fit(dependent_prior().fix(a=-4.0), Y, X)
    b = slope(X, -4.0)
    cost = -stats.norm.logpdf(b, -4.0, WIDTH) - np.sum(
        -(((Y - b * X) / NOISE) ** 2) / 2 - np.log(NOISE * np.sqrt(2 * np.pi))
    )
    assert fit.params["b"] == pytest.approx(b, rel=1e-7)
    assert fit.length == pytest.approx(float(cost) + np.log(X @ X / NOISE**2 / 12) / 2 + 0.5, abs=1e-4)
    assert not compiled


def test_a_fixed_shape_reaches_the_fisher_information_of_a_scale_family():
    model = mml.Model(
        lambda t: stats.expon.logpdf(t["shape"]) + stats.expon.logpdf(t["scale"]),
        lambda t, y: stats.gamma.logpdf(y, t["shape"], scale=t["scale"]),
        params={"shape": mml.positive(), "scale": mml.positive()},
        support=mml.positive(),
    )
    with jax.enable_x64():
        for shape in (2.0, 5.0):
            matrix = mml.fisher_information(model.fix(shape=shape), {"scale": 2.0}, n=8)
            assert matrix.item() == pytest.approx(8 * shape / 4, rel=1e-6)


def test_a_catalogue_model_that_is_built_again_compiles_nothing_by_any_method():
    mml.fit(mml.models.lognormal(), Y)
    with compilations() as compiled:
        fit = mml.fit(mml.models.lognormal(), Y[:18], method="ml")
    assert list(fit.params.values()) == pytest.approx([np.log(Y[:18]).mean(), np.log(Y[:18]).std()])
    assert not compiled
