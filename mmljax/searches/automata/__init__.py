"""Probabilistic finite-state grammars, from example sequences."""
