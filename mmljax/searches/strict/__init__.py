"""`smml`: the exact Strict MML code."""
