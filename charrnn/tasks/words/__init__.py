"""Tagging of words, and of the character spans that they form."""
