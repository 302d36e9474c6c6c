"""What a fit says of single values: their residuals, their intervals and their probabilities."""
