"""Mixtures of any model: partial assignment, with a weighted fit of each component by the one solver."""
