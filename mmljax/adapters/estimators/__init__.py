"""The estimators of `mmljax.sklearn`. Only that module imports them."""
