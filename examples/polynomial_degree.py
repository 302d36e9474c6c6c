"""The degree of a polynomial, chosen by MML, AIC, BIC, GCV and leave-one-out.

Wallace (1997), as told by Dowe, Gardner and Oppy (2007), section 6.2.1. Ten points are uniform on [-1, 1],
the noise is a tenth of the target's root mean square, and a fit is scored by its mean squared distance from
the target over [-1, 1]. The paper names only the kinds of the last three targets, so their formulas are ours.
The default prior knows only the range of the points, so `within` gives the mean error over that range.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from numpy.polynomial.polynomial import polyfit, polyval

import mmljax as mml

CLAIM = """Wallace, on the trigonometric target, with ML estimates and a prior that knows the interval: the
mean squared error is 0.1857 for MML, and nearly a hundred times that for AIC."""
TARGETS = {
    "trigonometric": lambda x, xp: xp.sin(np.pi * (x + 1)) ** 2,
    "logarithmic": lambda x, xp: xp.log(x + 1.01),
    "kinked": lambda x, xp: xp.abs(x + 0.3) - 0.3,
    "discontinuous": lambda x, xp: xp.where(x < 0, 0.1, 2 * x - 1),
}
CASES = dict.fromkeys(TARGETS, 200) | {"trigonometric": 1000}
GRID = np.linspace(-1, 1, 2001)[1::2]


def residuals_and_leverages(params, y, x):
    # Orthonormal polynomials, built by hand because JAX's QR can deadlock on a large batch with few cores.
    basis = jnp.full((1, len(x)), len(x) ** -0.5)
    for _ in params["coefficients"][1:]:
        new = x * basis[-1]
        for _ in range(2):
            new -= basis @ new @ basis
        basis = jnp.vstack([basis, new / jnp.linalg.norm(new)])
    return y - jnp.polyval(params["coefficients"][::-1], x), (basis**2).sum(0)


def gcv(model, params, y, x):
    residuals, leverages = residuals_and_leverages(params, y, x)
    return jnp.mean(residuals**2) / (1 - leverages.mean()) ** 2


def leave_one_out(model, params, y, x):
    residuals, leverages = residuals_and_leverages(params, y, x)
    # A leverage that rounds to 1 leaves nothing to predict that point from.
    return jnp.where(leverages < 1, (residuals / (1 - leverages)) ** 2, jnp.inf).mean()


def outcomes(target, plain, bounded, n, replicates):
    """For each rule, the degree and the squared error in each replicate. Every rule sees the same data."""
    truth = target(GRID, np)

    def generate(key, n):
        first, second = jax.random.split(key)
        x = jax.random.uniform(first, (n,), minval=-1, maxval=1)
        return target(x, jnp) + np.sqrt(np.mean(truth**2)) / 10 * jax.random.normal(second, (n,)), x

    def scored(rows, coefficients=None):
        if coefficients is None:
            coefficients = np.nan_to_num(rows.filter(regex=r"^coefficients").to_numpy(float))
        squares = np.array([(polyval(GRID, own) - truth) ** 2 for own in coefficients])
        spanned = np.array([(x.min() <= GRID) & (x.max() >= GRID) for _, x in data])
        errors = {"error": squares.mean(1), "within": squares.mean(1, where=spanned)}
        return pd.DataFrame({"degree": rows["choice"].to_numpy(float), **errors})

    options = {"generate": generate, "n": n, "replicates": replicates}
    criteria = {"GCV": gcv, "leave-one-out": leave_one_out}
    study = mml.simulate(None, candidates=plain, methods=("mml", "aic", "bic"), criteria=criteria, **options)
    told = mml.simulate(None, candidates=bounded, methods=("mml",), criteria={}, **options)
    if len(failures := pd.concat([study.failures(), told.failures()])):
        raise RuntimeError(f"Some fits failed:\n{failures}")
    frame, data = study.to_frame(), [study.dataset(replicate) for replicate in range(replicates)]
    for name, rows in (("MML, domain", told.to_frame()), ("MML, default", frame)):
        rows = rows[rows["method"] == "mml"]
        least_squares = [polyfit(x, y, d) for (y, x), d in zip(data, rows["choice"], strict=True)]
        yield name, scored(rows)
        yield f"{name}, ML estimates", scored(rows, least_squares)
    for method in ("aic", "bic", *criteria):
        yield {"aic": "AIC", "bic": "BIC"}.get(method, method), scored(frame[frame["method"] == method])


def draw(rows):
    targets = rows.groupby("target", sort=False)
    size = (1 + 3.6 * len(targets), 4.8)
    figure, axes = plt.subplots(1, len(targets), figsize=size, layout="constrained", squeeze=False)
    for ax, (target, own) in zip(axes[0], targets, strict=True):
        for place, (rule, errors) in enumerate(own.groupby("rule", sort=False)["error"]):
            style = "--" if rule.endswith("estimates") else "-"
            ax.ecdf(errors, color=f"C{place // 2 if place < 4 else place - 2}", linestyle=style, label=rule)
        ax.set(xscale="log", xlim=(1e-4, 1e4), xlabel="squared prediction error", title=target)
    axes[0, 0].set(ylabel="share of cases with less")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(targets))
    figure.savefig("polynomial_degree.png")
    plt.close(figure)


def main(degrees=range(9), n=10, cases=CASES):
    """`cases` gives the number of datasets for each target."""
    plain = {degree: mml.models.polynomial(degree) for degree in degrees}
    # A domain makes no difference to a constant, so that model need not be compiled twice.
    bounded = plain | {degree: mml.models.polynomial(degree, domain=(-1, 1)) for degree in degrees if degree}
    rows = pd.concat(
        found.assign(target=target, rule=rule)
        for target, replicates in cases.items()
        for rule, found in outcomes(TARGETS[target], plain, bounded, n, replicates)
    )
    table = rows.groupby(["target", "rule"], sort=False).agg(
        mean=("error", "mean"),
        mcse=("error", "sem"),
        median=("error", "median"),
        worst=("error", "max"),
        within=("within", "mean"),
        usual_degree=("degree", lambda degree: degree.mode().min()),
        share_highest=("degree", lambda degree: np.mean(degree == max(degrees))),
    )
    print(CLAIM, table.to_string(float_format="{:.3g}".format), sep="\n\n")
    draw(rows)
    return table


if __name__ == "__main__":
    main()
