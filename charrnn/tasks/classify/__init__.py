"""Sequence classification (many to one)."""
