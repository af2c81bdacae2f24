"""Language model scoring: cross-entropy in total, and per file, record, line, word or character."""
