"""Studies whose data are censored."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import mmljax as mml

RATE = mml.Model.from_distributions({"rate": dist.Gamma(2, 3)}, lambda t: dist.Exponential(t["rate"]))
DESIGN = {"truth": {"rate": 0.5}, "n": 8, "replicates": 40}


def dropping_out(key, y):
    limits = jax.random.uniform(key, y.shape, maxval=20)
    return mml.between(jnp.minimum(y, limits), jnp.where(y < limits, y, jnp.inf))


def by_hand(ends):
    return {"rate": (2 + jnp.isfinite(ends[:, 1]).sum()) / (3 + ends[:, 0].sum())}


@pytest.mark.slow
def test_each_replicate_gets_what_fit_gives_it_and_a_store_knows_its_censor(tmp_path):
    design = DESIGN | {"methods": {"mml": "mml", "hand": by_hand}, "path": tmp_path}
    study = mml.simulate(RATE, censor=dropping_out, **design)
    rows = study.to_frame().set_index(["method", "replicate"])
    np.testing.assert_allclose(rows["rate"]["mml"], rows["rate"]["hand"], rtol=1e-5)
    ys = [study.dataset(replicate)[0] for replicate in range(10)]
    assert {np.isinf(y.high).any() for y in ys} == {False, True}
    np.testing.assert_allclose(rows["length"]["mml"][:10], [mml.fit(RATE, y).length for y in ys])
    with pytest.raises(ValueError, match="a different study"):
        mml.simulate(RATE, censor=lambda key, y: mml.between(jnp.floor(y), jnp.ceil(y)), **design)


@pytest.mark.slow
def test_candidates_with_covariates_are_chosen_on_censored_data():
    line = mml.Model.from_distributions({"b": dist.Normal(0, 3)}, lambda t, x: dist.Normal(t["b"] * x))
    study = mml.simulate(
        line,
        truth={"b": 2.0},
        x=np.linspace(-1, 1, 30),
        censor=lambda key, y, x: mml.between(jnp.where(y > x, y, -jnp.inf), jnp.maximum(y, x)),
        candidates={"flat": line.fix(b=0), "line": line},
        methods=("mml", "bic"),
        replicates=20,
    )
    rows = study.to_frame()
    assert (rows["choice"] == "line").all() and rows["b"].mean() == pytest.approx(2, abs=0.25)


def test_a_censor_must_return_intervals():
    with pytest.raises(mml.ModelError, match=r"must return mml\.between"):
        mml.simulate(RATE, censor=lambda key, y: y, **DESIGN)
