"""Regression: one implementation, `model.on_columns`, with a record for each family."""
