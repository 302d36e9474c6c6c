"""Plots of results. Importing this registers them, and does not import matplotlib."""

from mmljax.adapters.plots import comparisons, fits, searches, studies

__all__ = ["comparisons", "fits", "searches", "studies"]
