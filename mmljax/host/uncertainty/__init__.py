"""The standard errors and intervals of finished fits."""
