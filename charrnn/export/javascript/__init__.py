"""Exports a language model as an ES module without dependencies, or as a page that contains it."""
