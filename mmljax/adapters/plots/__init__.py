"""Plots of results. Importing this registers them, and does not import matplotlib."""

from mmljax.adapters.plots import automata, fits, networks, segments, summaries, trees  # noqa: F401
