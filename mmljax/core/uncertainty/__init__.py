"""Standard errors and intervals beyond the normal approximation. They are worked out only when asked for."""
