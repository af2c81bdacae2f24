"""Sampling conditioned on a regular expression, by sequential Monte Carlo."""
