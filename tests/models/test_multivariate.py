import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mmljax as mml

MODEL = mml.models.multivariate_normal(3)
NOISE = np.random.default_rng(0).normal(size=(200, 3))
Y = NOISE @ np.array([[1, 0.5, 0], [0, 1, 0.8], [0, 0, 1]]) + 20


def test_the_estimate_solves_its_equation_in_any_units():
    length = mml.fit(MODEL, Y).length
    for units, shift in [([1e-9, 1, 1e9], 0), ([1e9, 1, 1e-9], 0), ([1, 1, 1], 1e9)]:
        fit = mml.fit(MODEL, Y * units + shift)
        assert fit.code == "mml87" and fit.length == pytest.approx(length, abs=1e-4)
        assert (fit.params["mean"] - shift) / units == pytest.approx(Y.mean(0), abs=1e-6)
        covariance = fit.params["covariance"] / np.outer(units, units)
        # The formula is ½(n - d - 2) log det Σ + ½ tr(Σ⁻¹S) + ½(d + 1) Σ log Σᵢᵢ, and a constant.
        scatter = 195 * covariance + 4 * covariance / np.diag(covariance) @ covariance
        assert scatter == pytest.approx(199 * np.cov(Y.T), abs=1e-3)


def test_parameters_are_named_after_a_frames_columns():
    fit = mml.fit(MODEL, pd.DataFrame(Y, columns=["c", "a", "b"]))
    estimates = fit.to_frame().set_index("parameter")["estimate"]
    assert fit.labels["mean"] == ["c", "a", "b"] and estimates["mean[a]"] == pytest.approx(Y[:, 1].mean())
    assert estimates["covariance[a,b]"] == fit.params["covariance"][1, 2]
    for columns in ([0, 1, 2], ["a", "a", "b"]):
        assert mml.fit(MODEL, pd.DataFrame(Y, columns=columns)).names[:2] == ["mean[0]", "mean[1]"]


def test_each_column_has_the_normals_priors_and_the_correlations_are_uniform():
    covariance = np.cov(Y.T)
    sd, scales = np.sqrt(np.diag(covariance)), {"centre": Y.mean(0), "spread": Y.std(0)}
    rows, columns = np.tril_indices(3)

    def triangle(point):
        correlation = jax.numpy.eye(3).at[np.tril_indices(3, -1)].set(point[3:])
        return point[rows] * point[columns] * correlation[rows, columns]

    with jax.enable_x64():
        found = jax.jit(MODEL.log_prior)({"mean": Y.mean(0), "covariance": covariance}, scales)
        jacobian = jax.jit(jax.jacfwd(triangle))(np.append(sd, np.corrcoef(Y.T)[np.tril_indices(3, -1)]))
    each = stats.loguniform.logpdf(sd, 1e-15, 1e15) - np.log(20 * Y.std(0))
    # The correlation matrices of three columns have the volume π²/2.
    expected = each.sum() - np.log(np.pi**2 / 2) - np.linalg.slogdet(np.asarray(jacobian))[1]
    assert float(found) == pytest.approx(expected)


def test_the_other_half_of_the_prior_is_the_same_prior_on_the_precision():
    covariance = np.cov(Y.T)
    scales = {"centre": Y.mean(0), "spread": Y.std(0)}
    lower = np.tril_indices(3)

    def density(matrix, scales):
        return np.exp(float(jax.jit(MODEL.factors["covariance"].log_density)(matrix, scales)))

    def inverted(triangle):
        half = jax.numpy.zeros((3, 3)).at[lower].set(triangle)
        return jax.numpy.linalg.inv(half + jax.numpy.tril(half, -1).T)[lower]

    with jax.enable_x64():
        jacobian = abs(np.linalg.det(jax.jit(jax.jacfwd(inverted))(covariance[lower])))
        expected = density(covariance, scales) + density(np.linalg.inv(covariance), scales) * jacobian
        assert density(covariance, scales | {"partial_share": 0.5}) == pytest.approx(
            expected / 2, rel=1e-9, abs=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one factor", "a total"])
def test_the_prior_does_not_overrule_strong_correlations(kind):
    noise = np.random.default_rng(1).normal(size=(500, 9))
    total = noise[:, :7].sum(1) + 0.01 * noise[:, 8]
    y = noise[:, 8:] + 0.1 * noise[:, :8] if kind == "one factor" else np.column_stack([noise[:, :7], total])
    found = mml.fit(mml.models.multivariate_normal(8), y).params["covariance"]
    # A variance from 500 rows has a standard error of 6%.
    assert np.linalg.eigvalsh(found) == pytest.approx(np.linalg.eigvalsh(np.cov(y.T)), rel=0.04)


@pytest.mark.parametrize(
    ("y", "rows", "cause"),
    [
        (Y, 3, "too few rows"),
        (Y * [1, 0, 1], 200, "a column is constant"),
        (Y[:, :2] @ [[1, 0, 0.3], [0, 1, 0.7]] + 1e9, 200, "collinear"),
    ],
)
def test_singular_data_are_refused_by_name(y, rows, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.fit(MODEL, y, weights=1.0 * (np.arange(200) < rows))


def test_a_known_covariance_lets_one_row_be_fitted():
    covariance = np.array([[4.0, 1], [1, 9]])
    fit = mml.fit(mml.models.multivariate_normal(2).fix(covariance=covariance), [[3.0, -1]], method="mml87")
    assert fit.params["mean"] == pytest.approx([3, -1])
    assert fit.covariance == pytest.approx(covariance)
    assert fit.length == pytest.approx(np.log(40 * 60 * 0.080187537 * 2 * np.pi) + 1)
