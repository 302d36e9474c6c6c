"""Which days of the stack loss data are outliers, by message length.

Section 7.3 of Wallace and Freeman (1987) foresees this use, but gives no code, so this one is our own.
The message names some rows, and then states a regression in which their noise is several times the others'.
A row is an outlier if naming it shortens the message. Every set of rows is one dataset of a batch.
"""

import math
from itertools import combinations

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy.special import softmax
from statsmodels.datasets import stackloss

import mmljax as mml

# An outlier's noise is this many times the others', so that most outliers lie beyond the others' reach.
WIDER = 5


def model(y, columns):
    """The priors have the scale of `y`. A row of `x` has the standardised columns, and then its mark."""
    spread = y.std()
    prior = {
        "level": dist.Normal(y.mean(), spread),
        "slopes": dist.Normal(0, spread).expand([columns]),
        "sd": dist.HalfNormal(spread),
    }

    def likelihood(theta, x):
        return dist.Normal(theta["level"] + x[:-1] @ theta["slopes"], theta["sd"] * WIDER ** x[-1])

    return mml.Model.from_distributions(prior, likelihood)


def main(most=5):
    """Try every set of up to `most` rows. By default that is a quarter of them, in 27,896 sets."""
    data = stackloss.load_pandas()
    y = data.endog.to_numpy()
    x = ((data.exog - data.exog.mean()) / data.exog.std()).to_numpy()
    n, columns = x.shape
    days = np.arange(1, n + 1)

    sets = [rows for k in range(most + 1) for rows in combinations(days.tolist(), k)]
    marks = np.array([np.isin(days, rows) for rows in sets], float)
    xs = np.concatenate([np.broadcast_to(x, (len(sets), n, columns)), marks[..., None]], axis=2)
    fits = mml.fit_many(model(y, columns), np.tile(y, (len(sets), 1)), xs)
    assert fits.ok.all()

    # Every number of outliers is as likely as any other, and so is every set of that size.
    naming = np.log([(most + 1) * math.comb(n, len(rows)) for rows in sets])
    table = pd.DataFrame({"rows": sets, "naming": naming, "length": naming + fits.length})
    table["sd"] = fits.params["sd"]
    table["probability"] = softmax(-table["length"])
    by_row = pd.Series(table["probability"].to_numpy() @ marks, days)

    table = table.sort_values("length", ignore_index=True)
    shown = table[(table.index < 5) | (table["rows"].map(len) == 0)]
    saving = table["length"][table["rows"].map(len) == 0].item() - table["length"][0]
    print(f"The shortest message names the rows {list(table['rows'][0])}, counted from 1.")
    print(f"It is {saving:.2f} nits shorter than the one that names none.")
    print(shown.round(3).to_string(index=False))
    print("The probability that a row is an outlier:", by_row.nlargest(6).round(2).to_string(), sep="\n")
    return table, by_row


if __name__ == "__main__":
    main()
