"""The model of a table of independent columns."""
