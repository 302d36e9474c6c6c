"""Checking what a fit would otherwise take on trust: a likelihood's total probability, and its own `F`."""
