"""Segments under `models.autoregressive` with its default priors, which give way to conjugate ones."""

import numpy as np

import mmljax.models as models
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.series.stationary import Stationary
from mmljax.host.fitting import fit
from mmljax.host.results import Fit
from mmljax.searches.segments.given import Sufficient, for_series, least_squares, refuse_wide
from mmljax.searches.segments.kind import Description, Window, own_or_plain
from mmljax.searches.subsets.choice import is_usual
from mmljax.searches.subsets.linear import Linear, recorded_step


def is_autoregression(model: Model) -> bool:
    space = vars(model).get("params", {}).get("coefficients")
    return isinstance(space, Stationary) and is_usual(model, models.autoregressive(space.size))


class Autoregressive(Sufficient):
    """A segment's first `order` values have a level and a spread. The others are regressed on its past."""

    summed: Linear

    def __init__(self, model: Model, y: np.ndarray) -> None:
        self.model = model
        self.order = model.params["coefficients"].size
        refuse_wide(len(y), (self.order + 2) * (self.order + 3) // 2, f"{self.order} lags")
        rows = np.arange(len(y))[:, None]
        step = recorded_step(y)
        # The lags that wrap round belong to rows that no segment regresses.
        lags = y[rows - np.arange(1, self.order + 1)]
        self.level = Linear(y, step=step)
        try:
            regression = Linear(y, lags, step=step)
        except DataError:
            raise DataError(
                f"`y` is too short for {self.order} lags, or repeats so that they are collinear. Use fewer."
            ) from None
        super().__init__(for_series(regression), f"autoregressive({self.order})")
        self._openings = Window.of(self.level.statistics.T, 0)

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        opened = np.minimum(starts + self.order, stops)
        starts, stops = np.broadcast_arrays(starts, stops)
        opening = self.level.of_totals(np.moveaxis(self._openings.totals(starts, opened), 0, -1))
        return opening + super().lengths(window, opened, stops)

    def allowance(self, starts: np.ndarray, stop: int, later: int) -> np.ndarray:
        # The regression's likelihood does not bound a segment that is still opening.
        return np.where(starts + self.order > stop, np.inf, 0)

    def components(self, edges: np.ndarray) -> list[Fit]:
        return own_or_plain(lambda start, stop: fit(self.model, self.level.y[start:stop]), self.level, edges)

    def curve(self, start: int, stop: int) -> np.ndarray:
        return np.full(stop - start, self.level.y[start:stop].mean())

    def describe(self, start: int, stop: int) -> Description:
        estimates = least_squares(self.summed, min(start + self.order, stop - 1), stop)
        estimates.pop("intercept", None)
        return {"mean": self.level.y[start:stop].mean(), **estimates}
