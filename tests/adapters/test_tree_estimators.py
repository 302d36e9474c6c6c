"""The tree estimators, under scikit-learn's own checks and against `tree`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils import estimator_checks

import mmljax as mml
from mmljax.sklearn import MMLTreeClassifier, MMLTreeRegressor


@pytest.mark.filterwarnings("ignore:`y` is constant")
@estimator_checks.parametrize_with_checks([MMLTreeClassifier(), MMLTreeRegressor()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_they_repeat_tree_on_labels_and_missing_cells():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"u": random.choice([1, 2, 3, np.nan], 90), "g": random.choice(["a", "b", "c"], 90)})
    y = 10 * (X["u"] > 1) + 20 * (X["g"] == "b")
    expected = mml.tree(y.astype("category"), X).probabilities(X)
    for held in X, X.to_numpy(), X.to_numpy().tolist():
        np.testing.assert_allclose(MMLTreeClassifier().fit(held, y).predict_proba(held), expected)
    assert cross_val_score(MMLTreeRegressor(), X, y + random.normal(size=90), cv=3).min() > 0.9


def test_the_regressor_takes_a_leaf():
    X = np.linspace(-1, 1, 100)[:, None]
    y = np.abs(X[:, 0]) + np.random.default_rng(0).normal(size=100) / 50
    regressor = MMLTreeRegressor(mml.models.linear_regression()).fit(X, y)
    assert regressor.n_leaves_ == 2 and regressor.score(X, y) > 0.98
