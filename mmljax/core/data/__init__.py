"""Data as users hold them, and as JAX does."""
