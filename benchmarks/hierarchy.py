"""One hierarchical fit, with its compilation, against NumPyro's NUTS on the same program."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import special

import mmljax as mml
from benchmarks.scale import isolated, timed

PEOPLE, ITEMS = 100, 20
GROUPS, REPEATS = 30, 10


def responses(x=None, y=None, centred=True):
    """The Rasch model."""
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    with numpyro.plate("people", PEOPLE):
        ability = numpyro.sample("ability", dist.Normal(0, spread if centred else 1))
    with numpyro.plate("items", ITEMS):
        difficulty = numpyro.sample("difficulty", dist.Normal(0, 2))
    logits = (1 if centred else spread) * ability[x["person"]] - difficulty[x["item"]]
    with numpyro.plate("rows", len(logits)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def response_data():
    random = np.random.default_rng(6)
    person, item = np.indices((PEOPLE, ITEMS)).reshape(2, -1)
    logits = random.normal(0, 1.2, PEOPLE)[person] - random.normal(0, 1, ITEMS)[item]
    return (random.random(len(logits)) < special.expit(logits)).astype(int), {"person": person, "item": item}


def counts(x=None, y=None):
    """A Poisson regression with an intercept for each group."""
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("groups", GROUPS):
        level = numpyro.sample("level", dist.Normal(mean, spread))
    with numpyro.plate("rows", len(x["dose"])):
        numpyro.sample("y", dist.Poisson(jax.numpy.exp(level[x["group"]] + slope * x["dose"])), obs=y)


def count_data():
    random = np.random.default_rng(7)
    group = np.repeat(np.arange(GROUPS), REPEATS)
    dose = random.normal(size=len(group))
    return random.poisson(np.exp(random.normal(1, 0.6, GROUPS)[group] + 0.3 * dose)), {
        "group": group,
        "dose": dose,
    }


CASES = {
    "item responses, 100 people and 20 items": (responses, response_data),
    "the same, not centred": (partial(responses, centred=False), response_data),
    "Poisson regression, 30 groups of 10": (counts, count_data),
}


def _ours(name):
    program, data = CASES[name]
    fit, seconds = timed(lambda: mml.fit(mml.Model.from_numpyro(program), *data()))
    yield from (seconds, fit.params)


def _nuts(name):
    """Four chains, each with the usual 1,000 steps of warm-up and 1,000 draws."""
    program, data = CASES[name]
    y, x = data()

    def run():
        chains = MCMC(
            NUTS(program),
            num_warmup=1000,
            num_samples=1000,
            num_chains=4,
            chain_method="sequential",
            progress_bar=False,
        )
        chains.run(jax.random.key(0), x, y)
        return jax.device_get(chains.get_samples())

    draws, seconds = timed(run)
    yield from (seconds, draws)


def hierarchy():
    for name in CASES:
        (seconds, params), (peer_seconds, draws) = (isolated(partial(run, name)) for run in (_ours, _nuts))
        for label, values in draws.items():
            assert np.all(np.abs(params[label] - values.mean(0)) < values.std(0)), "the answers differ"
        ratio = peer_seconds / seconds
        yield (
            f"{name}, with compilation",
            f"{seconds:.1f} s",
            f"NUTS: {peer_seconds:.1f} s",
            f"{ratio:.3g}",
            "≥ 1",
            ratio >= 1,
        )


BENCHMARKS = [hierarchy]
