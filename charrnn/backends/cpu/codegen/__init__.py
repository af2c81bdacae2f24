"""Compilation of Python functions to machine code, and the on-disk kernel cache."""
