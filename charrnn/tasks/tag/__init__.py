"""Sequence tagging (one output for each input)."""
