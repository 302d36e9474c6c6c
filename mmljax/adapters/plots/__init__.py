"""Plots of results. Importing this registers them, and does not import matplotlib."""
