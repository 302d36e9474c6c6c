"""The estimators of `mmljax.sklearn`. Only that module imports them."""

import math
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.base import BaseEstimator, DensityMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.host.data.accuracy import plain_accuracy
from mmljax.host.data.conversion import to_pandas
from mmljax.host.data.schema import Inputs, Schema
from mmljax.host.fitting import whole_number
from mmljax.models.location_scale import COLLINEAR, multivariate_normal
from mmljax.models.whitening import EPSILON
from mmljax.searches.clusters.clustering import Clustering, cluster
from mmljax.searches.terms.products import ROUNDINGS
from mmljax.searches.terms.regressions import FamilyLike
from mmljax.searches.terms.result import Terms
from mmljax.searches.terms.selection import select_terms

Seed = int | np.random.RandomState | None
Rows: TypeAlias = np.ndarray | pd.DataFrame
# Beyond this, or below its reciprocal, a variance is at the edge of what float64 holds.
LARGEST_SPREAD = 1e150


def _seed_of(random_state: Seed) -> int:
    """An integer is the seed itself, so that an estimator repeats the function that it wraps."""
    random = check_random_state(random_state)
    return int(random_state if isinstance(random_state, Integral) else random.randint(2**31 - 1))


def _varies(values: np.ndarray) -> np.ndarray:
    """Whether each column differs from a constant by more than rounding error."""
    return np.ptp(values, axis=0) > ROUNDINGS * EPSILON * np.abs(values).max(0)


class Estimator(BaseEstimator):
    """An estimator that reads the frames of any library, and keeps the names of their columns."""

    def _validated(self, X: object, **options: object) -> np.ndarray:
        return validate_data(self, to_pandas(X, "`X`"), **options)

    def _table(self, X: object) -> np.ndarray:
        return self._validated(X, dtype=np.float64, reset=False)

    def _named(self, table: np.ndarray, columns: np.ndarray | slice = slice(None)) -> Rows:
        """Some columns of a validated `X`, under the names that they came with."""
        if not hasattr(self, "feature_names_in_"):
            return table[:, columns]
        return pd.DataFrame(table[:, columns], columns=self.feature_names_in_[columns])


class MMLRegressor(RegressorMixin, Estimator):
    """Regression on the products of columns that give the shortest message, by `select_terms`.

    Args:
        degree: The most columns in a product, from 1 to 4. With 2 the terms are linear, square and product.
        family, keep, hierarchy: As for `select_terms`. The family must be one of numbers.
        random_state: For the search's restarts. An integer is the `seed` of `select_terms`.

    Attributes:
        terms_: For each chosen term, the positions of the columns that it multiplies: `(3,)` or `(3, 7)`.
        term_names_: The same in words, such as `"dose*age"`.
        coef_: A coefficient for each of `terms_`, not for each column.
        intercept_: The intercept, which is always in.
        sd_: The standard deviation of the noise, or None if the family is not the normal.
        length_: The message length in nits. It is NaN if `y` is constant.
        selection_: The result of `select_terms`, with standard errors. It is None if `y` is constant.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if `X` was a frame whose names are strings.

    Examples:
        >>> import numpy as np
        >>> from mmljax.sklearn import MMLRegressor
        >>> random = np.random.default_rng(0)
        >>> X = random.normal(size=(100, 5))
        >>> MMLRegressor().fit(X, X[:, 0] - X[:, 1] * X[:, 3] + random.normal(size=100) / 2).terms_
        [(0,), (1, 3)]
    """

    selection_: Terms | None

    def __init__(
        self,
        degree: int = 2,
        *,
        family: FamilyLike = "normal",
        keep: object = (),
        hierarchy: bool = False,
        random_state: Seed = 0,
    ) -> None:
        self.degree = degree
        self.family = family
        self.keep = keep
        self.hierarchy = hierarchy
        self.random_state = random_state

    def fit(self, X: object, y: object, sample_weight: object = None) -> Self:
        """Choose the terms and estimate their coefficients. The weights are frequencies."""
        if self.family in ("ordinal", "multinomial"):
            raise ValueError(f"The {self.family} family is one of labels. Use `select_terms` itself.")
        y = to_pandas(y, "`y`")
        table, values = self._validated(X, y=y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        values = values.astype(np.float64)
        seed = _seed_of(self.random_state)
        weights = Schema().read_checked(Inputs.of(values, None, sample_weight)).weights
        counted = values[weights > 0]
        if _varies(counted):
            options = {name: getattr(self, name) for name in ("degree", "family", "keep", "hierarchy")}
            selection = select_terms(values, self._named(table), weights=weights, seed=seed, **options)
            self.selection_ = selection
            self.terms_ = selection.terms
            self.term_names_ = selection.names
            self.coef_ = selection.coefficients
            self.intercept_ = float(selection.intercept)
            self.sd_ = selection.sd
            self.length_ = selection.length
        else:
            warnings.warn("`y` is constant, so it is predicted as that, and `length_` is NaN.", stacklevel=2)
            self.selection_ = None
            self.terms_ = []
            self.term_names_ = []
            self.coef_ = np.zeros(0)
            self.intercept_ = float(counted[0])
            self.sd_ = 0.0
            self.length_ = math.nan
        return self

    def predict(self, X: object) -> np.ndarray:
        """The mean of `y` for each row."""
        check_is_fitted(self, "terms_")
        table = self._table(X)
        if self.selection_ is None:
            return np.full(len(table), self.intercept_)
        return np.array(self.selection_.predict(self._named(table)))


def _standardised(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns in units of their spreads about their means; the means; and the spreads."""
    # Measured from one of its own values, a column far from zero is centred without rounding its mean.
    offsets = table - table[0]
    # In units of its range, its squares cannot overflow.
    ranges = np.where(_varies(table), np.ptp(table, axis=0), 0)
    spreads = ranges * (offsets / np.where(ranges > 0, ranges, np.inf)).std(0)
    standard = (offsets - offsets.mean(0)) / np.where(spreads > 0, spreads, np.inf)
    return standard, table[0] + offsets.mean(0), spreads


def _free_columns(table: np.ndarray) -> np.ndarray:
    """Which columns vary, and are not linear functions of the columns before them."""
    varying = np.flatnonzero(_varies(table))
    n, d = table.shape
    if not len(varying):
        raise DataError("Every column of `X` is constant, so there is nothing to cluster.")
    standard, _, spreads = _standardised(table)
    if np.abs(np.log(spreads[varying])).max() > math.log(LARGEST_SPREAD):
        raise DataError("The variances of `X` are too large or too small for float64. Rescale its columns.")
    correlation = standard.T @ standard / n
    free = np.zeros(d, bool)
    for column in varying:
        free[column] = True
        free[column] = np.linalg.eigvalsh(correlation[np.ix_(free, free)])[0] > COLLINEAR
    # Any n rows are collinear in more than n - 1 columns, which says nothing about the columns.
    if n - 1 <= free.sum() < len(varying):
        raise DataError(
            f"There are too few rows (n_samples={n}): a covariance of {len(varying)} columns needs at least "
            f"{len(varying) + 1}. Reduce the columns first, or pass a `component` of independent columns."
        )
    return free


class _Normals:
    """Normal components in the `free` columns, from which the others follow. They need no compiling."""

    def __init__(self, table: np.ndarray, free: np.ndarray, clustering: Clustering) -> None:
        standard, self.origin, spreads = _standardised(table)
        self.free = free
        self.weights = clustering.weights
        self.extension = np.linalg.lstsq(standard[:, free], standard)[0] * spreads / spreads[free, None]
        self.extension[:, free] = np.eye(free.sum())
        self.means = np.array([component["mean"] for component in clustering.components])
        self.roots = np.linalg.cholesky([component["covariance"] for component in clustering.components])

    def whole_rows(self, values: np.ndarray) -> np.ndarray:
        """Rows of every column, from their values in the free ones."""
        rows = self.origin + (values - self.origin[self.free]) @ self.extension
        rows[:, self.free] = values
        return rows

    def log_joint(self, table: np.ndarray) -> np.ndarray:
        """The log of each component's weight and density, in a column for each component."""
        pairs = zip(self.means, map(stats.Covariance.from_cholesky, self.roots), strict=True)
        densities = [stats.multivariate_normal.logpdf(table[:, self.free], *pair) for pair in pairs]
        return np.column_stack(densities) + np.log(self.weights)

    def draw(self, labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """A whole row from each of these components."""
        values = random.standard_normal((len(labels), self.free.sum()))
        for label, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            values[labels == label] = mean + values[labels == label] @ root.T
        return self.whole_rows(values)


class MMLMixture(DensityMixin, Estimator):
    """A mixture whose number of components gives the shortest message, by `cluster`.

    By default it is used as `GaussianMixture` is, with full covariances and no `n_components` to choose.
    A column that is constant, or a linear function of those before it, is then left out, with a warning.

    Args:
        component: The model of one component, in place of the multivariate normal. It takes no covariates.
        max_components: The most components to consider. There is no limit by default.
        accuracy: The width to which the data are recorded: one number, one for each column, or a dict by
            name. By default it is inferred, and a column with too few distinct values to show it is refused.
        random_state: For the starts, and for `sample`. An integer is the `seed` of `cluster`.

    Attributes:
        n_components_: The number of components.
        weights_: Their proportions.
        means_: Their means, `(n_components_, n_features_in_)`. Only for the default `component`.
        covariances_: Their covariance matrices. Only for the default `component`.
        support_: Whether each column is modelled, and not left out. Only for the default `component`.
        labels_: The likeliest component of each row that was fitted.
        length_: The message length in nits.
        clustering_: The result of `cluster`, with the parameters of any `component` and standard errors.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if `X` was a frame whose names are strings.
    """

    _normals: _Normals | None

    def __init__(
        self,
        component: Model | None = None,
        *,
        max_components: int | None = None,
        accuracy: object = None,
        random_state: Seed = 0,
    ) -> None:
        self.component = component
        self.max_components = max_components
        self.accuracy = accuracy
        self.random_state = random_state

    def __sklearn_clone__(self) -> Self:
        # Fitting does not change a model, and a copy of it would have to be traced again.
        return super().__sklearn_clone__().set_params(component=self.component)

    def fit(self, X: object, y: object = None) -> Self:
        """Find the components. `X` has the shape `(n_samples, n_features)`, and `y` is ignored."""
        if self.component is None:
            table = self._validated(X, dtype=np.float64, ensure_min_samples=2)
            free = _free_columns(table)
            if left_out := self._names()[~free].tolist():
                warnings.warn(
                    f"Columns {left_out} of `X` are constant, or linear functions of the columns before "
                    "them. They are left out of the length, the densities and the predictions.",
                    stacklevel=2,
                )
            component = multivariate_normal(int(free.sum()))
            clustering = self._cluster(component, self._named(table, free), self._accuracy_of(free))
            normals = _Normals(table, free, clustering)
            self._normals = normals
            self.means_ = normals.whole_rows(normals.means)
            roots = normals.extension.T @ normals.roots
            self.covariances_ = roots @ roots.mT
            self.support_ = free
            self.labels_ = normals.log_joint(table).argmax(1)
        elif isinstance(self.component, Model):
            clustering = self._cluster(self.component, self._as_given(X, reset=True), self.accuracy)
            self._normals = None
            self.labels_ = clustering.responsibilities.argmax(1)
            for name in ("means_", "covariances_", "support_"):
                self.__dict__.pop(name, None)
        else:
            raise ValueError(
                f"`component` must be a model, such as models.poisson(), or None, not {self.component!r}. "
                "The number of components is found for you, and `max_components` caps it."
            )
        self.clustering_ = clustering
        self.n_components_ = clustering.k
        self.weights_ = clustering.weights
        self.length_ = clustering.length
        return self

    def fit_predict(self, X: object, y: object = None) -> np.ndarray:
        """Find the components, and return the likeliest one for each row."""
        return self.fit(X).labels_

    def predict(self, X: object) -> np.ndarray:
        """The likeliest component of each row."""
        return self.predict_proba(X).argmax(1)

    def predict_proba(self, X: object) -> np.ndarray:
        """For each row, the probability that it belongs to each component."""
        check_is_fitted(self, "clustering_")
        if self._normals is None:
            return self.clustering_.assign(self._as_given(X, reset=False))
        return softmax(self._normals.log_joint(self._table(X)), axis=1)

    def score_samples(self, X: object) -> np.ndarray:
        """The log-density of each row, in the columns that are modelled."""
        check_is_fitted(self, "clustering_")
        if self._normals is None:
            return self.clustering_.log_prob(self._as_given(X, reset=False))
        return logsumexp(self._normals.log_joint(self._table(X)), axis=1)

    def score(self, X: object, y: object = None) -> float:
        """The mean log-density of the rows. `y` is ignored."""
        return float(self.score_samples(X).mean())

    @available_if(lambda self: self.component is None and getattr(self, "_normals", True) is not None)
    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw rows, and return them with the component of each. Only for the default `component`."""
        check_is_fitted(self, "clustering_")
        assert self._normals is not None
        random = check_random_state(self.random_state)
        labels = random.choice(self.n_components_, whole_number(n_samples, "n_samples", 1), p=self.weights_)
        return self._normals.draw(labels, random), labels

    def _cluster(self, component: Model, rows: Rows, accuracy: Any) -> Clustering:
        seed = _seed_of(self.random_state)
        return cluster(component, rows, max_components=self.max_components, accuracy=accuracy, seed=seed)

    def _as_given(self, X: object, *, reset: bool) -> Rows:
        """Labels and missing cells are left for the component to judge."""
        rows = to_pandas(X, "`X`")
        if isinstance(rows, pd.DataFrame):
            return self._validated(rows, reset=reset, skip_check_array=True)
        # As one array, a list of numbers and labels would be all text.
        dtype = object if isinstance(rows, list) and np.asarray(rows).dtype.kind == "U" else None
        return self._named(self._validated(rows, reset=reset, dtype=dtype, ensure_all_finite=False))

    def _names(self) -> np.ndarray:
        return getattr(self, "feature_names_in_", np.arange(self.n_features_in_))

    def _accuracy_of(self, free: np.ndarray) -> object:
        """The widths of the free columns. `cluster` judges their values."""
        accuracy = plain_accuracy(self.accuracy, has_names=True)
        names = self._names().tolist()
        if isinstance(accuracy, Mapping):
            if set(accuracy) != set(names):
                raise DataError(f"`accuracy` names {list(accuracy)}, but `X` has the columns {names}.")
            accuracy = [accuracy[name] for name in names]
        if not isinstance(accuracy, list) or np.size(accuracy) == 1:
            return accuracy
        if np.shape(accuracy) != free.shape:
            raise DataError(
                f"`accuracy` has the shape {np.shape(accuracy)}, but `X` has {len(free)} columns. Pass one "
                "number, or one for each column."
            )
        return np.asarray(accuracy)[free]
