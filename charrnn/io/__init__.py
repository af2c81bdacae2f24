"""Atomic writes, lock files, output path checks and the checksummed file format."""
