"""Decision trees, with any model in the leaves."""
