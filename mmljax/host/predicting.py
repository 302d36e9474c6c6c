"""What a result says of values and of functions of its parameters, for one fit or for many."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.settings import cached_property
from mmljax.host import forecasting, prediction
from mmljax.host.derivation import Derivation, holding
from mmljax.host.effects import FittedEffects
from mmljax.host.estimated import Estimated, Flag, Number, Text, Whole
from mmljax.host.names import stacked_frames, under_keys
from mmljax.host.predictive.predictor import Predictor
from mmljax.host.predictive.residuals import residuals
from mmljax.host.separately import fit_by_fit
from mmljax.host.sources import Sources
from mmljax.host.uncertainty.approximations import Approximations


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predicting(Estimated[Number, Whole, Flag, Text]):
    """The methods that `Fit` and `Fits` share."""

    @property
    def _effects(self) -> FittedEffects:
        assert self.sources is not None
        by_cells = np.broadcast_to(self.estimates.by_cells, len(self._visible))
        return FittedEffects(self.bound, self.schema, self._values, self._visible, by_cells, self.sources)

    def _effect_frames(self) -> dict[str, dict[int, pd.DataFrame]]:
        """For each random effect, the frames of the fits that succeeded, by position."""
        return self._effects.frames() if self.bound.groupings else {}

    @property
    def effects(self) -> dict[str, pd.DataFrame]:
        """For each random effect, a frame of each group's conditional `estimate` and `stderr`.

        Those of a vector are `estimate[0]` and so on. A batch has its datasets on a first level of the index.
        """
        keys = self._keys

        def joined(each: dict[int, pd.DataFrame]) -> pd.DataFrame:
            if keys is None or not each:
                return each.get(0, pd.DataFrame(columns=["estimate", "stderr"]))
            return stacked_frames(list(each.values()), keys[list(each)])

        return {name: joined(each) for name, each in self._effect_frames().items()}

    @fit_by_fit
    def predict(self, x: object = None, *, seed: int = 0) -> np.ndarray:
        """The mean of `y` at the estimate, for each row of `x`. It is NaN where there is no mean.

        Without `x`, a model that has covariates gives the means of the rows that were fitted. An angle's mean
        is its circular one. `seed` is for a mean that only Monte Carlo can reach.

        A Gaussian process predicts from all the observed values, and a sequence from those before each one.
        """
        if self._visible.any() and prediction.is_of_labels(self.bound, self.schema):
            message = "The predictions are NaN: labels have no mean, so use `probabilities`."
            warnings.warn(message, RuntimeWarning, 3)
        return self._means(x, seed)

    def _means(self, x: object, seed: int) -> np.ndarray:
        if self._reads_observed:
            given = self.schema.new_covariates(x)
            means = forecasting.means(*self._observed, given, seed)
            return self._masked(prediction.without_labels(self.bound, self.schema, means))
        if x is None and self.schema.x is not None:
            return self._fitted_values(seed)
        if self.bound.groupings:
            return self._masked(self._effects.predict(x, seed))
        n = None
        if x is None and not self.bound.independent:
            sizes = np.unique(np.ravel(self.observations)[self._visible])
            if len(sizes) != 1:
                raise DataError("The datasets have no one length to predict. Use fits[i].predict().")
            n = int(sizes[0])
        return self._masked(prediction.predict(self.bound, self._values, x, self.schema, n, seed))

    @cached_property
    def _reads_observed(self) -> bool:
        if self.bound.independent or self.sources is None:
            return False
        return forecasting.reads_observed(self.bound, self.sources.dataset(int(np.argmax(self._visible))))

    @property
    def _observed(self) -> tuple[Model, np.ndarray, Sources | None, np.ndarray]:
        return self.bound, self._values, self.sources, self._visible

    def forecast(self, steps: int, x: object = None, *, level: float = 0.95, seed: int = 0) -> pd.DataFrame:
        """For a sequence, a frame of each next value's `mean`, and the `low` and `high` of its interval.

        The mean is at the estimate, and the interval allows for the parameters' uncertainty. `x` has a row
        for each step. `seed` is for the paths that are simulated, unless the model is linear and normal.
        """
        known = self.schema, self._approximations, self._predictor.angles
        frame = forecasting.forecast(*self._observed, *known, steps, x, level, seed)
        return frame if self._keys is None else under_keys(frame, self._keys, steps)

    @property
    def states(self) -> np.ndarray:
        """For `hidden_markov`: the probability of each state at each row, given the whole sequence."""
        return self._masked(forecasting.states(*self._observed))

    def _fitted_values(self, seed: int) -> np.ndarray:
        sources = self.sources
        assert sources is not None
        positions = np.flatnonzero(self._visible)
        if not len(positions):
            raise DataError("No fit succeeded, so there are no fitted values.")
        share_x = all(source.unchecked(0, 1).shared_x for source in sources.parts)
        xs = [sources.covariates(position) for position in positions[: 1 if share_x else None]]
        if len(xs) == 1:
            return self._means(xs[0], seed)
        if len({len(jax.tree.leaves(x)[0]) for x in xs}) > 1:
            raise DataError("The datasets differ in length. Pass `x`, or use fits[i].predict().")
        means = [
            self[position].predict(x, seed=seed)  # type: ignore[index]
            if self.bound.groupings
            else prediction.predict(self.bound, self._values[[position]], x, self.schema, None, seed)[0]
            for position, x in zip(positions, xs, strict=True)
        ]
        fitted = np.full((len(self._visible), *means[0].shape), np.nan)
        fitted[positions] = means
        return fitted

    @fit_by_fit
    def log_prob(self, y: object, x: object = None) -> np.ndarray:
        """The log-density of each observation at the estimate, or of the whole of dependent data."""
        y, x = self.schema.split(y, x)
        if x is None and self.schema.x is not None:
            raise DataError("The model was fitted with covariates. Pass `x`, with a row for each row of `y`.")
        if self.bound.groupings:
            return self._masked(self._effects.log_prob(y, x))
        return self._masked(prediction.log_prob(self.bound, self._values, y, x, self.schema))

    @property
    def _keys(self) -> pd.Index | None:
        """What frames call the datasets of a batch."""
        return None

    @cached_property
    def _approximations(self) -> Approximations:
        return Approximations(self.uncertainty)

    @property
    def _predictor(self) -> Predictor:
        assert self.sources is not None
        return Predictor(self.bound, self.schema, self.sources, self._approximations, self._effects)

    @fit_by_fit
    def predict_interval(
        self, x: object = None, *, level: float = 0.95, of: Literal["observation", "mean"] = "observation"
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)` for a new value at each row of `x`, allowing for the parameters' uncertainty.

        Each end has the shape of `predict(x)`. For a linear model they are Student's. An angle's interval
        runs anticlockwise from `low` to `high`.

        Args:
            x: As for `predict`.
            level: The probability that the interval is to hold.
            of: "observation", or "mean" for the mean of such values. With random effects that is the mean
                of the row's own group, whether the fit has seen that group or not.
        """

        @cache
        def means() -> np.ndarray:
            with warnings.catch_warnings(action="ignore"):
                return self.predict(x)

        ends = self._predictor.interval(x, level, of, means)
        if of == "mean":
            ends = holding(ends, means().reshape(ends.shape[:-1]), self._predictor.angles)
        return self._masked(ends[..., 0]), self._masked(ends[..., 1])

    @fit_by_fit
    def probabilities(self, x: object = None) -> pd.DataFrame:
        """For a finite support, the probability of each outcome at the estimate, in a column under its label.

        There is a row for each row of `x`, as for `predict`. A batch has its datasets on a first level of the
        index. A table or a vector has its columns on a first level of the columns.
        """
        return self._predictor.probabilities(x, self._keys)

    def derive(self, function: Callable[[Any], Any]) -> Derivation:
        """The `estimate`, `stderr` and `interval(level)` of a JAX function of the parameters.

        Args:
            function: From `theta`, a dict like `params`, to a scalar, an array or a dict of them.

        Examples:
            >>> import mmljax as mml
            >>> fit = mml.fit(mml.models.normal(), [4.1, 5.3, 4.8, 6.0])
            >>> variance = fit.derive(lambda theta: theta["sd"] ** 2)
            >>> print(f"{variance.estimate:.2f}")
            0.64
        """
        return Derivation.of(function, self._approximations, is_single=self._is_single)

    def residuals(self, *, seed: int = 0) -> np.ndarray:
        """The quantile residual of each value of `y`: standard normal, if the model is right.

        It is the normal score of the value's place in its fitted distribution. A discrete, rounded or
        censored value has a range of places, and `seed` is for the draw from that range. A sequence's are
        one step ahead. A missing value and a row of weight zero have NaN.
        """
        return self._masked(residuals(self._values, self.sources, self._visible, self.schema.accuracy, seed))

    def scores(self, y: object) -> np.ndarray:
        """For `models.factor`: the mean of the factors given each row of `y`, of the shape `(rows, k)`."""
        if not hasattr(self.bound, "scores"):
            raise ModelError("This model has no factors to score. Only a fit of models.factor has `scores`.")
        return self.bound.scores(self.params, self.schema.new_data(y).y)
