"""Random effects, integrated out of the likelihood."""
