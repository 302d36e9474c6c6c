"""A card's way of working, with a CPU in the card's place."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import mmljax as mml
from mmljax.core import programs
from mmljax.host.runtime import devices, engine, shapes
from mmljax.host.runtime.shelf import Shelf
from mmljax.host.uncertainty import assessor
from tests import zoo

GIGABYTE = 2**30


def with_cards(monkeypatch, *cards):
    for module in (devices, shapes):
        monkeypatch.setattr(module, "cards", lambda: list(cards))


def card_of(stats):
    return SimpleNamespace(platform="gpu", memory_stats=lambda: stats)


@pytest.fixture
def card(monkeypatch):
    """Every batch then runs as on a card, 32 datasets at a time. It lists the calls that were made."""
    with_cards(monkeypatch, jax.devices("cpu")[0])
    monkeypatch.setattr(shapes, "CARD_JOB", 0)
    monkeypatch.setattr(shapes, "LARGE_BATCH", 1)
    monkeypatch.setattr(shapes, "CARD_LANES", 32)
    calls = []
    call = programs.compiled.__call__

    def spy(program, *arguments):
        if program.function is engine._over_datasets:
            kernel, _, _, lanes = program.static
            needed = program.working_bytes(*arguments)
            calls.append(
                SimpleNamespace(kernel=kernel.__name__, lanes=lanes, items=arguments[3], bytes=needed)
            )
        return call(program, *arguments)

    monkeypatch.setattr(programs.compiled, "__call__", spy)
    return calls


def rates():
    return mml.Model.from_distributions({"rate": dist.Exponential(0.1)}, lambda t: dist.Poisson(t["rate"]))


COUNTS = np.random.default_rng(0).poisson(5, (50, 12))
# The formula's minimum, in closed form.
RATES = (COUNTS.sum(1) + 0.5) / (12 + 0.1)


def test_a_cards_chunks_fit_its_memory_and_the_users_limit(monkeypatch):
    def shape(stats, count=10**6, chunk_size=None):
        with_cards(monkeypatch, card_of(stats))
        return shapes.shape_for(count, 1000, 48_000, 5, chunk_size)

    small = {"bytes_limit": GIGABYTE // 4}
    assert shape(small).capacity * 48_000 * devices.thread_count() <= GIGABYTE / 16
    assert shape({"bytes_limit": GIGABYTE // 2}).capacity == 2 * shape(small).capacity
    assert shape(small, chunk_size=10**6) == shape(small)
    assert shape({"bytes_limit": 80 * GIGABYTE}, chunk_size=100).capacity <= 100
    assert shape(None).for_card and shape({}).for_card


def test_batches_of_any_size_share_a_cards_shape_and_small_ones_stay_on_the_cpu(monkeypatch):
    with_cards(monkeypatch, card_of({"bytes_limit": 80 * GIGABYTE}))
    few, *many = (shapes.shape_for(count, 1000, 48_000, 5, None) for count in (100, 10_000, 33_333, 10**7))
    assert not few.for_card and not shapes.shape_for(1, 10**6, 10**7, 5, None).for_card
    assert len(set(many)) == 1 and many[0].for_card
    assert -10_000 % many[0].capacity < 2_500


def test_matrices_stay_on_the_card_between_stages(card):
    fits = mml.fit_many(rates(), COUNTS)
    assert fits.params["rate"] == pytest.approx(RATES, rel=1e-6)
    charts = [call.items[2][0] for call in card if call.kernel in {"descend", "screen"}]
    assert charts and all(isinstance(chart.basis, jax.Array) for chart in charts)


def test_a_program_that_needs_too_much_memory_is_narrowed(card, monkeypatch):
    mml.fit_many(rates(), COUNTS)
    room = max(call.bytes for call in card) / 3
    memory = room * devices.PROGRAMS_AT_ONCE / engine.PROGRAM_SHARE
    monkeypatch.setattr(engine, "memory_of", lambda card: memory)
    card.clear()
    assert mml.fit_many(rates(), COUNTS).params["rate"] == pytest.approx(RATES, rel=1e-6)
    assert max(call.bytes for call in card) <= room


def test_running_out_of_memory_halves_the_datasets(card, monkeypatch):
    call = programs.compiled.__call__

    def crowded(program, *arguments):
        if program.function is engine._over_datasets and len(arguments[0].y) > most:
            raise jax.errors.JaxRuntimeError(
                "INTERNAL: gpusolverDnDsyevjBatched_bufferSize(handle, batch) failed: cuSolver invalid value"
                if len(arguments[0].y) > 16
                else "RESOURCE_EXHAUSTED: Out of memory while trying to allocate"
            )
        return call(program, *arguments)

    monkeypatch.setattr(programs.compiled, "__call__", crowded)
    most = 8
    assert mml.fit_many(rates(), COUNTS).params["rate"] == pytest.approx(RATES, rel=1e-6)
    assert {call.lanes for call in card} == {8}
    most = 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        mml.fit_many(rates(), COUNTS)


@pytest.mark.slow
def test_a_card_samples_all_of_a_chunks_posteriors_at_once(card, monkeypatch):
    monkeypatch.setattr(assessor, "SAMPLING_TASK", 2)
    model = mml.Model.from_distributions(
        {"a": dist.Normal(0, 1), "b": dist.Normal(0, 1)}, lambda t: dist.Normal(t["a"] + t["b"], 1)
    )
    fits = mml.fit_many(model, np.random.default_rng(0).normal(size=(8, 12)))
    assert (fits.code == "region").all()
    # Given the sum's variance of 1 / (12 + 1/2), each has a quarter of that and of the difference's 2.
    assert fits.stderr["a"] == pytest.approx(np.sqrt((1 / 12.5 + 2) / 4), rel=0.1)
    assert sum(call.kernel in {"by_chains", "by_importance"} for call in card) <= 2


def test_a_study_on_a_card_repeats_exactly_whatever_its_chunks(card):
    first, second = (
        mml.simulate(rates(), truth={"rate": 3}, n=12, replicates=70, chunk_size=size).to_frame()
        for size in (None, 9)
    )
    assert first.equals(second)


@pytest.mark.parametrize("room", [10**6, 200, 0])
def test_a_shelf_gives_back_what_was_put_on_it(room):
    shelf = Shelf(jax.devices("cpu")[0], room)
    blocks = np.random.default_rng(0).integers(100, size=(3, 4, 2, 2)).astype(np.float32)
    tickets = np.concatenate([shelf.put(jnp.asarray(block)) for block in blocks])
    order = np.array([[11, 0], [5, 5], [2, 7]])
    expected = blocks.reshape(12, 2, 2)[order]
    assert np.array_equal(shelf.on_host(tickets[order]), expected)
    assert np.array_equal(shelf.on_device(tickets[order], 8)[:3], expected)


def test_xla_knows_the_options_for_a_card():
    assert jax.jit(jnp.negative).lower(1.0).compile(programs.CARD_OPTIONS)(1.0) == -1


def test_float32_products_keep_all_their_digits():
    model = mml.Model.from_distributions(
        {"b": dist.Normal(0, 1).expand([2])}, lambda t, x: dist.Normal(x @ t["b"], 1)
    )
    y, x = np.ones(5, np.float32), np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    for function in (
        lambda b: mml.message_length(model, {"b": b}, y, x),
        lambda b: mml.solve(model, y * b[0], x).mml87,
    ):
        lines = jax.jit(jax.grad(function)).lower(jnp.ones(2)).as_text().splitlines()
        products = [line for line in lines if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


TWO_DEVICES = """
import jax, numpy as np, numpyro.distributions as dist, mmljax as mml
from mmljax.core import programs

used, compilations = set(), []
call = programs.compiled.__call__

def spy(program, *arguments):
    result = call(program, *arguments)
    leaves = jax.tree.leaves(result)
    used.update(*(leaf.devices() for leaf in leaves if not isinstance(leaf, jax.core.Tracer)))
    return result

programs.compiled.__call__ = spy
compile_ = programs.compiled._compile
programs.compiled._compile = lambda *arguments: compilations.append(1) or compile_(*arguments)
model = mml.Model.from_distributions({"rate": dist.Exponential(0.1)}, lambda t: dist.Poisson(t["rate"]))
ys = np.random.default_rng(0).poisson(5, (50, 12))
results = []
for device in reversed(jax.devices()):
    used.clear(), compilations.clear()
    with jax.default_device(device):
        fits = mml.fit_many(model, ys)
        length = mml.message_length(model, {"rate": 2.0}, ys[0])
        results.append([fits.length, fits.interval()["rate"][0], length])
        assert jax.config.jax_default_device == device
    assert used == {device}, used
assert not compilations
assert all(map(np.array_equal, *results))
"""


@pytest.mark.slow
def test_the_default_device_is_honoured_and_a_second_device_compiles_nothing():
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
    settings = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "MMLJAX_CACHE": "off"}
    done = subprocess.run([sys.executable, "-c", TWO_DEVICES], env=os.environ | settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


@pytest.mark.slow
def test_doubtful_datasets_run_wide_on_a_card_and_get_the_same_fits(card):
    ys = np.zeros((32, 3))
    ys[2:] = np.random.default_rng(0).integers(1, 20, (30, 3))
    model = zoo.binomial(a=0.1)
    singly = [mml.fit(model, y) for y in ys]
    assert singly[0].code == "region"
    card.clear()
    fits = mml.fit_many(model, ys)
    assert {call.lanes for call in card if call.kernel in {"random_starts", "_grow", "_measure"}} == {32}
    assert fits.length == pytest.approx([fit.length for fit in singly], abs=1e-6)
    assert fits.params["p"] == pytest.approx([fit.params["p"] for fit in singly], rel=1e-4)
    assert fits.interval()["p"][1][0] == pytest.approx(singly[0].interval()["p"][1], rel=1e-3)
