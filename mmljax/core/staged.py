"""Fitters that are a few JAX functions, as a user's `Code` is. Each gives a `Coded`, and may hand over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.code import Code, Coded
from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fitter import STORED_COVARIANCE, Estimates, Fitted, Fitter, Options, Runner
from mmljax.core.linalg import select
from mmljax.core.nesting import flattened
from mmljax.core.optimise.objective import Problem
from mmljax.core.spaces import wrap
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.status import Status
from mmljax.core.typing import PyTree, UserFunction
from mmljax.core.uncertainty.posterior import SCORES
from mmljax.core.user_code import call, declares, scalar

# A function of the problem, the data, a key, the last stage's result, and the accuracy of a row or None.
Stage = Callable[[Problem, Data, Array, PyTree, Array | None], Coded]


def _on_lines(layout: Layout, theta: Theta) -> Theta:
    """This goes by parameter, since the whole layout's envelope would compile in a bound for each element."""
    return {name: space.envelope().unconstrain(theta[name]) for name, space in layout.spaces.items()}


def completed(problem: Problem, coded: Coded) -> Coded:
    """Check every field, and make it an array of its full shape."""
    layout = problem.layout
    code = problem.model.code
    assert code is not None
    nan = jnp.full((), np.nan)
    theta = layout.check(coded.params, "code")

    def by_parameter(given: Mapping[str, ArrayLike] | None, field: str) -> Theta:
        return layout.check(dict.fromkeys(theta, np.nan) | dict(flattened(given or {})), field)

    def in_nits(part: ArrayLike) -> Array:
        return scalar("code", part, "Each part of a length is one number.") if problem.has_length else nan

    stderr = by_parameter(coded.stderr, "stderr")
    spread = {
        name: stderr[name] * jnp.exp(-layout.spaces[name].envelope().log_det_jacobian(centre))
        for name, centre in _on_lines(layout, theta).items()
    }
    columns = code.packing.columns if code.packing else layout.size * (layout.size <= STORED_COVARIANCE)
    covariance = nan if coded.covariance is None or not columns else jnp.asarray(coded.covariance, float)
    return Coded(
        params=theta,
        assertion=in_nits(coded.assertion),
        detail=in_nits(coded.detail),
        stderr=stderr,
        covariance=jnp.broadcast_to(covariance, (layout.size * (columns > 0), columns)),
        mml87=in_nits(coded.mml87),
        region=jnp.asarray(coded.region, bool),
        status=jnp.asarray(coded.status, int),
        steps=jnp.asarray(coded.steps, int),
        spread=layout.check(spread | dict(flattened(coded.spread or {})), "spread"),
        error=scalar("code", coded.error, "The error of a length is one number."),
        retry=jnp.asarray(coded.retry, int),
        precision=by_parameter(coded.precision, "precision"),
        quantiles={
            name: jnp.broadcast_to(
                flattened(coded.quantiles or {}).get(name, nan), (len(SCORES), *theta[name].shape)
            )
            for name in code.quantiles
        },
    )


def estimates_of(problem: Problem, data: Data, coded: PyTree) -> Estimates:
    """One dataset's `Estimates`, from a `Coded` that has been `completed`."""
    model = problem.model
    layout = problem.layout
    assert model.code is not None
    packing = model.code.packing
    theta = dict(coded.params)
    values = layout.flatten(theta)
    length = coded.assertion + coded.detail
    is_coded = jnp.isfinite(values).all() & (jnp.isfinite(length) | (not problem.has_length))
    is_coded &= jnp.array([space.contains(theta[name]) for name, space in model.params.items()], bool).all()
    is_small = layout.size <= STORED_COVARIANCE
    log_likelihood = model.likelihood.total(theta, data)
    is_uncoded = ~is_coded & (coded.status == Status.OK.value)
    fields: dict[str, PyTree] = {
        "values": jnp.where(layout.angles(), wrap(values), values) if layout.angles().any() else values,
        "covariance": packing.unpack(coded.covariance) if packing and is_small else coded.covariance,
        "centre": layout.flatten(_on_lines(layout, theta)),
        "length": length,
        "log_likelihood": log_likelihood,
        "status": jnp.where(is_uncoded, Status.NOT_CODED.value, coded.status),
        "mass": jnp.ones(()),
        "undetermined": jnp.zeros(len(values), bool),
        "quantiles": coded.quantiles or None,
        "cost": -log_likelihood - problem.log_prior(theta),
    }
    fields |= {name: layout.flatten(getattr(coded, name)) for name in ("stderr", "spread", "precision")}
    fields |= {name: getattr(coded, name) for name in ("detail", "mml87", "error", "region", "steps")}
    return Estimates(**fields)


def _run_stage(problem: Problem, stage: Stage, is_only: bool, data: Data, *inputs: PyTree) -> PyTree:
    coded = completed(problem, stage(problem, data, *inputs))
    return estimates_of(problem, data, coded), None if is_only else coded


@dataclass(frozen=True, kw_only=True)
class StagedFitter(Fitter[Runner]):
    """A later stage is compiled only if a `Coded.retry` gives its index, and runs one dataset at a time."""

    stages: tuple[Stage, ...]  # Module-level functions, or frozen dataclasses that can be called.

    def inputs(self, runner: Runner, options: Options, rows: np.ndarray) -> tuple[PyTree, np.ndarray | None]:
        """For each dataset, the first stage's `last`, and every stage's `accuracy`."""
        return None, None

    def fit(self, runner: Runner, options: Options, rows: np.ndarray, start: None) -> Fitted:
        problem = options.problem
        first, *retries = self.stages
        last, accuracy = self.inputs(runner, options, rows)
        estimates, coded = runner.run(_run_stage, (problem, first, not retries), rows, last, accuracy)
        for number, stage in enumerate(retries, 1):
            again = np.flatnonzero(coded.retry == number)
            if len(again):
                inputs = tree_take((coded, accuracy), again)
                retried = runner.run(_run_stage, (problem, stage, False), rows[again], *inputs, lanes=1)
                tree_set((estimates, coded), again, retried)
        return Fitted.of(estimates)


def _code_of(problem: Problem) -> Code:
    assert isinstance(problem.model.code, Code)
    return problem.model.code


@dataclass(frozen=True)
class _UserStage:
    """A code's `estimate` if the number is 0, and otherwise one of its retries."""

    number: int

    def __call__(self, problem: Problem, data: Data, key: Array, last: PyTree, accuracy: PyTree) -> Coded:
        code = _code_of(problem)
        function = (code.estimate, *code.retries)[self.number]
        given = {"method": problem.method, "scales": problem.scales, "key": key, "accuracy": accuracy}
        coded = call("code", function, data.y, data.weights, x=data.x, last=last, **given)
        if not isinstance(coded, Coded):
            raise ModelError(f"A code's function must return an mml.Coded, not {type(coded).__name__}.")
        return coded


def _groundwork(
    problem: Problem, function: UserFunction, data: Data, key: Array, setting: PyTree, accuracy: Array | None
) -> PyTree:
    given = {"method": problem.method, "scales": problem.scales, "key": key, "accuracy": accuracy}
    return call("groundwork", function, data.y, data.weights, x=data.x, setting=setting, **given)


class CodeFitter(StagedFitter):
    @classmethod
    def of(cls, code: Code) -> "CodeFitter":
        stages = tuple(map(_UserStage, range(1 + len(code.retries))))
        reads_accuracy = declares(code.estimate, "accuracy")
        return cls(name=code.name, methods=code.methods, stages=stages, reads_accuracy=reads_accuracy)

    def inputs(self, runner: Runner, options: Options, rows: np.ndarray) -> tuple[PyTree, np.ndarray | None]:
        code = _code_of(options.problem)
        accuracy = None
        is_wanted = any(declares(function, "accuracy") for function in (code.estimate, *code.retries))
        if is_wanted and options.accuracy is not None:
            accuracy = np.broadcast_to(options.accuracy, (len(rows), *options.accuracy.shape))
        work = code.groundwork
        if work is None:
            return None, accuracy
        static = replace(options.problem, model=work.model, scales=None), work.function
        settings = np.full(len(rows), work.setting)
        return runner.run(_groundwork, static, rows, settings, accuracy, lanes=1), accuracy


def by_own_code(problem: Problem, data: Data, key: Array) -> Estimates:
    """The whole of a code as one JAX function, in which every retry is run whether it is needed or not."""
    code = _code_of(problem)
    work = code.groundwork
    last: PyTree = None
    if work is not None:
        shared = replace(problem, model=work.model).given(data)
        last = _groundwork(shared, work.function, data, key, work.setting, None)
    for number in range(1 + len(code.retries)):
        coded = completed(problem, _UserStage(number)(problem, data, key, last, None))
        last = select(last.retry == number, coded, last) if number else coded
    return estimates_of(problem, data, last)
