"""Bayesian networks over the columns of a table."""
