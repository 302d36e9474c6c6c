"""When the flow of the Nile at Aswan changed."""

import matplotlib.pyplot as plt
import pandas as pd
from statsmodels.datasets import nile

import mmljax as mml


def main():
    data = nile.load_pandas().data
    flow = data["volume"].set_axis(data["year"].astype(int))
    found = mml.segment(flow)
    likeliest = pd.Series(found.probabilities, flow.index).nlargest(4)
    print(found, "The probability that a new level begins:", likeliest.round(2).to_string(), sep="\n\n")
    figure = found.plot().figure
    figure.savefig("change_point.png")
    plt.close(figure)
    return found


if __name__ == "__main__":
    main()
