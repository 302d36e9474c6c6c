"""The distribution of each single value of a row: its two tails, and its quantiles."""
