"""Multi-label classification: a set of labels for each text."""
