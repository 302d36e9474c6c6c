"""The interface between the pipeline of a fit and each way of fitting.

A fitter runs on the host, in NumPy, and has its kernels compiled by the `Runner` that it is handed. So it can
live in any layer. A model names its fitter by passing it as `code`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mmljax.core.code import CodeInfo
from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.prior.scales import counts_padding, unmet
from mmljax.core.recorded import Recorded
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import Findings
from mmljax.core.typing import PyTree

# A model with its own code may have a parameter for each row. Past this many, a fit stores their covariance
# only if the code packs it.
STORED_COVARIANCE = 64

FindStart = Callable[[Problem, Data, Array, Theta], Array]


class Estimates(NamedTuple):
    """The numbers of a batch of fits, with datasets on the first axis. A failed fit has its last point's."""

    values: np.ndarray  # The flattened parameters.
    stderr: np.ndarray
    covariance: np.ndarray  # In the coordinates of `fisher_information`.
    centre: np.ndarray  # With `spread`, each value's normal approximation, on the line of its envelope.
    spread: np.ndarray
    length: np.ndarray  # Like `detail`, without the cost of the `accuracy`. NaN if there is none.
    detail: np.ndarray
    mml87: np.ndarray
    log_likelihood: np.ndarray
    error: np.ndarray  # The Monte Carlo standard error of the length.
    status: np.ndarray
    region: np.ndarray  # Whether the length is the region code's.
    steps: np.ndarray
    mass: np.ndarray  # The total probability that the likelihood was found to have.
    undetermined: np.ndarray  # Which values lie along a direction in which `F` is singular.
    scales: PyTree = None  # What the prior took from each dataset.
    precision: np.ndarray | None = None  # The widths that such a code states. Others follow from `stderr`.
    quantiles: PyTree = None  # By name, those that a model's own code gives.
    cost: PyTree = None  # `-log h - log f` at the estimate, against which the length is checked.
    pieces: PyTree = None  # As objects, the charts of a dense region's pieces, for sampling its posterior.
    rivals: PyTree = None  # As objects, each fit's other minima, if any are nearly as short.
    by_cells: PyTree = None  # Whether the likelihood was that of `Cells.model`, and not the density.
    sampled: PyTree = None  # As objects, the posterior's `Quantiles`, for a fit whose support moves.


class Runner(Protocol):
    """The datasets of a chunk, on which kernels can be run. The host's `Engine` is one."""

    def run(
        self, kernel: Callable[..., PyTree], static: PyTree, rows: np.ndarray, *arguments: PyTree, **how: Any
    ) -> PyTree: ...

    def prepare(
        self, kernel: Callable[..., PyTree], static: PyTree, rows: np.ndarray, *arguments: PyTree, **how: Any
    ) -> PyTree: ...

    @property
    def is_single(self) -> bool:
        """Whether its programs are for one dataset at a time."""

    @property
    def is_large(self) -> bool:
        """Whether the job is large enough to repay optimising its programs."""

    @property
    def is_on_card(self) -> bool: ...

    def dataset(self, row: int) -> Data: ...

    def on_dataset(self, data: Data) -> "Runner":
        """A runner for one other dataset."""


RunnerT = TypeVar("RunnerT", bound=Runner, contravariant=True)


class Options(NamedTuple):
    """What the user asked of every fit. `accuracy` has the shape of a row."""

    problem: Problem
    init: dict[str, np.ndarray]
    optimizer: optax.GradientTransformation | None = None
    max_steps: int | None = None
    seed: int = 0
    accuracy: np.ndarray | None = None

    def with_model(self, model: Model) -> "Options":
        return self._replace(problem=replace(self.problem, model=model))

    def with_scales(self, scales: PyTree) -> "Options":
        """`scales` has an entry for each dataset of the chunk."""
        return self._replace(problem=replace(self.problem, scales=scales))


class Prepared(NamedTuple):
    """Each dataset's scales, whether they meet the requirements, and its start if the fitter has one."""

    scales: PyTree
    is_suitable: np.ndarray
    start: PyTree = None


class Fitted(NamedTuple):
    """Estimates whose status is not decided yet, and the findings that will decide it."""

    estimates: Estimates
    findings: Findings

    @classmethod
    def of(cls, estimates: Estimates) -> "Fitted":
        """Estimates of which nothing is known but how their search ended, which is their `status`."""
        return cls(estimates, Findings.blank(len(estimates.status))._replace(ending=estimates.status.copy()))

    def decided(self) -> Estimates:
        return self.estimates._replace(status=self.findings.status)


def _prepare(problem: Problem, find_start: FindStart | None, data: Data, key: Array, init: Theta) -> PyTree:
    model = problem.model
    is_unmet = jnp.zeros((), bool)
    is_padding_counted = jnp.zeros((), bool)
    if model.scales is not None:
        is_unmet = unmet(model.requires, problem.scales).any()
        # The catalogue's scales are known to respect their weights, and are dear to trace twice more.
        is_catalogue = isinstance(model.scales, Recorded) and model.scales.is_pure
        if model.unrounded.takes_padding and not is_catalogue:
            is_padding_counted = counts_padding(model.scales, data)
    return problem.scales, is_unmet, is_padding_counted, find_start and find_start(problem, data, key, init)


def refuse_counted_padding(is_counted: np.ndarray) -> None:
    if is_counted.any():
        raise ModelError(
            "`scales` ignores its `weights`. Datasets are padded with rows of weight zero, which must not "
            "count. Use weighted summaries, such as jnp.average(y, weights=weights)."
        )


@dataclass(frozen=True, kw_only=True)
class Fitter(CodeInfo, ABC, Generic[RunnerT]):
    """A way to estimate a model's parameters and measure its message."""

    find_start: FindStart | None = None  # A kernel for a point of `problem.layout`, run with the scales.
    takes_options: bool = False  # Whether it takes a user's `init`, `optimizer` and `max_steps`.
    may_state_rows: bool = True  # Whether its message may state something of each value of the data.
    fits_cells: bool = False  # Whether it can fit rounded data again, by the probabilities of their cells.
    needs_widening: bool = False  # Whether the standard errors of such a fit are still those of exact values.
    reads_accuracy: bool = False  # Whether it allows for the data's accuracy by itself, however coarse.

    def prepare(self, runner: RunnerT, options: Options, rows: np.ndarray) -> Prepared:
        """Find the scales of the datasets `rows`, test them against the requirements, and find starts."""
        problem = options.problem
        if self.find_start is None:
            if problem.model.scales is None:
                return Prepared(None, np.ones(len(rows), bool))
            # The scales are the same for every method, so all methods share their program.
            problem = replace(problem, method="mml")
        init = {name: np.broadcast_to(part, (len(rows), *part.shape)) for name, part in options.init.items()}
        static = (problem, self.find_start)
        scales, is_unmet, is_counted, start = runner.run(_prepare, static, rows, init, any_method=True)
        refuse_counted_padding(is_counted)
        return Prepared(scales, ~is_unmet, start)

    @abstractmethod
    def fit(self, runner: RunnerT, options: Options, rows: np.ndarray, start: PyTree) -> Fitted:
        """Fit the datasets `rows`, which are suitable. `options.problem.scales` are the whole chunk's."""

    def inferred_grid(self, scales: PyTree) -> np.ndarray | None:
        """For each dataset, the widths of a grid that the user did not mention and a fit could exploit."""
        return None

    def on_grid(self, model: Model) -> Model:
        """The model whose likelihood is by the cells of `inferred_grid`."""
        return model
