"""Checks of a fit against its own quantile residuals."""
