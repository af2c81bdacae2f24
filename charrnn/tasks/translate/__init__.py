"""Sequence-to-sequence translation with attention."""
