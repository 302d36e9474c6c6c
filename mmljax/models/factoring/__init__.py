"""The parts of `models.factor`: its rotation, its search, and its code."""
