"""Regression formulas: from a formula and a table to the response and the design of an ordinary model."""
